"""Runs a policy's network over every observation of logged episodes."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.builtin.observations import DecodePNG
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.core.specs import squeezed
from offline_rl.data.source import Source
from offline_rl.inference.actor import Actor
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.samplers import SampleSpec
from offline_rl.loader.step_reader import ArrayStepReader
from offline_rl.models.actions import Distribution

_ROWS_AT_ONCE = 512


@dataclasses.dataclass
class Replayed:
    """A row for each observation. A final observation's row repeats the last action."""

    distribution: Distribution
    action: dict[str, Tensor]
    # What a critic may go by: the inputs that are vectors, and features for the rest.
    features: Tensor


class Replay:
    def __init__(self, actor: Actor, source: Source) -> None:
        self._actor, specs = actor, dict(source.schema.specs)
        for name, spec in actor.chain.inputs.items():
            found = specs.get(name)
            if found is None or (
                found.encoding != "bytes" and squeezed(found.shape) != squeezed(spec.shape)
            ):
                raise UserError(
                    f"The policy needs '{name}' as {spec}, but in this data it is "
                    f"{found or 'absent'}."
                )
            specs[name] = found if found.encoding else spec
        own = actor.chain.connectors
        decoder = None if any(spec.encoding == "bytes" for spec in specs.values()) else DecodePNG()
        chain = build(
            [decoder, *own], specs, actor.chain.stats, source.sample.columns, first_number=0
        )
        if model_inputs(chain.output_specs).keys() != actor.network.trunk.encoder.specs.keys():
            observations = column_names.under("obs", specs)
            raise UserError(f"This data's observations, {observations}, are not the policy's.")
        self._batch_plan = BatchPlan(
            chain, ["action", *map(column_names.root, actor.keys)], SampleSpec()
        )
        self._batch_plan.check(source.schema)
        if actor.network.trunk.memory and not source.schema.ordered:
            raise UserError(
                "A recurrent policy cannot be judged on transitions with no time order."
            )

    @torch.no_grad()
    def __call__(self, block: Episodes) -> Replayed:
        trunk, batch_plan = self._actor.network.trunk, self._batch_plan
        shaped = {
            name: column.reshape(len(column), *batch_plan.chain.inputs[name].shape)
            for name, column in block.columns.items()
            if name in batch_plan.chain.inputs and isinstance(column, np.ndarray)
        }
        arrays = batch_plan.finish(batch_plan.start(block.replace(columns=block.columns | shaped)))
        parts = list(self._encoded(arrays))
        values = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        learned = values.pop("@features")
        if trunk.memory is not None:
            episodes = learned.split((block.lengths + block.has_final_obs).tolist())
            learned = torch.cat([trunk.memory(rows[None], None)[0] for rows in episodes])
        features = [
            values[n].reshape(len(learned), -1).float() for n in trunk.encoder.specs if n in values
        ]
        if trunk.memory is not None or len(features) < len(trunk.encoder.specs):
            features.append(learned)
        action = {name: values[name] for name in column_names.under("action", values)}
        return Replayed(
            self._actor.network.head(learned, values.get("action_mask")),
            action,
            torch.cat(features, 1),
        )

    def _encoded(self, arrays: EpisodeArrays) -> Iterator[dict[str, Tensor]]:
        trunk, chain = self._actor.network.trunk, self._batch_plan.chain
        counts = arrays.entries["length"] + arrays.entries["has_final"]
        entries, t = np.repeat(arrays.entries, counts), cols.ranges(np.zeros_like(counts), counts)
        for start in range(0, len(t), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            reader = ArrayStepReader.at(chain, arrays, entries[rows], t[rows])
            values = {
                name: chain.value(key, reader) for name, key in self._batch_plan.outputs.items()
            }
            small = {n: v for n, v in values.items() if not chain.output_specs[n].is_image}
            yield small | {"@features": trunk.dense(trunk.encoder(values))}
