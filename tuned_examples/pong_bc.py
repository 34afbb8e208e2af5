"""BC on Pong, from RL Unplugged shards read by ray.data. Scores about +18.

With no --data, it records the built-in expert. To try the real data:
--data rlu://atari/Pong/run_1 --shards 2
"""

import argparse

import common

import offline_rl as orl
from offline_rl.connectors import DecodePNG, FrameStack, NormalizeObs

ENV = "ALE/Pong-v5"
BATCH_SIZE = 64
CHAIN = [DecodePNG(), FrameStack(4), NormalizeObs()]
# The Nature CNN at half its width, which is three times as fast on a CPU.
MODEL = orl.Model(convs=((16, 8, 4), (32, 4, 2), (32, 3, 1)), hidden=(256,))


def main(flags: argparse.Namespace) -> float:
    data = common.read(flags, lambda: [common.recorded(flags, ENV, "pong-expert", epsilon=0.01)])
    algorithm = orl.BC(batch_size=BATCH_SIZE, weight_decay=0.1, decay_steps=flags.steps)
    checkpoint_every = min(1000, max(1, flags.steps // 3))
    return common.train(
        flags,
        algorithm,
        data,
        connectors=CHAIN,
        model=MODEL,
        env=ENV,
        checkpoint_every=checkpoint_every,
    )


if __name__ == "__main__":
    parser = common.parser(__doc__, steps=20_000, record_steps=200_000)
    parser.set_defaults(engine="ray")
    common.run(main, parser.parse_args(), score=15)
