"""CQL on CartPole, where four steps in five come from a poor player. Scores at least 450."""

import argparse

import common
import mixtures

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    return common.train(flags, orl.CQL(), mixtures.cartpole(flags), env="CartPole-v1")


if __name__ == "__main__":
    common.run(main, common.parser(__doc__, record_steps=50_000).parse_args(), score=450)
