"""`compare`: which policy is best, and whether it beats what was logged."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from offline_rl.checkpoints.folder import SWEEP, RunFolder, checkpoint_in
from offline_rl.checkpoints.shapes import SweepRow
from offline_rl.core import page
from offline_rl.core.addresses import joined, without_secrets
from offline_rl.core.errors import UserError, require_positive, require_within, warn
from offline_rl.data.dataset import Dataset
from offline_rl.data.source import Source
from offline_rl.data.storage.store import PathLike
from offline_rl.envs.making import EnvLike
from offline_rl.evaluation import in_env, on_logs, sources, verdicts
from offline_rl.evaluation.estimating import Estimates
from offline_rl.evaluation.players import Player, PolicyLike, as_player
from offline_rl.evaluation.verdicts import Comparison


def compare(
    policies: Sequence[PolicyLike] | Mapping[str, PolicyLike] | PolicyLike,
    data: Dataset | None = None,
    *,
    env: EnvLike | None = None,
    episodes: int = 30,
    seed: int = 0,
    gamma: float = 1.0,
    greedy: bool = True,
    by: str | None = None,
    ignore: Sequence[str] = (),
    checkpoints: bool = False,
    fqe_updates: int | None = None,
    report: PathLike | None = None,
    memory_budget: int | str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Ranks policies on the same logged episodes, or in an environment on the same seeds.

    It gives a `verdict`, the `policies` best first as `{name, value, low, high, over_logged}`, the
    `logged` behaviour's value, paired `differences`, and `notes`. Where the data cannot support an
    estimate, its three numbers are None and it has a `reason`.

    Args:
        policies: Runs, checkpoints, sweeps, `Policy`s, functions of one observation or `random`,
            or a dict of them by name.
        data: Logged episodes. With `env`, it only gives the baseline.
        env: An id or a factory, to play `episodes` from `seed`. With no data, it is the runs' own.
        gamma: The discount, on data. Played returns have none.
        by: A column of the data. `segments` then has a result for each of its values or quartiles.
        ignore: Unused columns that only follow from the action, and so cannot have decided it.
        checkpoints: Ranks every checkpoint that each run has kept.
        fqe_updates: The length of the networks' fit. The default follows the size of the data.
        report: An HTML file to write.
    """
    require_positive(episodes=episodes, fqe_updates=fqe_updates)
    require_within(0, 1, gamma=gamma)
    if report is not None:
        page.check_target(report)
    names, given = zip(*_named(policies, checkpoints), strict=True)
    players = [as_player(each) for each in given]
    source = None if data is None else sources.within_budget(data, memory_budget)
    if source is not None and env is None:
        ignore = [ignore] if isinstance(ignore, str) else ignore
        options = on_logs.Options(
            gamma=gamma,
            greedy=greedy,
            fqe_updates=fqe_updates,
            by=by,
            ignore=ignore,
            progress=progress,
        )
        comparison, about, _ = _on_log(names, players, source, options)
    elif by is not None:
        raise UserError("--by (by=) divides logged episodes. Give --data, and no --env.")
    else:
        env = env or in_env.own_env(players)
        comparison, about = in_env.played(players, env, source, episodes, seed, greedy, progress)

    result = _result(names, comparison, about)
    for message in result["warnings"]:
        warn(message)
    if report is not None:
        from offline_rl.evaluation.report import write_report

        write_report(report, result, [players[index] for index in comparison.order], source, env)
    return result


def cross_fitted(
    pairs: Mapping[str, Sequence[Player]], source: Source, progress: bool
) -> tuple[dict[str, Any], dict[str, Estimates]]:
    """As `compare`, for pairs of policies that trained on opposite halves of `source`.

    It also returns each pair's `Estimates`, by name.
    """
    players = [player for pair in pairs.values() for player in pair]
    names = [name for name in pairs for _ in range(2)]
    options = on_logs.Options(progress=progress, cross_fitted=True)
    comparison, about, estimates = _on_log(names, players, source, options)
    return _result(list(pairs), comparison, about), dict(zip(pairs, estimates, strict=True))


def _result(names: Sequence[str], comparison: Comparison, about: dict[str, Any]) -> dict[str, Any]:
    ranking = verdicts.ranked(names, comparison)
    return {"verdict": verdicts.verdict(ranking, about["outcome"]), **ranking, **about}


