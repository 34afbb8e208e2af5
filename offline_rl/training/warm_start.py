"""`WarmStart`: a new run that begins with an earlier run's policy.

Weights mean something only with the chain, the statistics, the labels and the action space that
they were trained with, so those are taken over too, wherever the new data fits them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.connectors.base import Augmentation, Connector, Decoder, Fitted, Stats
from offline_rl.connectors.builtin.history import StateColumns
from offline_rl.connectors.builtin.observations import DecodePNG, OneHot
from offline_rl.connectors.builtin.tabular import FillMissing, OneHotLabels
from offline_rl.connectors.graph import probing
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Space, Spaces, spaces_from_json, specs_from_json
from offline_rl.data.labels import TEXT, Labels
from offline_rl.data.reading import check_same_order
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.inference.actor import EnvSpec
from offline_rl.inference.features import Features
from offline_rl.inference.policy_spec import connectors_from_json, stats_from
from offline_rl.inference.provenance import Provenance
from offline_rl.loader.preparing import baked
from offline_rl.training import resuming
from offline_rl.training.request import RunRequest
from offline_rl.training.start import Description, FirstState, Start, allowed_by_either, horizon_of
from offline_rl.training.task import LearnerState

# A run adds these by itself, to suit its own data and model.
_ADDED_BY_THE_RUN = (DecodePNG, FillMissing, OneHotLabels, StateColumns)


class WarmStart(Start):
    """Each method gives one part of the new run, changed so that the policy acts as it did."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.trained_on = Provenance.of(checkpoint.manifest, None).trained_on
        self._policy = checkpoint.manifest["policy"]
        self._inputs = specs_from_json(self._policy["inputs"])
        self._features = Features.from_json(self._policy["features"])
        # For the run's summary: what could not be taken over.
        self._notes: list[str] = []

    def request(self, request: RunRequest) -> RunRequest:
        """A request that names no connectors gets those that the earlier policy acts through."""
        source = request.source
        check_same_order(self._features.reading, source.reading)
        specs = source.schema.specs
        observations = column_names.under("obs", specs)
        shapes = {name: specs[name].shape for name in observations}
        saved = {name: self._inputs[name].shape for name in column_names.under("obs", self._inputs)}
        had_own_encoder = isinstance(self._policy["model"]["encoder"], Mapping)
        fits = shapes == saved and had_own_encoder == isinstance(request.model.encoder, nn.Module)
        if request.connectors is not None or baked.later_connectors(source) or not fits:
            return request
        decoders = [DecodePNG(column=n) for n in observations if specs[n].encoding == "image"]
        earlier = connectors_from_json(self._policy["connectors"])
        kept = [each for each in earlier if each and not isinstance(each, _ADDED_BY_THE_RUN)]
        return dataclasses.replace(request, connectors=[*decoders, *kept])

    def labels(self, found: Labels) -> Labels:
        """The earlier labels. New ones are added, so the layers that hold them change shape."""
        result = dict(found)
        for name in found.keys() & self._features.labels.keys():
            old, new = self._features.labels[name], found[name]
            if (old.shape, old.dtype == TEXT, old.is_one_hot) == (
                new.shape,
                new.dtype == TEXT,
                new.is_one_hot,
            ):
                joined = tuple(sorted({*old.labels, *new.labels}))
                has_others = old.has_others or new.has_others
                result[name] = dataclasses.replace(new, labels=joined, has_others=has_others)
        return result

    def stats(
        self, connectors: Sequence[Connector], source: Source, data: DatasetStats
    ) -> dict[str, Stats]:
        """The earlier statistics of each fitted stage that has the same input as it had then."""
        earlier = {}
        described = self._policy["connectors"]
        try:
            saved = stats_from(self._checkpoint.tensors["policy"])
            chain = build(connectors_from_json(described), self._inputs, saved)
            advice = "let this run learn the change"
            probing.require_unchanged(described, probing.described(chain), "then", advice)
            earlier = {_lineage(chain, stage): stage.stats for stage in chain.stages.values()}
        except UserError as error:
            # The user may well be starting again because of that.
            self._notes.append(f"The earlier chain is not taken over: {error}")
        chain = build(connectors, source.schema.specs, samples=source.example.columns)
        kept = {}
        for stage in chain.stages.values():
            if not isinstance(stage.connector, Fitted):
                continue
            stats = earlier.get(_lineage(chain, stage))
            if stats is None:
                self._notes.append(f"Fitted anew: {stage.signature}")
            elif isinstance(stage.connector, OneHot) and stage.input_keys[0] in data.ranges:
                low, high, _ = data.ranges[stage.input_keys[0]]
                ends = [*stats["values"].tolist(), int(low[0]), int(high[0])]
                kept[stage.name] = {"values": torch.arange(min(ends), max(ends) + 1)}
            else:
                kept[stage.name] = stats
        return kept

    def actions(
        self, model_actions: Spaces, env_spec: EnvSpec, is_declared: bool, has_mask: bool
    ) -> tuple[Spaces, EnvSpec]:
        if not is_declared:
            env_actions = self._widened(env_spec.actions, "env_actions", has_mask)
            env_spec = dataclasses.replace(env_spec, actions=env_actions)
        return self._widened(model_actions, "actions", is_declared or has_mask), env_spec

    def horizon(self, found: int) -> int:
        return horizon_of(self._checkpoint.manifest, found)

    def allowed(self, allowed: tuple[bool, ...] | None) -> tuple[bool, ...] | None:
        return allowed_by_either(allowed, self._policy)

    def _widened(self, spaces: Spaces, key: str, is_fixed: bool) -> Spaces:
        """The spaces saved under `key`, widened to hold these.

        `is_fixed` says that an environment or a mask sets the number of discrete choices.
        """
        result = dict(spaces)
        for name, old in spaces_from_json(self._policy[key]).items():
            new = spaces.get(name)
            if new is None or (old.discrete, old.shape) != (new.discrete, new.shape):
                continue
            if not (new.discrete and is_fixed):
                low = np.minimum(old.bounds[0], new.bounds[0])
                high = np.maximum(old.bounds[1], new.bounds[1])
                result[name] = Space.of(new.discrete, new.shape, new.dtype, low, high)
            if key == "actions" and not np.array_equal(result[name].bounds, old.bounds):
                self._notes.append(f"{name} was {old}, and is now {result[name]}")
        return result

    def first_state(self, description: Description, networks: nn.ModuleDict) -> FirstState:
        """Takes the weights whose name and shape fit, and lists the rest."""
        saved = resuming.state_of(self._checkpoint).tensors
        saved_shapes, shapes = resuming.saved_and_new_shapes(saved, networks)
        fitting = {name: saved[name] for name in shapes if saved_shapes.get(name) == shapes[name]}
        notes = list(self._notes)
        left_over = {
            "Starting afresh": [name for name in shapes if name not in fitting],
            "Not used": [name for name in saved_shapes if name not in shapes],
        }
        for heading, names in left_over.items():
            if names:
                short_names = [name.removeprefix("networks.") for name in names]
                notes.append(f"{heading}: {', '.join(short_names)}")
        heading = f"Warm start: {len(fitting)} of {len(shapes)} tensors are loaded."
        # Online play may begin at once only if the whole of the earlier run was taken over.
        is_whole = not self._notes and len(fitting) == len(shapes)
        lines = [heading, *(f"  {note}" for note in notes)]
        return FirstState(LearnerState(tensors=fitting), lines, 0 if is_whole else None)


def _lineage(chain: Chain, stage: Stage) -> tuple[Any, ...]:
    """What decides a stage's input: the shapes of the stored columns, and the stages before it."""
    shapes = [(name, chain.inputs[name].shape) for name in sorted(chain.reach([stage.output]))]
    stages = chain.stages_for([stage.output])
    ignored = (Augmentation, Decoder)
    return *shapes, *(each.signature for each in stages if not isinstance(each.connector, ignored))
