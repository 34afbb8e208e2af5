"""The settings behind the D4RL table in docs/benchmarks.md, for the medium locomotion tasks.

--data is D4RL's HDF5 file, or a Minari dataset. Gymnasium's physics differ from D4RL's, so the
policy is played only if you name an environment.
"""

import argparse
import dataclasses
import math
import time

import common

import offline_rl as orl
from offline_rl.connectors import Connector, NormalizeObs, ScaleRewards

TASKS = ("halfcheetah", "hopper", "walker2d")


@dataclasses.dataclass
class Run:
    algorithm: orl.Algorithm
    updates: int
    hidden: tuple[int, ...] = (256, 256)
    on_rewards: Connector | None = None


# These are the papers' own forms of the algorithms. The papers make a million updates. These runs
# are far shorter, so their learning rates decay, and their target networks follow faster.
RUNS = {
    "bc": Run(orl.BC(), 30_000),
    "marwil": Run(orl.MARWIL(advantage="td"), 40_000),
    "iql": Run(orl.IQL(gamma=0.97, beta=20), 80_000, on_rewards=ScaleRewards()),
    "td3bc": Run(orl.TD3BC(alpha=2.5), 80_000),
    "cql": Run(orl.CQL(alpha=1.5), 30_000),
    "rebrac": Run(orl.ReBRAC(policy_penalty=0.05, critic_penalty=0.1, target_rate=0.04), 40_000),
}
BY_TASK = {
    ("td3bc", "halfcheetah"): Run(orl.TD3BC(alpha=15), 80_000),
    # A fall is all that matters here. Longer targets carry it back to its cause sooner.
    ("marwil", "hopper"): Run(
        orl.MARWIL(advantage="td_on_returns", beta=3, gamma=0.997, episode_weight=0), 20_000
    ),
    ("rebrac", "hopper"): Run(
        orl.ReBRAC(n_step=5, policy_penalty=0.03, target_rate=0.04), 24_000, hidden=(128, 128, 128)
    ),
    # No episode terminates, so centred rewards have the same best policy, and values near 0 are
    # learned much faster than values near 600.
    ("rebrac", "halfcheetah"): Run(
        orl.ReBRAC(
            lr=2e-3,
            policy_lr=1e-3,
            gamma=0.985,
            reward_scale=0.1,
            policy_penalty=0.0025,
            critic_penalty=0,
            policy_every=3,
            target_rate=0.04,
            target_noise=0.1,
        ),
        180_000,
        on_rewards=NormalizeObs(column="reward"),
    ),
}


def main(flags: argparse.Namespace) -> float:
    run = BY_TASK.get((flags.algorithm, flags.task), RUNS[flags.algorithm])
    steps = flags.steps or run.updates
    connectors = [NormalizeObs(), run.on_rewards] if run.on_rewards else [NormalizeObs()]
    began = time.monotonic()
    result = orl.train(
        dataclasses.replace(run.algorithm, decay_steps=steps),
        orl.read(flags.data),
        out=flags.out,
        connectors=connectors,
        model=orl.Model(hidden=run.hidden),
        steps=steps,
        seed=flags.seed,
        env=flags.env,
        holdout=0,
        checkpoint_every=10_000,
    )
    minutes = (time.monotonic() - began) / 60
    print(f"{type(run.algorithm).__name__} made {steps:,} updates in {minutes:.1f} minutes.")
    return result.metrics.get("return_mean", math.inf)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=RUNS, type=lambda name: name.lower().replace("+", ""))
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", required=True, metavar="FILE")
    parser.add_argument("--out", required=True, metavar="RUN")
    parser.add_argument("--env", metavar="ID", help="such as Hopper-v5, which needs mujoco")
    parser.add_argument("--steps", type=int, help="updates")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(min_return=None, stop_return=None)
    common.run(main, parser.parse_args(), score=-math.inf)
