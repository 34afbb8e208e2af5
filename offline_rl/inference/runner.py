"""`Runner`: runs a policy over logged episodes, with the history that `act` would have had."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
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
from offline_rl.core.errors import DataError, UserError
from offline_rl.core.specs import Array, Spec, squeezed
from offline_rl.data.source import Source
from offline_rl.inference.actor import Actor, Tensors, undoing_stages
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.step_reader import ArrayStepReader
from offline_rl.models.base import Network
from offline_rl.models.trunk import RecurrentCore

# Steps are run together until their inputs and outputs take this much.
_BYTES_AT_ONCE, _ROWS_AT_ONCE = 2**23, 8192


@dataclasses.dataclass
class Ran:
    """The inputs and outputs of a policy's networks, for a batch of consecutive steps."""

    actor: Actor
    chain: Chain
    reader: ArrayStepReader
    # Each step's position in its episode.
    t: Array
    # The chain's outputs, and by network the trunk's features and the head's output.
    values: Tensors
    features: Tensors
    outputs: dict[str, Any]

    @property
    def mask(self) -> Tensor | None:
        return self.values.get("action_mask", self.actor.allowed)

    def chosen(self, noise: Tensor | None) -> Any:
        """The action or chunk that the policy's rule picks, in the model's units."""
        return self.actor.rule.choose(self.outputs, self.actor.network.head, noise)

    def played(self, chosen: Any) -> Tensors:
        """By column, each step's action in the data's units."""
        parts = column_names.flatten("action", chosen)
        actions = {name: self.chain.undone(name, parts[name], self.reader) for name in parts}
        if not self.chain.chunk:
            return actions
        # A step plays from the chunk that was chosen `into_chunk` steps before it.
        into_chunk = torch.from_numpy(self.t % self.actor.play)
        chosen_at = torch.arange(len(into_chunk)) - into_chunk
        return {name: chunks[chosen_at, into_chunk] for name, chunks in actions.items()}

    def log_jacobian(self) -> Tensor:
        """`[steps]`: log |det| of the map from the model's actions to the data's units.

        It is taken at the logged actions, by central differences, as if the map were elementwise.
        """
        total = torch.zeros(len(self.t))
        for name in column_names.under("action", self.values):
            logged = self.values[name]
            if logged.is_floating_point() and self.chain.inverses(name):
                above = self.chain.undone(name, logged + 0.01, self.reader)
                below = self.chain.undone(name, logged - 0.01, self.reader)
                slopes = (above - below).abs() / 0.02
                total = total + slopes.log().reshape(len(total), -1).sum(1)
        return total


class Runner:
    """Runs an actor on blocks of a source's episodes. Construction checks that the two fit.

    Args:
        source: Its labels must be coded as the policy's are.
        reads_actions: Adds the logged action to `Ran.values`.
        critics: Further networks to run, by name.
    """

    def __init__(
        self,
        actor: Actor,
        source: Source,
        reads_actions: bool,
        critics: Mapping[str, Network] | None = None,
    ) -> None:
        if actor.conditions:
            raise UserError(
                f"This policy takes a {actor.conditions[0]}, which logged rows do not give. Use "
                "act, or evaluate it in an environment."
            )
        self._actor = actor
        self._networks = {**actor.networks, **(critics or {})}
        specs = _input_specs(actor, source, reads_actions)
        has_raw_bytes = any(spec.encoding == "bytes" for spec in specs.values())
        connectors = [None if has_raw_bytes else DecodePNG(), *actor.chain.connectors]
        samples = source.example.columns
        chain = build(connectors, specs, actor.chain.stats, samples, 0, actor.chain.chunk)
        if model_inputs(chain.output_specs).keys() != actor.network.trunk.encoder.specs.keys():
            observations = column_names.under("obs", specs)
            raise UserError(f"This data's observations, {observations}, are not the policy's.")

        # The columns that the inverses read are made outputs, so that the plan does not drop them.
        keys = [key for stage in undoing_stages(chain) for key, _ in stage.inverse_inputs]
        for_inverses = {f"@undo/{key}": key for key in keys}
        chain.outputs |= for_inverses
        outputs = [*actor.keys, *for_inverses, *(["action"] if reads_actions else [])]
        self._plan = BatchPlan(chain, list(map(column_names.root, outputs)), SampleSpec())
        if actor.state_specs and not source.schema.ordered and not source.schema.history:
            raise UserError(
                "This policy remembers earlier steps, but the rows have no time order. Name their "
                "episode and step with --column episode_id=SOURCE and --column t=SOURCE."
            )
        if actor.state_specs:
            self._plan.check(source.schema)

    @torch.no_grad()
    def __call__(self, block: Episodes) -> Iterator[Ran]:
        """Yields a few steps at a time, so that long episodes fit in memory."""
        chain = self._plan.chain
        arrays = self._laid_out(block)
        episode = np.repeat(np.arange(len(block)), block.lengths)
        t = cols.ranges(np.zeros_like(block.lengths), block.lengths)
        memories: dict[str, Tensor | None] = {}
        for rows in self._batches(t):
            reader = ArrayStepReader.at(chain, arrays, arrays.entries[episode[rows]], t[rows])
            values = {name: chain.value(key, reader) for name, key in self._plan.outputs.items()}
            ran = Ran(self._actor, chain, reader, t[rows], values, {}, {})
            for name, network in self._networks.items():
                trunk = network.trunk
                features = trunk.dense(trunk.encoder(values))
                if trunk.memory is not None:
                    before = memories.get(name)
                    features, memories[name] = _unroll(trunk.memory, features, ran.t, before)
                ran.features[name] = features
                ran.outputs[name] = network.from_features(features, ran.mask)
            yield ran

    def _laid_out(self, block: Episodes) -> EpisodeArrays:
        """The block laid out for sampling, with rows in the shapes that the policy expects."""
        specs = self._plan.chain.inputs
        columns = dict(block.columns)
        for name in self._plan.chain.reach(self._plan.outputs.values()):
            column = columns.get(name)
            if name not in block.baked and isinstance(column, np.ndarray):
                columns[name] = column.reshape(len(column), *specs[name].shape)
        return self._plan.decode(self._plan.to_arrays(block.replace(columns=columns)))

    def _batches(self, t: Array) -> Iterator[slice]:
        """Slices of the steps, each starting at a step where the policy chooses a new chunk."""
        row_bytes = self._plan.sample_bytes + 4 * self._actor.network.head.actions.width
        size = int(np.clip(_BYTES_AT_ONCE // row_bytes, 1, _ROWS_AT_ONCE))
        starts = np.arange(0, len(t), size)
        starts = np.unique(starts - t[starts] % self._actor.play)
        return itertools.starmap(slice, itertools.pairwise([*starts, len(t)]))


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


def _input_specs(actor: Actor, source: Source, reads_actions: bool) -> dict[str, Spec]:
    """The data's specs, with the policy's in place of those that it reads unencoded."""
    found = source.schema.specs
    specs = {name: spec for name, spec in found.items() if column_names.root(name) != "action"}
    for name, needed in actor.chain.inputs.items():
        if column_names.root(name) == "action" and not reads_actions:
            specs[name] = needed
            continue
        if name not in found:
            raise DataError(
                f"The policy needs '{name}', which this data lacks. Name its column with --column "
                f"{name}=SOURCE."
            )
        is_raw = found[name].encoding in ("bytes", "text")
        if not is_raw and squeezed(found[name].shape) != squeezed(needed.shape):
            raise DataError(
                f"The policy needs '{name}' as {needed}, but in this data it is {found[name]}."
            )
        specs[name] = found[name] if found[name].encoding else needed
    return specs
