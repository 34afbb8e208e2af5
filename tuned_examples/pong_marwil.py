"""MARWIL beside BC on Pong, where two steps in three are mostly random."""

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
    # The expert's own steps are too few to show how to get out of trouble. The others show that.
    marwil = orl.MARWIL(beta=0.5, episode_weight=3, lapses=True, **shared)
    return common.train(flags, marwil, data, out=f"{flags.out}/marwil", **settings)


if __name__ == "__main__":
    parser = common.parser(__doc__, steps=12_000, record_steps=60_000)
    common.run(main, parser.parse_args(), score=-5)
