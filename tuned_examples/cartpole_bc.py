"""BC on CartPole. Scores at least 450."""

import argparse

import common
from experts import cartpole_expert

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    data = common.read(
        flags, lambda: [common.recorded(flags, "CartPole-v1", cartpole_expert, epsilon=0.1)]
    )
    return common.train(flags, orl.BC(), data, env="CartPole-v1")


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=1000, record_steps=20_000).parse_args(), score=450
    )
