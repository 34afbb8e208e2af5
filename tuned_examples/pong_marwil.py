"""MARWIL beside BC on Pong, where two steps in three are mostly random.

MARWIL is required to score 0. It does with seed 0; docs/benchmarks.md shows how far seeds differ.
"""

import argparse

import common
from pong_bc import ENV, MODEL
from torch import Tensor

import offline_rl as orl
from offline_rl.connectors import DecodePNG, FrameStack, NormalizeObs


def without_scoreboard(obs: Tensor) -> Tensor:
    """The score tells the value network who is playing, and good play then has no advantage."""
    return obs[..., 12:80, :]


def main(flags: argparse.Namespace) -> float:
    def recordings() -> list:
        good = common.recorded(flags, ENV, "pong-expert", share=1 / 3, epsilon=0.01)
        return [good, common.recorded(flags, ENV, "pong-expert", share=2 / 3, epsilon=0.9, seed=1)]

    data = common.read(flags, recordings)
    shared = {"batch_size": 64, "weight_decay": 0.1, "decay_steps": flags.steps}
    chain = [DecodePNG(), without_scoreboard, FrameStack(4), NormalizeObs()]
    settings = {"connectors": chain, "model": MODEL, "env": ENV}
    common.train(flags, orl.BC(**shared), data, out=f"{flags.out}/bc", **settings)
    return common.train(flags, orl.MARWIL(**shared), data, out=f"{flags.out}/marwil", **settings)


if __name__ == "__main__":
    common.run(main, common.parser(__doc__, steps=4000, record_steps=60_000).parse_args(), score=0)
