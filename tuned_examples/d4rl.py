"""The settings behind the D4RL table in docs/benchmarks.md, for the medium locomotion tasks.

--data is D4RL's HDF5 file, or a Minari dataset. Gymnasium's physics differ from D4RL's, so the
policy is played only if you name an environment.
"""

import argparse
import math
import time
from typing import Any

import common

import offline_rl as orl
from offline_rl.connectors import NormalizeObs, ScaleRewards

TASKS = ("halfcheetah", "hopper", "walker2d")
# The papers make a million updates. These runs are far shorter, so their learning rates decay,
# and their target networks follow faster.
SETTINGS: dict[str, tuple[type[orl.Algorithm], int, dict[str, Any]]] = {
    "bc": (orl.BC, 30_000, {}),
    "marwil": (orl.MARWIL, 40_000, {"advantage": "td"}),
    "iql": (orl.IQL, 80_000, {"gamma": 0.97, "beta": 20, "target_rate": 0.02}),
    "td3bc": (orl.TD3BC, 80_000, {"lr": 1e-3, "target_rate": 0.02}),
    "cql": (orl.CQL, 30_000, {"alpha": 1.5, "samples": 1, "target_rate": 0.02}),
    "rebrac": (orl.ReBRAC, 40_000, {"target_rate": 0.04}),
}
# ReBRAC's penalties are its paper's.
BY_TASK: dict[tuple[str, str], dict[str, Any]] = {
    ("td3bc", "halfcheetah"): {"alpha": 15},
    ("rebrac", "halfcheetah"): {"policy_penalty": 0.001, "critic_penalty": 0.01},
    ("rebrac", "hopper"): {"policy_penalty": 0.01, "critic_penalty": 0.01},
    ("rebrac", "walker2d"): {"policy_penalty": 0.05, "critic_penalty": 0.1},
}


def main(flags: argparse.Namespace) -> float:
    kind, steps, fields = SETTINGS[flags.algorithm]
    steps = flags.steps or steps
    algorithm = kind(decay_steps=steps, **fields | BY_TASK.get((flags.algorithm, flags.task), {}))
    connectors = [NormalizeObs(), ScaleRewards()] if kind is orl.IQL else [NormalizeObs()]
    began = time.monotonic()
    result = orl.train(
        algorithm,
        orl.read(flags.data),
        out=flags.out,
        connectors=connectors,
        steps=steps,
        seed=flags.seed,
        env=flags.env,
        holdout=0,
        checkpoint_every=10_000,
    )
    print(
        f"{kind.__name__} made {steps:,} updates in {(time.monotonic() - began) / 60:.1f} minutes."
    )
    return result.metrics.get("return_mean", math.inf)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "algorithm", choices=SETTINGS, type=lambda name: name.lower().replace("+", "")
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", required=True, metavar="FILE")
    parser.add_argument("--out", required=True, metavar="RUN")
    parser.add_argument("--env", metavar="ID", help="such as Hopper-v5, which needs mujoco")
    parser.add_argument("--steps", type=int, help="updates")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(min_return=None, stop_return=None)
    common.run(main, parser.parse_args(), score=-math.inf)
