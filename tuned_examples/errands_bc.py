"""BC from instructions, through a frozen text encoder. Follows 85% of wordings it never saw."""

import argparse
import functools

import common
import errands

import offline_rl as orl
from offline_rl.connectors import EmbedText, NormalizeObs


def main(flags: argparse.Namespace) -> float:
    data = errands.demonstrations(flags.record_steps, flags.seed)
    # With no connector for it, each wording is a label of its own.
    connectors = (
        None if flags.labels else [EmbedText(flags.model, column="obs/task"), NormalizeObs()]
    )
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
