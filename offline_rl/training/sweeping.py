"""`sweep`: trains every combination of some settings with several seeds, and sums them up."""

import dataclasses
import functools
import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from offline_rl.algorithms.base import Algorithm
from offline_rl.checkpoints.folder import RunFolder
from offline_rl.core import serialization
from offline_rl.core.addresses import joined, without_secrets
from offline_rl.core.errors import TrainingError, UserError, import_ray, require_positive, warn
from offline_rl.core.terminal import aligned, say
from offline_rl.data.dataset import Dataset
from offline_rl.data.storage.store import PathLike
from offline_rl.models.config import Model, as_model
from offline_rl.training.request import ModelLike, prepared_once, read_again
from offline_rl.training.run import train
from offline_rl.training.settings import Settings

_SUMMARY = "sweep.json"
_LONGEST_NAME = 100
# What a trial gives back: its last metrics, or the message of its failure.
_Outcome = dict[str, float] | str


def sweep(
    algorithm: Algorithm,
    data: Dataset,
    *,
    out: PathLike,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | Sequence[int] = 3,
    connectors: Sequence[Any] | None = None,
    model: ModelLike | None = None,
    resume: bool = False,
    progress: bool = True,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Runs on Ray Tune, from data that is prepared once. Gives a row for each combination.

    A row has its `settings`, its `runs`, the `errors` of those that failed, and in `metrics` the
    `mean` and `std` of each final metric over the others. The rest is as in `train`.

    Args:
        grid: The values to try for fields of the algorithm or the model, or settings of `train`.
        seeds: How many, counted from `seed`, or a list of them.
        resume: Finishes the runs in `out` that are unfinished.
    """
    folder = RunFolder(out)
    if not resume and not folder.is_empty():
        raise UserError(
            f"{folder.name} is not empty. Finish its sweep with --resume (resume=True), or choose "
            "another --out."
        )
    seeds = _seed_list(seeds, first=settings.get("seed", 0))
    points = _combinations(grid or {})
    shared = {"connectors": connectors, "model": as_model(model or "auto"), **settings}
    # A mistake in any combination shows before the data is read.
    arguments = [_arguments_at(point, algorithm, shared) for point in points]
    import_ray()
    from offline_rl.distributed.ray_tune import run_trials

    # Workers have another working folder.
    root = folder.absolute_address
    reading = prepared_once(data, joined(root, "data"), settings.get("memory_budget"))
    runs = [
        [joined(root, f"{_folder_name(point)}seed-{seed}") for seed in seeds] for point in points
    ]
    trials = [
        functools.partial(_trial, reading, own | {"out": run, "seed": seed})
        for own, own_runs in zip(arguments, runs, strict=True)
        for seed, run in zip(seeds, own_runs, strict=True)
    ]
    all_runs = list(itertools.chain(*runs))
    outcomes: dict[str, _Outcome] = {}

    def on_result(index: int, outcome: _Outcome) -> None:
        outcomes[all_runs[index]] = outcome
        if progress:
            say(
                f"{len(outcomes)} of {len(trials)}: {without_secrets(all_runs[index])}",
                to_stderr=True,
            )

    run_trials(trials, settings.get("device") != "cpu", on_result)
    if len(outcomes) < len(trials):
        # Tune takes Ctrl-C for itself, and returns early.
        raise KeyboardInterrupt
    rows = [_row(point, own, outcomes) for point, own in zip(points, runs, strict=True)]
    _report_errors(rows)
    folder.write_json(_SUMMARY, list(map(_as_saved, rows)))
    if progress:
        say(_table(rows))
    return rows


def _seed_list(seeds: int | Sequence[int], first: int) -> list[int]:
    if isinstance(seeds, int):
        seeds = range(first, first + seeds)
    listed = list(dict.fromkeys(seeds))
    require_positive(seeds=len(listed))
    return listed


def _combinations(grid: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise UserError(f"The grid needs a list of values for {name}, but has {values!r}.")
    if "seed" in grid:
        raise UserError("Give the seeds with --seeds (seeds=), not in the grid.")
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    if len(set(map(_folder_name, points))) < len(points):
        raise UserError(f"Two combinations of {dict(grid)} would share a folder. Leave one out.")
    return points


def _arguments_at(
    point: dict[str, Any], algorithm: Algorithm, shared: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of `train` for one combination."""
    rest = serialization.with_tuples(point)

    def changed(base: Algorithm | Model) -> Any:
        """Moves the values that are fields of `base` from `rest` into a copy of it."""
        names = {field.name for field in dataclasses.fields(base)} & rest.keys()
        return dataclasses.replace(base, **{name: rest.pop(name) for name in names})

    arguments = {"algorithm": changed(algorithm), "model": changed(shared["model"])}
    settings = {name: shared[name] for name in shared.keys() - {"connectors", "model"}} | rest
    checked = Settings.of({name: settings[name] for name in settings.keys() - {"warm_start"}})
    if checked.num_learners > 1 or checked.scaling:
        raise UserError("Each run of a sweep has one learner. Leave out num_learners and scaling.")
    return arguments | settings | {"connectors": shared["connectors"]}


def _folder_name(point: dict[str, Any]) -> str:
    """Such as `lr=0.001,hidden=64_64/`. With no settings, it is empty."""
    texts = {
        name: re.sub(r"[^\w.+-]+", "_", without_secrets(str(value))).strip("_")
        for name, value in point.items()
    }
    name = ",".join(f"{name}={text[-_LONGEST_NAME:]}" for name, text in texts.items())
    return f"{name}/" if name else ""


def _trial(reading: Mapping[str, Any], arguments: dict[str, Any]) -> _Outcome:
    try:
        return train(data=read_again(reading), resume=True, progress=False, **arguments).metrics
    except (TrainingError, UserError) as error:
        return str(error)


def _row(point: dict[str, Any], runs: list[str], outcomes: dict[str, _Outcome]) -> dict[str, Any]:
    finished = [outcome for run in runs if isinstance(outcome := outcomes[run], dict)]
    metrics = {}
    for name in dict.fromkeys(itertools.chain(*finished)):
        # A return that is not finite never counts, as in a single run.
        values = [each[name] for each in finished if math.isfinite(each.get(name, math.nan))]
        if not values:
            continue
        std = statistics.stdev(values) if len(values) > 1 else None
        metrics[name] = {"mean": statistics.fmean(values), "std": std}
    errors = {run: outcomes[run] for run in runs if isinstance(outcomes[run], str)}
    settings = serialization.as_json(point, "The grid")
    return {"settings": settings, "runs": runs, "errors": errors, "metrics": metrics}


def _as_saved(row: dict[str, Any]) -> dict[str, Any]:
    settings = {
        name: without_secrets(value) if isinstance(value, str) else value
        for name, value in row["settings"].items()
    }
    errors = {without_secrets(run): message for run, message in row["errors"].items()}
    runs = list(map(without_secrets, row["runs"]))
    return row | {"settings": settings, "runs": runs, "errors": errors}


def _report_errors(rows: list[dict[str, Any]]) -> None:
    errors = {run: message for row in rows for run, message in row["errors"].items()}
    if not any(row["metrics"] for row in rows):
        raise TrainingError(f"Every run failed. The first: {next(iter(errors.values()))}")
    for run, message in errors.items():
        warn(f"{run} failed: {message}")


def _table(rows: list[dict[str, Any]]) -> str:
    """The return and the held-out fit, as mean ± standard deviation over the seeds."""
    names = dict.fromkeys(name for row in rows for name in row["metrics"])
    shown = [name for name in names if name == "return_mean" or name.startswith("val_")]
    shown = sorted(shown) or ["loss"]
    lines = [[*rows[0]["settings"], "seeds", *shown]]
    for row in rows:
        seeds = len(row["runs"]) - len(row["errors"])
        counted = f"{seeds} of {len(row['runs'])}" if row["errors"] else str(seeds)
        cells = [_mean_and_spread(row["metrics"].get(name)) for name in shown]
        lines.append([*map(str, _as_saved(row)["settings"].values()), counted, *cells])
    return aligned(lines)


def _mean_and_spread(metric: dict[str, float] | None) -> str:
    if metric is None:
        return "-"
    spread = "" if metric["std"] is None else f" ± {metric['std']:.2g}"
    return f"{metric['mean']:.4g}{spread}"
