"""`sweep`: trains every combination of some settings with several seeds, and sums them up."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from offline_rl.algorithms.base import Algorithm
from offline_rl.checkpoints.folder import SWEEP, RunFolder
from offline_rl.core import serialization
from offline_rl.core.addresses import joined, without_secrets
from offline_rl.core.errors import TrainingError, UserError, import_ray, require_positive, warn
from offline_rl.core.terminal import say
from offline_rl.data.dataset import Dataset
from offline_rl.data.storage.store import PathLike
from offline_rl.envs.making import EnvLike
from offline_rl.models.config import Model, as_model
from offline_rl.training import sweep_results
from offline_rl.training.request import ModelLike, prepared_once, read_again
from offline_rl.training.run import train
from offline_rl.training.settings import Settings
from offline_rl.training.sweep_results import Outcome, Reference, Row

_PLOT = "sweep.png"
_LONGEST_NAME = 100


def sweep(
    algorithm: Algorithm,
    data: Dataset | Mapping[str, Dataset],
    *,
    out: PathLike,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | Sequence[int] = 3,
    references: Mapping[str, Mapping[str, float | None]] | None = None,
    connectors: Sequence[Any] | None = None,
    model: ModelLike | None = None,
    resume: bool = False,
    progress: bool = True,
    **settings: Any,
) -> list[Row]:
    """Runs on Ray Tune, from data that is prepared once. Gives a row for each combination and task.

    A row has its `settings`, `task` and `runs`, and the `errors` of those that failed. `metrics`
    has each final metric's `values` by seed, and their `mean` and `std`. `across_tasks` has the
    `median` and the `iqm` of the normalised returns. The rest is as in `train`.

    Args:
        data: One dataset, or several by the name of their task. `env` may then be such a dict too.
        grid: The values to try for fields of the algorithm or the model, or settings of `train`.
        seeds: How many, counted from `seed`, or a list of them.
        references: By task, any of the returns `low` and `high`, which are normalised to 0 and 1,
            and `logged`, the data's own.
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
    tasks = _tasks(data, settings.get("env"), references or {})
    shared = {"connectors": connectors, "model": as_model(model or "auto"), **settings}
    # A mistake in any combination shows before the data is read.
    arguments = {
        (name, number): _arguments_at(point, algorithm, shared | {"env": task.env})
        for name, task in tasks.items()
        for number, point in enumerate(points)
    }
    import_ray()

    # Workers have another working folder.
    roots = {name: joined(folder.absolute_address, name).rstrip("/") for name in tasks}
    readings = {
        name: prepared_once(task.data, joined(roots[name], "data"), settings.get("memory_budget"))
        for name, task in tasks.items()
    }
    runs = {
        (name, n): [joined(roots[name], f"{_folder_name(points[n])}seed-{seed}") for seed in seeds]
        for name, n in arguments
    }
    trials = {
        run: functools.partial(_trial, readings[name], own | {"out": run, "seed": seed})
        for (name, number), own in arguments.items()
        for seed, run in zip(seeds, runs[name, number], strict=True)
    }
    outcomes = _run_all(trials, settings.get("device") != "cpu", progress)

    rows: list[Row] = []
    for number, point in enumerate(points):
        by_task = {name: {run: outcomes[run] for run in runs[name, number]} for name in tasks}
        rows += sweep_results.with_summary(
            [sweep_results.row(point, name, by_task[name], tasks[name].reference) for name in tasks]
        )
    _report_errors(rows)
    saved = list(map(sweep_results.as_saved, rows))
    _save(folder, saved)
    for name in filter(None, tasks):
        own_rows = [row | {"across_tasks": None} for row in saved if row["task"] == name]
        _save(RunFolder(roots[name]), own_rows)
    if progress:
        say(sweep_results.table(saved))
    return rows


class _Task(NamedTuple):
    data: Dataset
    env: EnvLike | None
    reference: Reference


def _tasks(data: Any, env: Any, references: Mapping[str, Any]) -> dict[str, _Task]:
    """The sweep's tasks by name. A single dataset is one task, whose name is empty."""
    has_names = isinstance(data, Mapping)
    if has_names and not (data and all(re.fullmatch(r"\w[\w+-]*", str(name)) for name in data)):
        raise UserError(f"Tasks name folders, so use letters, digits and _, not {list(data)}.")
    datasets = data if has_names else {"": data}
    envs = env if isinstance(env, Mapping) else dict.fromkeys(datasets, env)
    if envs.keys() != datasets.keys() or references.keys() - datasets.keys():
        raise UserError("env and references go by task, so they need the keys of a dict of data.")
    tasks = {}
    for name, dataset in datasets.items():
        given = references.get(name, {})
        is_known = isinstance(given, Mapping) and given.keys() <= set(Reference._fields)
        if not is_known or (given.get("low") is not None and given["low"] == given.get("high")):
            raise UserError(
                f"The references of {name} are {given!r}. Give a dict with any of logged, low and "
                "high, where the last two differ."
            )
        tasks[name] = _Task(dataset, envs[name], Reference(**given))
    return tasks


def _run_all(
    trials: Mapping[str, Callable[[], Outcome]], use_gpus: bool, progress: bool
) -> dict[str, Outcome]:
    from offline_rl.distributed.ray_tune import run_trials

    runs = list(trials)
    outcomes: dict[str, Outcome] = {}

    def on_result(index: int, outcome: Outcome) -> None:
        outcomes[runs[index]] = outcome
        if progress:
            say(f"{len(outcomes)} of {len(runs)}: {without_secrets(runs[index])}", to_stderr=True)

    run_trials(list(trials.values()), use_gpus, on_result)
    return outcomes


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
    """A combination's folder, such as `lr=0.001,hidden=64_64/`. Empty if there is no grid."""
    texts = {
        name: re.sub(r"[^\w.+-]+", "_", without_secrets(str(value))).strip("_")
        for name, value in point.items()
    }
    name = ",".join(f"{name}={text[-_LONGEST_NAME:]}" for name, text in texts.items())
    return f"{name}/" if name else ""


def _trial(reading: Mapping[str, Any], arguments: dict[str, Any]) -> Outcome:
    try:
        return train(data=read_again(reading), resume=True, progress=False, **arguments).metrics
    except (TrainingError, UserError) as error:
        return str(error)


def _report_errors(rows: list[Row]) -> None:
    errors = {run: message for row in rows for run, message in row["errors"].items()}
    if not any(row["metrics"] for row in rows):
        raise TrainingError(f"Every run failed. The first: {next(iter(errors.values()))}")
    for run, message in errors.items():
        warn(f"{run} failed: {message}")


def _save(folder: RunFolder, rows: list[Row]) -> None:
    folder.write_json(SWEEP, rows)
    if picture := sweep_results.plot(rows):
        with folder.writing():
            folder.storage.put(f"{folder.path}/{_PLOT}", picture)
