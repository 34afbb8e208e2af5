"""Going on from a checkpoint, with the saved settings or with changed ones."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.connectors import base
from offline_rl.connectors.base import Connector, Stats
from offline_rl.connectors.graph import probing
from offline_rl.core import column_names, serialization
from offline_rl.core.addresses import without_secrets
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces, spaces_from_json
from offline_rl.data.labels import LabelCoder
from offline_rl.data.reading import check_same_order
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.evaluation.online import check_actions
from offline_rl.inference.actor import EnvSpec
from offline_rl.inference.features import Features
from offline_rl.inference.policy_spec import stats_from
from offline_rl.inference.provenance import Provenance
from offline_rl.models.networks import distinct_tensors
from offline_rl.training.start import Description, FirstState, Start, allowed_by_either, horizon_of
from offline_rl.training.task import LearnerState

Shapes = dict[str, list[int]]

_MUST_STAY = ("connectors", "inputs", "model", "actions", "networks", "conditions", "chunk")
# Keys in the description of a user's class or function that may differ when a run is resumed.
_NOT_COMPARED = ("origin", "frozen")
_MOST_CLASHES_SHOWN = 8


class _Difference(NamedTuple):
    name: str
    old: Any
    new: Any


class Resumed(Start):
    """A run keeps its labels, its fitted statistics and its action space, even on new data."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.trained_on = Provenance.of(checkpoint.manifest, None).trained_on
        self._policy = checkpoint.manifest["policy"]
        self._features = Features.from_json(self._policy["features"])

    def fixed_coder(self, source: Source) -> LabelCoder:
        return self._features.coder(self._policy["inputs"], source.schema.specs)

    def stats(
        self, connectors: Sequence[Connector], source: Source, data: DatasetStats
    ) -> dict[str, Stats]:
        """The saved statistics, or none if the chain or its input changed. See `first_state`."""
        for name, saved_spec in self._policy["inputs"].items():
            spec = source.schema.specs.get(name)
            if spec is None or (not spec.encoding and list(spec.shape) != saved_spec["shape"]):
                return {}
        for saved, connector in zip(self._policy["connectors"], connectors, strict=False):
            if saved and not saved["decodes"]:
                described = base.describe(connector) | {"decodes": False}
                if _differences(saved, described):
                    return {}
        return stats_from(self._checkpoint.tensors["policy"])

    def actions(
        self, model_actions: Spaces, env_spec: EnvSpec, is_declared: bool, has_mask: bool
    ) -> tuple[Spaces, EnvSpec]:
        if not is_declared:
            env_actions = self._saved_if_compatible("env_actions", env_spec.actions)
            env_spec = dataclasses.replace(env_spec, actions=env_actions)
        return self._saved_if_compatible("actions", model_actions), env_spec

    def horizon(self, found: int) -> int:
        return horizon_of(self._checkpoint.manifest, found)

    def allowed(self, allowed: tuple[bool, ...] | None) -> tuple[bool, ...] | None:
        return allowed_by_either(allowed, self._policy)

    def features(self, features: Features) -> Features:
        check_same_order(self._features.reading, features.reading)
        return self._features

    def first_state(self, description: Description, networks: nn.ModuleDict) -> FirstState:
        """Refuses changes that the saved weights cannot take, and lists the others."""
        saved = self._checkpoint.manifest
        state = state_of(self._checkpoint)
        clashes = _differences(_fixed_parts(saved), _fixed_parts(description))
        if not clashes:
            clashes = _differences(*saved_and_new_shapes(state.tensors, networks))
        if clashes:
            rows = []
            for name, old, new in clashes[:_MOST_CLASHES_SHOWN]:
                rows += [f"  {name}", f"    saved: {old}", f"    new:   {new}"]
            raise UserError(
                "This run cannot go on with these changes:",
                *rows,
                "Start a new run from its weights instead, with --warm-start RUN (warm_start=) and "
                "another --out.",
            )
        before, now = (each["policy"]["connectors"] for each in (saved, description))
        advice = "start a new run from its weights, with --warm-start RUN (warm_start=)"
        probing.require_unchanged(before, now, "the run was trained", advice)
        if any(
            saved["data"][count] != description["data"][count] for count in ("episodes", "steps")
        ):
            # A position in other data means nothing, so sampling starts afresh.
            state = dataclasses.replace(state, cursor={})
        notes = [f"Resuming from step {state.step}."]
        for name, old, new in _differences(_free_parts(saved), _free_parts(description)):
            notes.append(f"  {name}: {old} -> {new}, in effect from step {state.step + 1}")
        was_online = saved["settings"].get("online_steps")
        return FirstState(state, notes, None if was_online else state.step)

    def _saved_if_compatible(self, key: str, new: Spaces) -> Spaces:
        """The saved spaces if they hold the `new` ones. Else `new`, which `first_state` refuses."""
        saved = spaces_from_json(self._policy[key])
        try:
            check_actions(new, saved)
        except UserError:
            return new
        return saved


def state_of(checkpoint: Checkpoint) -> LearnerState:
    tensors = checkpoint.tensors["policy"] | checkpoint.tensors["learner"]
    return LearnerState(checkpoint.step, tensors, checkpoint.manifest["cursor"])


def saved_and_new_shapes(
    saved: Mapping[str, Tensor], networks: nn.ModuleDict
) -> tuple[Shapes, Shapes]:
    """The shapes of a checkpoint's weights and of these networks', with each shared one once."""
    policy_first = networks["policy"].state_dict(prefix="networks.policy.", keep_vars=True)
    named = policy_first | networks.state_dict(prefix="networks.", keep_vars=True)
    new = distinct_tensors(named)
    aliases = named.keys() - new.keys()
    weights = [name for name in saved if name.startswith("networks.") and name not in aliases]
    saved_shapes = {name: list(saved[name].shape) for name in weights}
    return saved_shapes, {name: list(tensor.shape) for name, tensor in new.items()}


def _fixed_parts(description: Description) -> dict[str, Any]:
    """The parts of a run that cannot change when it is resumed."""
    parts = {name: description["policy"][name] for name in _MUST_STAY}
    # Fitted statistics are saved under their stage's number.
    parts["connectors"] = {
        number: connector
        for number, connector in enumerate(parts["connectors"], 1)
        if connector and not connector["decodes"]
    }
    parts["inputs"] = {name: {"shape": spec["shape"]} for name, spec in parts["inputs"].items()}
    parts["algorithm"] = description["algorithm"]["name"]
    return serialization.as_json(parts, "The run")


def _free_parts(description: Description) -> dict[str, Any]:
    """The parts of a run that may change when it is resumed."""
    data = description["data"]
    read = data["read"] or {}
    places = read["path"][:3] if "path" in read else [data["description"]]
    place = ", ".join(map(without_secrets, places))
    connectors = [each.get("name") or each["function"] for each in description["connectors"]]
    return {
        **description["algorithm"]["fields"],
        **description["settings"],
        "connectors": connectors,
        "weights": read.get("weights"),
        "data": f"{place} ({data['steps']:,} steps)",
    }


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[_Difference]:
    old_leaves = column_names.flatten("", _comparable(old))
    new_leaves = column_names.flatten("", _comparable(new))
    return [
        _Difference(name, old_leaves.get(name), new_leaves.get(name))
        for name in {**old_leaves, **new_leaves}
        if old_leaves.get(name) != new_leaves.get(name)
    ]


def _comparable(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    is_users_code = "fields" in value or "function" in value
    ignored = _NOT_COMPARED if is_users_code else ()
    return {key: _comparable(item) for key, item in value.items() if key not in ignored}
