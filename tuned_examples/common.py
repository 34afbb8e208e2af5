"""What the tuned examples share: their flags, their cached recordings, and the score check."""

import argparse
import hashlib
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

import offline_rl as orl

CACHE = Path(os.environ.get("OFFLINE_RL_CACHE", "~/.cache/offline-rl")).expanduser()
NAME = Path(sys.argv[0]).stem


def parser(
    description: str | None, *, record_steps: int, steps: int | None = None
) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument(
        "--data", nargs="+", metavar="PATH", help="your data, instead of a recording"
    )
    flags.add_argument("--shards", type=int, help="how many rlu:// shards to download")
    flags.add_argument("--record-steps", type=int, default=record_steps, help="for each recording")
    started = time.strftime("%Y%m%d-%H%M%S")
    flags.add_argument("--out", default=f"runs/{NAME}-{started}-{os.getpid()}")
    flags.add_argument("--steps", type=int, default=steps, help="updates")
    flags.add_argument("--stop-return", type=float, help="stop at this return, and require it")
    flags.add_argument(
        "--min-return", type=float, help="the score to require, if not the stated one"
    )
    flags.add_argument("--num-learners", type=int, default=1)
    flags.add_argument("--memory-budget", help="such as 500MB; more data is streamed")
    flags.add_argument("--stream", action="store_true", help="stream even data that would fit")
    flags.add_argument("--engine", choices=["auto", "local", "ray"], default="auto")
    flags.add_argument("--eval-episodes", type=int, default=10)
    flags.add_argument("--seed", type=int, default=0)
    return flags


def recorded(
    flags: argparse.Namespace, env: Any, policy: Any, share: float = 1, **options: Any
) -> Path:
    """Records on first use. Later runs find the recording in the cache."""
    steps = max(1, int(share * flags.record_steps))
    names = [getattr(each, "__name__", str(each)) for each in (env, policy)]
    recipe = repr([orl.__version__, steps, sorted(options.items())]).encode()
    folder = (
        CACHE
        / "examples"
        / "-".join([*names, hashlib.sha256(recipe).hexdigest()[:8]]).replace("/", "-")
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Of two examples that start together, one records and the other waits for it.
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            print(f"Recording {steps:,} steps of {names[1]} playing {names[0]}. This is done once.")
            workers = min(8, os.cpu_count() or 1) if str(policy).endswith("-expert") else 1
            orl.record(env, folder, policy=policy, steps=steps, workers=workers, **options)
    print(f"Using our own recording in {folder}")
    return folder


def read(flags: argparse.Namespace, recordings: Callable[[], list[Path]]) -> orl.Dataset:
    return orl.read(flags.data or recordings(), engine=flags.engine, shards=flags.shards)


def train(
    flags: argparse.Namespace, algorithm: orl.Algorithm, data: orl.Dataset, **settings: Any
) -> float:
    """Trains, prints the final policy's score beside the data's own, and returns it."""
    shared = (
        "out",
        "steps",
        "stop_return",
        "num_learners",
        "memory_budget",
        "stream",
        "eval_episodes",
        "seed",
    )
    rates: list[float] = []
    result = orl.train(
        algorithm,
        data,
        callback=lambda record: rates.extend(
            [record["samples_per_s"]] if "samples_per_s" in record else []
        ),
        **{name: getattr(flags, name) for name in shared} | settings,
    )
    logged, metrics = result.data["reward_sum"] / result.data["episodes"], result.metrics
    print(
        f"{type(algorithm).__name__} scores {metrics['return_mean']:.1f} ± "
        f"{metrics['return_std']:.1f} over {flags.eval_episodes} episodes. The data's own "
        f"episodes score {logged:.1f}. Trained at "
        f"{len(rates) / sum(1 / rate for rate in rates):,.0f} samples/s."
    )
    return metrics["return_mean"]


def run(
    main: Callable[[argparse.Namespace], float], flags: argparse.Namespace, score: float
) -> None:
    """Exits with 1 if the policy misses its score, and with 2 on a mistake or bad data."""
    warnings.formatwarning = lambda message, *where: f"Warning: {message}\n"  # type: ignore[assignment]
    required = next(s for s in (flags.min_return, flags.stop_return, score) if s is not None)
    try:
        reached = main(flags)
    except (orl.UserError, orl.TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    if reached < required:
        sys.exit(f"That misses the required score of {required:g}.")
