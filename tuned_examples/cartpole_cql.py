"""CQL on CartPole, where four steps in five come from a poor player. Scores at least 450."""

import argparse

import common
import mixtures

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    data = mixtures.cartpole(flags)
    algorithm = orl.CQL(lr=3e-3, alpha=0.2, target_rate=0.1, decay_steps=flags.steps)
    return common.train(flags, algorithm, data, env="CartPole-v1", model=orl.Model(hidden=(64, 64)))


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=2000, record_steps=50_000).parse_args(), score=450
    )
