"""Trains `Auto`'s candidates, each as an ordinary run in the folder `trials`."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from offline_rl.core.errors import TrainingError, UserError, muted
from offline_rl.data.dataset import Dataset
from offline_rl.execution.engines import usable_cpus
from offline_rl.training.auto.candidates import Candidate
from offline_rl.training.request import read_again

# `train`, which cannot be imported from here.
Train = Callable[..., Any]
# With fewer CPUs, starting Ray takes about as long as it saves.
_CPUS_FOR_RAY = 4


class Trial(NamedTuple):
    name: str
    out: str
    # Its share of the episodes, and which side of that split it trains on. None is all of them.
    part: tuple[float, int] | None
    candidate: Candidate


def arguments_for(candidate: Candidate, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `train`, where `given` are the user's."""
    algorithm = candidate.algorithm
    decayed = dataclasses.replace(algorithm, decay_steps=algorithm.decay_steps or candidate.updates)
    has_own_model = given.get("model") is not None or given.get("warm_start") is not None
    model = {} if has_own_model else {"model": candidate.model}
    chunk = {"chunk": given.get("chunk") or candidate.chunk}
    return {**given, **model, **chunk, "algorithm": decayed, "steps": candidate.updates}


def run_all(
    train: Train,
    trials: list[Trial],
    reading: Mapping[str, Any],
    given: Mapping[str, Any],
    tell: Callable[[str], None],
) -> dict[str, float | str]:
    """By folder: each trial's samples a second, or why it failed. A finished one is not rerun."""
    calls = [functools.partial(_run, train, trial, reading, given) for trial in trials]
    outcomes = {}

    def on_result(index: int, outcome: float | str) -> None:
        outcomes[trials[index].out] = outcome
        tell(f"  {len(outcomes)} of {len(trials)}: {trials[index].name}")

    if _has_room_for_ray():
        from offline_rl.distributed.ray_tune import run_trials

        run_trials(calls, given.get("device") != "cpu", on_result)
    else:
        for index, call in enumerate(calls):
            on_result(index, call())
    return outcomes


def _has_room_for_ray() -> bool:
    return usable_cpus() >= _CPUS_FOR_RAY and importlib.util.find_spec("ray") is not None


def _run(
    train: Train, trial: Trial, reading: Mapping[str, Any], given: Mapping[str, Any]
) -> float | str:
    arguments = arguments_for(trial.candidate, given)
    try:
        # The final run gives any warning, once.
        with muted():
            data = part_of(read_again(reading), trial.part)
            result = train(data=data, out=trial.out, resume=True, progress=False, **arguments)
    except (TrainingError, UserError) as error:
        return str(error)
    # A trial that was killed just after its last checkpoint may have lost its metrics.
    return float(result.metrics.get("samples_per_s", 0))


def part_of(data: Dataset, part: tuple[float, int] | None) -> Dataset:
    return data if part is None else data.split(part[0])[part[1]]