def _on_log(
    names: Sequence[str], players: Sequence[Player], source: Source, options: on_logs.Options
) -> tuple[Comparison, dict[str, Any], list[Estimates]]:
    """The comparison, the result's other keys, and each policy's estimates."""
    if "reward" not in source.schema.specs:
        raise UserError(
            "Comparing on data needs its rewards. Name their column with --column reward=SOURCE, "
            "or compare in an environment with --env (env=)."
        )
    judgement = on_logs.judge(names, players, source, options)
    judged = judgement.overall
    if judged is None:
        raise UserError(
            "Comparing on data needs whole episodes, and these are single transitions with no time "
            "order. Compare in an environment with --env (env=)."
        )
    reward = source.reading.roles.get("reward", ("reward",))[0]
    if judged.longest == 1:
        outcome, scope = f"{reward} per decision", f"{judged.episodes:,} logged decisions"
    else:
        summed = "total" if options.gamma == 1 else f"discounted (by {options.gamma:g} a step)"
        outcome = f"{summed} {reward} per episode"
        scope = f"{judged.episodes:,} logged episodes, of up to {judged.longest:,} steps"
    ranked_by = " The ranking goes by their low ends." if len(names) > 1 else ""
    methods = dict.fromkeys(each.method for each in judged.estimates if each.method)
    about: dict[str, Any] = {
        "outcome": outcome,
        "method": " and ".join(sorted(map(str, methods))) or None,
        "measure": f"The {outcome}, estimated from {scope}, with 95% intervals.{ranked_by}",
        "episodes": judged.episodes,
        "notes": judgement.notes,
        "warnings": judgement.warnings,
    }
    if options.by is not None:
        about["by"] = options.by
        about["segments"] = []
        for label, segment in judgement.segments.items():
            ranking = verdicts.ranked(names, Comparison.on_log(segment))
            said = {"segment": label, "episodes": segment.episodes}
            about["segments"].append(
                said | {"verdict": verdicts.verdict(ranking, outcome), **ranking}
            )
    return Comparison.on_log(judged), about, judged.estimates


def _named(policies: Any, checkpoints: bool) -> list[tuple[str, PolicyLike]]:
    if isinstance(policies, Mapping):
        named = [(str(name), each) for name, each in policies.items()]
    else:
        listed = (
            policies
            if isinstance(policies, Iterable) and not isinstance(policies, str)
            else [policies]
        )
        named = [(_name_of(each, number), each) for number, each in enumerate(listed, 1)]
    if not named:
        raise UserError("There is nothing to compare. Give one or more runs.")
    named = [pair for name, each in named for pair in runs_of_sweep(name, each)]
    if not checkpoints:
        return named
    return [pair for name, each in named for pair in _checkpoints(name, each)]


def _name_of(policy: PolicyLike, number: int) -> str:
    if isinstance(policy, str | os.PathLike):
        return without_secrets(str(policy))
    name = getattr(policy, "__name__", "")
    return name if name.isidentifier() else f"policy {number}"


def runs_of_sweep(name: str, policy: PolicyLike) -> list[tuple[str, PolicyLike]]:
    """Expands a sweep's folder into its finished runs. Any other policy is returned as it is."""
    folder = RunFolder(policy) if isinstance(policy, str | os.PathLike) else None
    rows = folder and folder.read_json(SWEEP, list[SweepRow])
    if not (folder and rows):
        return [(name, policy)]
    if len(tasks := sorted({str(row.get("task")) for row in rows})) > 1:
        raise UserError(f"{name} has several tasks. Compare one of them, as in {name}/{tasks[0]}.")
    runs: list[tuple[str, PolicyLike]] = []
    for row in rows:
        # The folder may have moved, so only the part of a run's path inside it is used.
        has_task = bool(row.get("task")) and folder.storage.exists(
            f"{folder.path}/{row['task']}/{SWEEP}"
        )
        depth = 1 + bool(row["settings"]) + has_task
        places = [
            "/".join(run.split("/")[-depth:]) for run in row["runs"] if run not in row["errors"]
        ]
        runs += [(f"{name.rstrip('/')}/{each}", joined(folder.address, each)) for each in places]
    return runs


def _checkpoints(name: str, run: PolicyLike) -> list[tuple[str, PolicyLike]]:
    """The checkpoints of a run, each named by its path, which `load_policy` takes."""
    if not isinstance(run, str | os.PathLike):
        return [(name, run)]
    folder = RunFolder(run)
    paths = [checkpoint_in(folder.address, step) for step in folder.steps()]
    return [(without_secrets(path), path) for path in paths] or [(name, run)]
