"""MARWIL beside BC on Pong, where two steps in three are mostly random.

Seeds differ widely, as docs/benchmarks.md shows, so MARWIL is required to score only -15.
"""

import argparse

import common
from pong_bc import CHAIN, ENV, MODEL

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    def recordings() -> list:
        good = common.recorded(flags, ENV, "pong-expert", share=1 / 3, epsilon=0.01)
        return [good, common.recorded(flags, ENV, "pong-expert", share=2 / 3, epsilon=0.9, seed=1)]

    data = common.read(flags, recordings)
    shared = {"batch_size": 64, "weight_decay": 0.1, "decay_steps": flags.steps}
    settings = {"connectors": CHAIN, "model": MODEL, "env": ENV}
    common.train(flags, orl.BC(**shared), data, out=f"{flags.out}/bc", **settings)
    marwil = orl.MARWIL(episode_weight=2, **shared)
    return common.train(flags, marwil, data, out=f"{flags.out}/marwil", **settings)


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=4000, record_steps=60_000).parse_args(), score=-15
    )
