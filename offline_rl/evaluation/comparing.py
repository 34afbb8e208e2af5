"""`compare`: which policy is best, and whether it beats what was logged."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.checkpoints.folder import RunFolder, checkpoint_in
from offline_rl.core import page
from offline_rl.core.addresses import without_secrets
from offline_rl.core.errors import UserError, require_positive, require_within, warn
from offline_rl.core.progress import Progress
from offline_rl.core.specs import Array
from offline_rl.data.dataset import Dataset
from offline_rl.data.source import Source
from offline_rl.data.storage.store import PathLike
from offline_rl.envs import making
from offline_rl.envs.making import EnvLike
from offline_rl.evaluation import on_logs, ranking
from offline_rl.evaluation.intervals import Sample
from offline_rl.evaluation.offline import within_budget
from offline_rl.evaluation.online import evaluate
from offline_rl.evaluation.ranking import Comparison
from offline_rl.inference.loading import as_policy
from offline_rl.inference.policy import Policy

PolicyLike = Policy | PathLike


def compare(
    policies: Sequence[PolicyLike] | Mapping[str, PolicyLike] | PolicyLike,
    data: Dataset | None = None,
    *,
    env: EnvLike | None = None,
    episodes: int = 30,
    seed: int = 0,
    gamma: float = 0.99,
    greedy: bool = True,
    checkpoints: bool = False,
    fqe_updates: int | None = None,
    report: PathLike | None = None,
    memory_budget: int | str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Ranks policies on the same held-out data, or in an environment on the same seeds.

    It gives a `verdict`, the `policies` best first as `{name, value, low, high}`, the `logged`
    behaviour's value, paired `differences`, and `warnings`.

    Args:
        policies: Runs, checkpoints or `Policy`s, or a dict of them by name.
        data: Episodes that none of them trained on. With `env`, it only gives the baseline.
        env: An id or a factory, to play `episodes` from `seed`. With no data, it is the runs' own.
        gamma: The discount, on data. Played returns have none.
        checkpoints: Ranks every checkpoint that each run has kept.
        fqe_updates: The length of each critic's fit. The default follows the horizon and the data.
        report: An HTML file to write.
    """
    require_positive(episodes=episodes, fqe_updates=fqe_updates)
    require_within(0, 1, gamma=gamma)
    if report is not None:
        page.check_target(report)
    names, given = zip(*_named(policies, checkpoints), strict=True)
    loaded = [as_policy(each) for each in given]
    source = None if data is None else within_budget(data, memory_budget)
    if source is not None and env is None:
        comparison = on_logs.compared(
            names,
            loaded,
            source,
            gamma=gamma,
            greedy=greedy,
            fqe_updates=fqe_updates,
            progress=progress,
        )
    else:
        env = env or _own_env(loaded)
        comparison = _played(loaded, env, episodes, seed, greedy, progress)
        comparison.logged = None if source is None else _logged_returns(source)
    result = ranking.ranked(comparison, list(names))
    for message in result["warnings"]:
        warn(message)
    if report is not None:
        from offline_rl.evaluation.report import write_report

        write_report(report, result, [loaded[index] for index in comparison.order], source, env)
    return result


def _named(policies: Any, checkpoints: bool) -> list[tuple[str, PolicyLike]]:
    if isinstance(policies, Policy | str | os.PathLike):
        policies = [policies]
    if isinstance(policies, Mapping):
        named = [(str(name), each) for name, each in policies.items()]
    else:
        named = [
            (f"policy {number}" if isinstance(each, Policy) else without_secrets(str(each)), each)
            for number, each in enumerate(policies, 1)
        ]
    if not named:
        raise UserError("There is nothing to compare. Give one or more runs.")
    for _, each in named:
        if not isinstance(each, Policy | str | os.PathLike):
            raise UserError(
                f"Expected a run's path or a Policy, but found a {type(each).__name__}."
            )
    if not checkpoints:
        return named
    return [pair for name, each in named for pair in _checkpoints(name, each)]


def _checkpoints(name: str, run: PolicyLike) -> list[tuple[str, PolicyLike]]:
    """The checkpoints of a run, each named by its path, which `load_policy` takes."""
    if isinstance(run, Policy):
        return [(name, run)]
    folder = RunFolder(run)
    paths = [checkpoint_in(folder.address, step) for step in folder.steps()]
    return [(without_secrets(path), path) for path in paths] or [(name, run)]


def _own_env(policies: Sequence[Policy]) -> str:
    (env, *others) = {making.saved_id(policy._env) for policy in policies}
    if env is None or others:
        raise UserError(
            "These runs share no environment. Give held-out episodes with --data (data=), or name "
            "an environment with --env (env=)."
        )
    return env


def _played(
    policies: Sequence[Policy], env: EnvLike, episodes: int, seed: int, greedy: bool, progress: bool
) -> Comparison:
    samples = []
    with Progress("Playing", "episode", episodes * len(policies), progress) as bar:
        for policy in policies:
            played = evaluate(policy, env, episodes=episodes, seed=seed, greedy=greedy)
            samples.append(Sample(np.array(played["returns"])))
            bar.advance(episodes)
    where = env if isinstance(env, str) else "the environment"
    measure = f"The mean return of the same {episodes:,} seeds in {where}, with 95% intervals."
    return Comparison("played", measure, episodes, samples)


def _logged_returns(source: Source) -> Sample | None:
    """The returns of the episodes that were logged to their end, or of all if none was."""
    if "reward" not in source.schema.specs or not source.schema.ordered:
        warn("The data has no whole episodes with rewards, so there is no logged baseline.")
        return None
    blocks: list[Array] = list(
        source.map(lambda block: np.stack([block.returns, block.terminated | block.truncated]))
    )
    returns, has_ended = np.concatenate(blocks, 1)
    return Sample(returns[has_ended > 0] if has_ended.any() else returns)
