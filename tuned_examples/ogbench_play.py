"""FlowQ on aimless play in OGBench's worlds (Park et al. 2025).

--data has one task's sparse rewards: -1 a step, until success ends the episode. With --goals it
needs no rewards, and the policy learns to reach any observation.
"""

import argparse
import functools
import math
from typing import Any

import common
import gymnasium as gym

import offline_rl as orl

# The play is aimless, so there is nothing to gain by staying close to it.
WITH_REWARDS = {"steps": 70_000, "chunk": 10, "play": 5, "fields": {"caution": 0}}
# Goals may be far away, so values fade more slowly, and each backup takes less luck for skill.
WITH_GOALS = {
    "steps": 50_000,
    "chunk": 10,
    "play": 10,
    "fields": {"gamma": 0.995, "expectile": 0.8},
}


class Sparse(gym.Wrapper):  # type: ignore[type-arg]
    """Pays as the data does. OGBench's own reward counts the parts of the task that are done."""

    def step(self, action: Any) -> Any:
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, float(info["success"]) - 1, terminated, truncated, info


def make_env(name: str) -> Any:
    return Sparse(gym.make(f"ogbench:{name}"))


def main(flags: argparse.Namespace) -> float:
    tuned: dict[str, Any] = WITH_GOALS if flags.goals else WITH_REWARDS
    steps = flags.steps or tuned["steps"]
    result = orl.train(
        orl.FlowQ(decay_steps=steps, proposals=128, **tuned["fields"]),
        orl.read(flags.data),
        out=flags.out,
        resume=True,
        model=orl.Model(hidden=(256, 256, 256)),
        steps=steps,
        chunk=tuned["chunk"],
        play=tuned["play"],
        goals=flags.goals,
        env=flags.env and functools.partial(make_env, flags.env),
        online_steps=flags.online_steps,
        # Twice as many take twice as long, and score no better.
        updates_per_step=0.5,
        eval_episodes=flags.eval_episodes,
        # A task may have only a few dozen successes, and none can be spared.
        holdout=0,
        checkpoint_every=10_000,
        seed=flags.seed,
    )
    if not flags.env:
        print("To score the policy, install ogbench and add --env.")
        return math.inf
    successes = result.metrics["success_rate"]
    print(f"FlowQ succeeds in {successes:.0%} of {flags.eval_episodes} episodes.")
    return successes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, metavar="FILE")
    parser.add_argument("--out", required=True, metavar="RUN", help="a run that is there goes on")
    parser.add_argument("--goals", action="store_true")
    parser.add_argument("--env", metavar="ID", help="such as scene-singletask-task4-v0")
    parser.add_argument("--online-steps", type=int, help="then go on learning in --env")
    parser.add_argument("--steps", type=int, help="updates on the data")
    parser.add_argument("--eval-episodes", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(min_return=None, stop_return=None)
    common.run(main, parser.parse_args(), score=0.2)
