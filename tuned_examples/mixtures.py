"""Recordings of mixed quality, for the algorithms that should do better than their data."""

import argparse

import common
from experts import cartpole_expert, cartpole_novice, pendulum_expert

import offline_rl as orl


def cartpole(flags: argparse.Namespace) -> orl.Dataset:
    return common.read(
        flags,
        lambda: [
            common.recorded(flags, "CartPole-v1", cartpole_expert, share=0.2, epsilon=0.2),
            common.recorded(flags, "CartPole-v1", cartpole_novice, share=0.8, epsilon=0.7, seed=1),
        ],
    )


def pendulum(flags: argparse.Namespace) -> orl.Dataset:
    return common.read(
        flags,
        lambda: [
            common.recorded(flags, "Pendulum-v1", pendulum_expert, share=0.4, epsilon=0.1),
            common.recorded(flags, "Pendulum-v1", pendulum_expert, share=0.6, epsilon=0.8, seed=1),
        ],
    )
