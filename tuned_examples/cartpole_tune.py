"""Ray Tune over two learning rates, on data from ray.data.read_json. Scores at least 450."""

import argparse
from pathlib import Path

import common
import ray.data
from experts import cartpole_expert
from ray import tune

import offline_rl as orl


def trial(config: dict, data: orl.Dataset, flags: argparse.Namespace) -> None:
    out = f"{flags.out}/lr-{config['lr']}"
    result = orl.train(
        orl.BC(lr=config["lr"]),
        data,
        out=out,
        env="CartPole-v1",
        steps=flags.steps,
        seed=flags.seed,
    )
    tune.report(result.metrics, checkpoint=tune.Checkpoint.from_directory(out))


def main(flags: argparse.Namespace) -> float:
    flags.out = Path(flags.out).absolute()
    files = flags.data or [
        str(common.recorded(flags, "CartPole-v1", cartpole_expert, epsilon=0.1, format="json"))
    ]
    orl.init_ray()
    # Converted once, so that trials, which reserve the CPUs, read it in their own process.
    orl.from_ray(ray.data.read_json(files)).write(flags.out / "data")
    results = tune.Tuner(
        tune.with_parameters(trial, data=orl.read(flags.out / "data", engine="local"), flags=flags),
        param_space={"lr": tune.grid_search([1e-6, 1e-3])},
        run_config=tune.RunConfig(storage_path=str(flags.out), verbose=0),
    ).fit()
    best = results.get_best_result("return_mean", "max")
    policy = orl.load_policy(best.checkpoint.path)
    score = orl.evaluate(policy, episodes=flags.eval_episodes)["return_mean"]
    print(f"The best learning rate is {best.config['lr']}, and its policy scores {score:.1f}.")
    return score


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=1000, record_steps=20_000).parse_args(), score=450
    )
