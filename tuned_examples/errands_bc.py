"""BC from instructions, through a frozen text encoder. Follows 85% of wordings it never saw."""

import argparse
import dataclasses
import functools

import common
import errands
import torch

import offline_rl as orl
from offline_rl.connectors import Augmentation, EmbedText, NormalizeObs


@dataclasses.dataclass(frozen=True)
class Noise(Augmentation):
    """A hundred wordings are a hundred points, which a network would learn by heart. Noise leaves
    it only the directions in which their meanings differ most.
    """

    std: float
    draws = 384

    def __call__(self, vectors: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        return vectors + self.std * 12**0.5 * (draws[:, : vectors.shape[1]] - 0.5)


def main(flags: argparse.Namespace) -> float:
    data = errands.demonstrations(flags.record_steps, flags.seed)
    # With no connector for it, each wording is a label of its own.
    connectors = None
    if not flags.labels:
        embed = EmbedText(flags.model, column="obs/task")
        connectors = [embed, NormalizeObs(column="obs/rooms"), Noise(0.1, column="obs/task")]
    result = orl.train(
        orl.BC(), data, connectors=connectors, steps=flags.steps, seed=flags.seed, out=flags.out
    )
    shares = [
        orl.evaluate(
            result.policy,
            env=functools.partial(errands.Errands, is_new),
            episodes=flags.eval_episodes,
        )["return_mean"]
        for is_new in (False, True)
    ]
    print(f"BC scores {shares[0]:.0%} on the log's wordings, and {shares[1]:.0%} on new ones.")
    return shares[1]


if __name__ == "__main__":
    parser = common.parser(__doc__, record_steps=20_000)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--labels", action="store_true", help="use no text encoder, to compare")
    parser.set_defaults(eval_episodes=400)
    common.run(main, parser.parse_args(), score=0.85)
