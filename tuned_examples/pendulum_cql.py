"""CQL on Pendulum, where three episodes in five are mostly random. Scores at least -250."""

import argparse

import common
import mixtures

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    data = mixtures.pendulum(flags)
    algorithm = orl.CQL(
        lr=3e-3,
        batch_size=128,
        alpha=0.2,
        gamma=0.98,
        samples=2,
        target_rate=0.05,
        decay_steps=flags.steps,
    )
    return common.train(flags, algorithm, data, env="Pendulum-v1", model=orl.Model(hidden=(64, 64)))


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=4000, record_steps=50_000).parse_args(), score=-250
    )
