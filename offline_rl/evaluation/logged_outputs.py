"""Runs a policy's network over every step of logged episodes."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.builtin.observations import DecodePNG
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array, Spec, squeezed
from offline_rl.data.source import Source
from offline_rl.inference.actor import Actor, undoing_stages
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.step_reader import ArrayStepReader
from offline_rl.models.trunk import RecurrentCore

_ROWS_AT_ONCE = 512


@dataclasses.dataclass
class StepOutputs:
    """The policy's outputs and the logged actions, with a row for each of some steps."""

    distribution: Any
    action: dict[str, Tensor]
    # A critic's input: the inputs that are vectors, and the network's features for the rest.
    features: Tensor
    # Subtracting it turns a log-density over the model's actions into one over the data's.
    log_jacobian: Tensor


class PolicyOnLogs:
    """Runs a policy on blocks of a source's episodes. Construction checks that the two fit."""

    def __init__(self, actor: Actor, source: Source) -> None:
        self._actor = actor
        specs = _input_specs(actor, source)
        has_raw_bytes = any(spec.encoding == "bytes" for spec in specs.values())
        decoder = None if has_raw_bytes else DecodePNG()
        connectors = [decoder, *actor.chain.connectors]
        chain = build(connectors, specs, actor.chain.stats, source.example.columns, first_number=0)
        if model_inputs(chain.output_specs).keys() != actor.network.trunk.encoder.specs.keys():
            observations = column_names.under("obs", specs)
            raise UserError(f"This data's observations, {observations}, are not the policy's.")
        # As outputs, the columns that an inverse takes are kept.
        keys = [key for stage in undoing_stages(chain) for key, _ in stage.inverse_inputs]
        for_inverses = {f"@undo/{key}": key for key in keys}
        chain.outputs |= for_inverses
        outputs = ["action", *map(column_names.root, [*actor.keys, *for_inverses])]
        self._batch_plan = BatchPlan(chain, outputs, SampleSpec())
        self._batch_plan.check(source.schema)
        if actor.network.trunk.memory and not source.schema.ordered:
            raise UserError(
                "A recurrent policy cannot be evaluated on transitions with no time order."
            )

    @torch.no_grad()
    def __call__(self, block: Episodes) -> Iterator[StepOutputs]:
        """Yields the outputs for a few steps at a time, so that long episodes fit in memory."""
        network = self._actor.network
        state = None
        for t, values in self._encoded_batches(self._prepared(block)):
            latent = values.pop("@features")
            if network.trunk.memory is not None:
                latent, state = _unroll(network.trunk.memory, latent, t, state)
            mask = values.get("action_mask", self._actor.allowed)
            yield StepOutputs(
                distribution=network.head(latent, mask),
                action={name: values[name] for name in column_names.under("action", values)},
                features=self._critic_features(values, latent),
                log_jacobian=values["@log_jacobian"],
            )

    def _prepared(self, block: Episodes) -> EpisodeArrays:
        """The block laid out for sampling, with rows in the shapes that the policy expects."""
        specs = self._batch_plan.chain.inputs
        columns = dict(block.columns)
        for name, column in block.columns.items():
            if name in specs and name not in block.baked and isinstance(column, np.ndarray):
                columns[name] = column.reshape(len(column), *specs[name].shape)
        started = self._batch_plan.to_arrays(block.replace(columns=columns))
        return self._batch_plan.decode(started)

    def _encoded_batches(self, arrays: EpisodeArrays) -> Iterator[tuple[Array, dict[str, Tensor]]]:
        """Each row's time step, and the chain's outputs, with `@features` in place of images."""
        trunk = self._actor.network.trunk
        chain = self._batch_plan.chain
        counts = arrays.entries["length"]
        episode = np.repeat(np.arange(len(counts)), counts)
        t = cols.ranges(np.zeros_like(counts), counts)
        for start in range(0, len(t), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            reader = ArrayStepReader.at(chain, arrays, arrays.entries[episode[rows]], t[rows])
            values = {
                name: chain.value(key, reader) for name, key in self._batch_plan.outputs.items()
            }
            batch = {name: values[name] for name in values if not chain.output_specs[name].is_image}
            batch["@features"] = trunk.dense(trunk.encoder(values))
            batch["@log_jacobian"] = _log_jacobian(chain, values, reader)
            yield t[rows], batch

    def _critic_features(self, values: dict[str, Tensor], latent: Tensor) -> Tensor:
        trunk = self._actor.network.trunk
        vector_inputs = [name for name in trunk.encoder.specs if name in values]
        features = [values[name].reshape(len(latent), -1).float() for name in vector_inputs]
        has_images = len(vector_inputs) < len(trunk.encoder.specs)
        if has_images or trunk.memory is not None:
            features.append(latent)
        return torch.cat(features, 1)


def _unroll(
    core: RecurrentCore, features: Tensor, t: Array, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Runs the core from `state`, and afresh wherever t is 0. Gives its outputs and last state."""
    boundaries = sorted({0, *np.flatnonzero(t == 0), len(t)})
    outputs = []
    for start, stop in itertools.pairwise(boundaries):
        output, state = core.run(features[None, start:stop], state if t[start] else None)
        outputs.append(output[0])
    return torch.cat(outputs), state


def _log_jacobian(chain: Chain, values: dict[str, Tensor], reader: ArrayStepReader) -> Tensor:
    """The log-determinant of the map from the model's actions to the data's."""
    total = torch.zeros(len(reader.rows))
    for name in column_names.under("action", values):
        if values[name].is_floating_point() and chain.inverses(name):
            above = chain.undone(name, values[name] + 0.01, reader)
            below = chain.undone(name, values[name] - 0.01, reader)
            slopes = (above - below).abs() / 0.02
            total = total + slopes.log().reshape(len(total), -1).sum(1)
    return total


def _input_specs(actor: Actor, source: Source) -> dict[str, Spec]:
    """The data's specs, with the policy's in place of those that it reads unencoded."""
    specs = dict(source.schema.specs)
    for name, needed in actor.chain.inputs.items():
        in_data = specs.get(name)
        if in_data is None or not _can_supply(in_data, needed):
            raise UserError(
                f"The policy needs '{name}' as {needed}, but in this data it is "
                f"{in_data or 'absent'}."
            )
        if not in_data.encoding:
            specs[name] = needed
    return specs


def _can_supply(in_data: Spec, needed: Spec) -> bool:
    return in_data.encoding == "bytes" or squeezed(in_data.shape) == squeezed(needed.shape)
