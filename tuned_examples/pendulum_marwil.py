"""MARWIL on Pendulum, where three episodes in five are mostly random. Scores at least -250."""

import argparse

import common
import mixtures

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    data = mixtures.pendulum(flags)
    algorithm = orl.MARWIL(gamma=0.95, decay_steps=flags.steps)
    return common.train(
        flags, algorithm, data, env="Pendulum-v1", model=orl.Model(hidden=(128, 128))
    )


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=4000, record_steps=50_000).parse_args(), score=-250
    )
