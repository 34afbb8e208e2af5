"""BC with an LSTM on CartPole with the velocities hidden. Scores at least 450."""

import argparse

import common
from experts import BlindExpert, blind_cartpole

import offline_rl as orl


def main(flags: argparse.Namespace) -> float:
    data = common.read(
        flags, lambda: [common.recorded(flags, blind_cartpole, BlindExpert(), epsilon=0.1)]
    )
    algorithm = orl.BC(lr=1e-2, batch_size=32, decay_steps=flags.steps)
    model = orl.Model(hidden=(32,), memory="lstm", memory_size=32)
    return common.train(flags, algorithm, data, env=blind_cartpole, model=model, seq_len=16)


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=2000, record_steps=30_000).parse_args(), score=450
    )
