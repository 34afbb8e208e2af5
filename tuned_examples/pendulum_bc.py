"""BC on Pendulum. Scores at least -200."""

import argparse

import common
from experts import pendulum_expert

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    data = common.read(
        flags, lambda: [common.recorded(flags, "Pendulum-v1", pendulum_expert, epsilon=0.1)]
    )
    return common.train(flags, orl.BC(decay_steps=flags.steps), data, env="Pendulum-v1")


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=2000, record_steps=40_000).parse_args(), score=-200
    )
