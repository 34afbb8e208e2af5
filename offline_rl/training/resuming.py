"""Going on from a checkpoint: with the saved settings, with changed ones, or as a warm start."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.connectors import base
from offline_rl.core import column_names, serialization
from offline_rl.core.errors import UserError
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.opening import read
from offline_rl.envs.making import saved_id
from offline_rl.models import saving
from offline_rl.models.config import Model, as_model
from offline_rl.training.request import RunRequest
from offline_rl.training.settings import Settings
from offline_rl.training.setup import RunSetup
from offline_rl.training.task import LearnerState

_MUST_STAY = ("connectors", "inputs", "model", "actions", "squashed")


def request_from(
    before: Mapping[str, Any] | None,
    algorithm: Algorithm | None,
    data: Dataset | None,
    connectors: Any,
    model: Model | str | nn.Module | None,
    settings: dict[str, Any],
) -> RunRequest:
    """What the user gives replaces what was saved."""
    if before is not None:
        algorithm = algorithm or serialization.restore(Algorithm, before["algorithm"], "algorithm")
        if connectors is None:
            connectors = [base.restore(described) for described in before["connectors"]]
        if model is None or model == (
            before["policy"]["model"]["memory"] or before["policy"]["model"]["encoder"]
        ):
            model = saving.restore(before["policy"]["model"])
        env = settings["env"] if "env" in settings else saved_id(before["settings"]["env"])
        unused = {} if env else {"stop_return": None, "eval_every": None}
        settings = before["settings"] | unused | {"env": env} | settings
        if data is None and before["data"]["read"] is None:
            raise UserError(
                "This run's data did not come straight from files. Give it again, with --data "
                "(data=)."
            )
        data = data or read(**before["data"]["read"])
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"Expected an algorithm, such as BC(), but found {algorithm!r}.")
    if data is None:
        raise UserError("There is no data to train on. Give it with --data (data=).")
    return RunRequest(
        algorithm,
        source_of(data),
        connectors,
        as_model("auto" if model is None else model),
        Settings.of(settings),
    )


def state_of(checkpoint: Checkpoint) -> LearnerState:
    tensors = checkpoint.tensors["policy"] | checkpoint.tensors["learner"]
    return LearnerState(checkpoint.step, tensors, checkpoint.manifest["cursors"])


def resume(plan: RunSetup, checkpoint: Checkpoint) -> list[str]:
    """Starts the job from the checkpoint, and says what has changed."""
    before, now, state = checkpoint.manifest, plan.description, state_of(checkpoint)
    fixed = [_fixed_parts(description) for description in (before, now)]
    clashes = _differences(*fixed) or _differences(
        {n: list(t.shape) for n, t in state.tensors.items() if n.startswith("networks.")},
        {n: list(t.shape) for n, t in plan.task.networks.state_dict(prefix="networks.").items()},
    )
    if clashes:
        rows = "".join(
            f"\n  {name}\n    saved: {old}\n    new:   {new}" for name, old, new in clashes[:8]
        )
        raise UserError(
            f"This run cannot go on with these changes:{rows}\nStart a new run from its weights "
            "instead, with --warm-start RUN (warm_start=) and another --out."
        )
    if any(before["data"][name] != now["data"][name] for name in ("episodes", "steps")):
        state = dataclasses.replace(state, cursors=[{}])
    plan.task = dataclasses.replace(plan.task, start=state)
    changes = _differences(*(_free_parts(description) for description in (before, now)))
    lines = [
        f"  {name}: {old} -> {new}, in effect from step {state.step + 1}"
        for name, old, new in changes
    ]
    return [f"Resuming from step {state.step}.", *lines]


def _fixed_parts(description: Mapping[str, Any]) -> dict[str, Any]:
    parts = {name: description["policy"][name] for name in _MUST_STAY}
    # Fitted statistics are saved under their stage's number.
    stages = enumerate(parts["connectors"], 1)
    parts["connectors"] = {number: c for number, c in stages if c and not c["decodes"]}
    parts["inputs"] = {
        name: {"shape": list(spec["shape"])} for name, spec in parts["inputs"].items()
    }
    return serialization.as_json(parts | {"algorithm": description["algorithm"]["name"]}, "")


def _free_parts(description: Mapping[str, Any]) -> dict[str, Any]:
    data = description["data"]
    place = ", ".join(data["read"]["path"][:3]) if data["read"] else data["description"]
    return {
        **description["algorithm"]["fields"],
        **description["settings"],
        "connectors": [
            connector.get("name") or connector["function"]
            for connector in description["connectors"]
        ],
        "data": f"{place} ({data['steps']:,} steps)",
    }


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    left, right = column_names.flatten("", old), column_names.flatten("", new)
    return [
        (n, left.get(n), right.get(n)) for n in {**left, **right} if left.get(n) != right.get(n)
    ]


def warm_start(plan: RunSetup, checkpoint: Checkpoint) -> list[str]:
    """Takes the weights whose name and shape fit, and lists the rest."""
    ours, theirs = plan.task.networks.state_dict(prefix="networks."), state_of(checkpoint).tensors
    fitting = {
        n: theirs[n]
        for n, tensor in ours.items()
        if n in theirs and theirs[n].shape == tensor.shape
    }
    plan.task = dataclasses.replace(plan.task, start=LearnerState(0, fitting, [{}]))
    fresh = [name.removeprefix("networks.") for name in ours if name not in fitting]
    unused = [
        n.removeprefix("networks.") for n in theirs if n.startswith("networks.") and n not in ours
    ]
    return [
        f"Warm start: {len(fitting)} of {len(ours)} tensors are loaded.",
        *([f"  Starting afresh: {', '.join(fresh)}"] if fresh else []),
        *([f"  Not used: {', '.join(unused)}"] if unused else []),
    ]
