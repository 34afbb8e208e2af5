"""IQL on Pendulum, where three episodes in five are mostly random. Scores at least -250."""

import argparse

import common
import mixtures

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    return common.train(flags, orl.IQL(), mixtures.pendulum(flags), env="Pendulum-v1")


if __name__ == "__main__":
    common.run(main, common.parser(__doc__, record_steps=50_000).parse_args(), score=-250)
