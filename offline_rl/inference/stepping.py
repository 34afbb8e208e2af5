"""`Stepper`: acts on every step of logged episodes, with the history that `act` would have had."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.core import column_names, images, memory
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import BadRowError, DataError, UserError
from offline_rl.core.specs import Array, squeezed
from offline_rl.data import labels
from offline_rl.data.schema import Schema
from offline_rl.data.tables.acting import LACKS_OUTCOME
from offline_rl.inference.actor import Actor, Tensors, zeros
from offline_rl.inference.features import Features

# Episodes go side by side, as in a vector environment, until their inputs take this much.
_BYTES_AT_ONCE, _MOST_AT_ONCE = 2**23, 8192
# The result is held in blocks, joined, and put in order.
_COPIES = 3


def require_room(nbytes: int, budget: int) -> None:
    advice = ", or predict fewer rows at a time"
    memory.require(_COPIES * nbytes, budget, "The table of predictions", advice)


class Stepper:
    """Maps a block of episodes to a table with a row for each step. It may run in any process."""

    def __init__(self, actor: Actor, features: Features, schema: Schema, budget: int) -> None:
        self._budget = budget
        self._actor = actor
        self._features = features
        self._inputs = actor.input_specs
        # For one row: a float32 for each number of the head's output, such as a probability.
        self._output_bytes = 4 * actor.network.head.actions.width
        self._logged_actions = column_names.under("action", actor.depths)
        self._has_history = bool(actor.state_specs)
        self._read = [*self._inputs, *self._logged_actions]
        vocabularies = {
            name: features.labels[name] for name in self._read if name in features.labels
        }
        coder = labels.LabelCoder.for_policy(vocabularies, dict.fromkeys(self._read), schema.specs)
        self._coder = dataclasses.replace(coder, checks_actions=False)
        for name in self._read:
            self._check_column(name, schema)
        if self._has_history and not schema.ordered:
            raise UserError(
                "This policy remembers earlier steps, but the rows have no time order. Name their "
                "episode and step with --column episode_id=SOURCE and --column t=SOURCE."
            )

    def __call__(self, block: Episodes) -> tuple[pa.Table, dict[str, int]]:
        """A table of each step's file, row, keys and outputs, and counts of the unknown labels."""
        require_room(block.steps * self._output_bytes, self._budget)
        block = self._coder(block)
        block.require_finite(list(map(column_names.root, self._read)), self._features.fills)
        self._check_outcomes(block)
        unknown = {
            name: int((block.columns[name] == labels.UNKNOWN).sum())
            for name in column_names.under("obs", self._coder.labels)
        }
        place = {name: block.columns[name] for name in (column_names.FILE, column_names.ROW)}
        keys = {
            "@episode_id": np.repeat(block.ids, block.lengths),
            "@t": cols.ranges(block.first_step, block.lengths),
        }
        return pa.table(place | keys | self._outputs(block)), unknown

    def _check_column(self, name: str, schema: Schema) -> None:
        found = schema.specs.get(name)
        needed = self._actor.chain.inputs[name]
        if found is None:
            raise DataError(
                f"The policy reads '{name}', which this data lacks. Name its column with --column "
                f"{name}=SOURCE."
            )
        is_coded = name in self._coder.labels or name in self._coder.as_numbers
        is_checked_later = is_coded or name in self._logged_actions
        if is_checked_later:
            return
        if found.encoding == "bytes" or squeezed(found.shape) != squeezed(needed.shape):
            raise DataError(
                f"The policy needs '{name}' as {needed}, but in this data it is {found}."
            )

    def _check_outcomes(self, block: Episodes) -> None:
        """Only an episode's latest row may lack its action or reward."""
        if LACKS_OUTCOME not in block.columns:
            return
        is_lacking = block.columns[LACKS_OUTCOME].astype(bool)
        is_lacking[block.offsets[1:] - 1] = False
        if is_lacking.any():
            raise DataError(
                f"{block.place('action', int(is_lacking.argmax()))}: the action or the reward is "
                "missing, and the policy reads it at the next step. Fill it in."
            )

    @torch.no_grad()
    def _outputs(self, block: Episodes) -> Columns:
        # With no history, every step is as good as an episode of its own.
        lengths = block.lengths if self._has_history else np.ones(block.steps, np.int64)
        starts = cols.offsets_of(lengths)[:-1]
        longest_first = np.argsort(-lengths, kind="stable")
        row_bytes = sum(spec.nbytes for spec in self._inputs.values()) + self._output_bytes
        size = int(np.clip(_BYTES_AT_ONCE // row_bytes, 1, _MOST_AT_ONCE))
        generator = torch.Generator().manual_seed(int(block.columns[column_names.ROW][0]))
        obs_rows = block.obs_rows
        done = []
        outputs = []
        for first in range(0, len(lengths), size):
            group = longest_first[first : first + size]
            state = zeros(self._actor.state_specs, len(group))
            for t in range(lengths[group[0]]):
                running = group[lengths[group] > t]
                steps = starts[running] + t
                # The longest come first, so the episodes that have ended are the last rows.
                state = {name: values[: len(steps)] for name, values in state.items()}
                inputs = self._inputs_at(block, steps, obs_rows[steps], t)
                columns, state = self._act(block, steps, inputs, state, generator)
                done.append(steps)
                outputs.append(columns)
        step_order = np.argsort(np.concatenate(done))
        return cols.take_all(cols.concat_all(outputs), step_order)

    def _inputs_at(self, block: Episodes, steps: Array, obs_rows: Array, t: int) -> Tensors:
        inputs = {}
        for name in self._inputs:
            if name == "reward":
                # The policy is given the reward of the step before.
                inputs[name] = self._rows(block, name, steps - 1) if t else torch.zeros(len(steps))
            else:
                rows = obs_rows if column_names.root(name) == "obs" else steps
                inputs[name] = self._rows(block, name, rows)
        return inputs

    def _rows(self, block: Episodes, name: str, rows: Array) -> Tensor:
        values = cols.take(block.columns[name], rows)
        if block.specs[name].encoding == "image":
            try:
                values = images.decode(values, block.specs[name])
            except BadRowError as error:
                raise block.error_at(name, BadRowError(rows[error.row], error.problem)) from error
        spec = self._actor.chain.inputs[name]
        return torch.from_numpy(values.astype(spec.dtype).reshape(len(rows), *spec.shape))

    def _act(
        self,
        block: Episodes,
        steps: Array,
        inputs: Tensors,
        state: Tensors,
        generator: torch.Generator,
    ) -> tuple[Columns, Tensors]:
        actor = self._actor
        observed = actor.observe(inputs, state)
        noise = None
        if actor.noise_spec:
            noise = torch.randn((len(steps), *actor.noise_spec.shape), generator=generator)
        actions, state = actor.choose(observed, noise)
        if self._logged_actions and block.lengths.max() > 1:
            # What was really done goes into the history, and not what the policy would have done.
            logged = {name: self._rows(block, name, steps) for name in self._logged_actions}
            remembered = actor.remember(logged, observed.state)
            state |= {f"history/{name}": remembered[f"history/{name}"] for name in logged}
        return self._action_columns(actions) | self._probability_columns(
            observed.outputs["policy"]
        ), state

    def _action_columns(self, actions: Tensors) -> Columns:
        columns = {}
        for name, space in self._actor.env_spec.actions.items():
            values = actions[name].numpy().astype(space.dtype)
            if name in self._features.labels:
                values = self._features.labels[name].rows[values]
            if values.ndim == 1:
                columns[name] = values
                continue
            entries = values.reshape(len(values), -1).T
            columns |= {f"{name}_{index}": each for index, each in enumerate(entries)}
        return columns

    def _probability_columns(self, distribution: Any) -> Columns:
        head = self._actor.network.head
        if not self._actor.has_probabilities:
            return {}
        columns = {}
        for name, probabilities in distribution._probabilities().items():
            space = head.actions.components[head.actions.names.index(name)].space
            vocabulary = self._features.labels.get(name)
            by_entry = probabilities.reshape(len(probabilities), space.size, -1).numpy()
            for entry, (low, high) in enumerate(zip(*space.bounds, strict=True)):
                part = f"{name}_{entry}" if space.size > 1 else name
                prefix = "probability" if part == "action" else f"probability_{part}"
                choices = vocabulary.labels if vocabulary else range(int(low), int(high) + 1)
                for index, choice in enumerate(choices):
                    columns[f"{prefix}_{choice}"] = by_entry[:, entry, index]
        return columns
