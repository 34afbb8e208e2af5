"""`Predictor`: makes the rows of `predict`'s table for a block of episodes."""

import dataclasses

import numpy as np
import pyarrow as pa
import torch

from offline_rl.core import column_names, memory
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Space
from offline_rl.data import labels
from offline_rl.data.source import Source
from offline_rl.data.tables.acting import LACKS_OUTCOME
from offline_rl.inference.actor import Actor, Tensors
from offline_rl.inference.critic import Critic
from offline_rl.inference.features import Features
from offline_rl.inference.runner import Ran, Runner

# The result is in memory three times: as blocks, concatenated, and reordered.
_COPIES = 3


def require_room(nbytes: int, budget: int) -> None:
    advice = ", or predict fewer rows at a time"
    memory.require(_COPIES * nbytes, budget, "The table of predictions", advice)


class Predictor:
    """Maps a block of episodes to a table with a row for each step. It may run in any process."""

    def __init__(
        self, actor: Actor, features: Features, critic: Critic | None, source: Source
    ) -> None:
        self._budget = source.budget.nbytes
        self._actor = actor
        self._features = features
        self._critic = critic
        self._read = [*actor.input_specs, *column_names.under("action", actor.depths)]
        vocabularies = {
            name: features.labels[name] for name in self._read if name in features.labels
        }
        specs = source.schema.specs
        coder = dataclasses.replace(features, labels=vocabularies).coder(self._read, specs)
        self._coder = dataclasses.replace(coder, checks_actions=False)
        coded = labels.coded(source, self._coder)
        critics = critic.networks if critic else None
        self._runner = Runner(actor, coded, reads_actions=False, critics=critics)

    @torch.no_grad()
    def __call__(self, block: Episodes) -> tuple[pa.Table, dict[str, int]]:
        """A table of each step's file, row, keys and outputs, and counts of the unknown labels."""
        # A float32 for each number of the head's output, such as a probability.
        require_room(block.steps * 4 * self._actor.network.head.actions.width, self._budget)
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
        generator = torch.Generator().manual_seed(int(block.columns[column_names.ROW][0]))
        outputs = cols.concat_all([self._outputs(ran, generator) for ran in self._runner(block)])
        return pa.table(place | keys | outputs), unknown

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

    def _outputs(self, ran: Ran, generator: torch.Generator) -> Columns:
        chosen = ran.chosen(self._actor.noise(len(ran.t), True, generator))
        columns = self._action_columns(self._actor.in_env_space(ran.played(chosen)))
        if self._actor.has_probabilities:
            for name, probabilities in ran.outputs["policy"]._probabilities().items():
                columns |= self._by_choice("probability", name, probabilities)
        if self._critic is None:
            return columns
        values = self._critic.values(ran.outputs, chosen, ran.mask)
        if values.ndim == 1:
            return columns | {"value": values.numpy()}
        (name,) = self._actor.env_spec.actions
        return columns | self._by_choice("value", name, values)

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

    def _by_choice(self, figure: str, name: str, values: torch.Tensor) -> Columns:
        """A column for each choice of the action's part `name`, such as `probability_call`."""
        actions = self._actor.network.head.actions
        space: Space = actions.components[actions.names.index(name)].space
        vocabulary = self._features.labels.get(name)
        by_entry = values.reshape(len(values), space.size, -1).numpy()
        columns = {}
        for entry, (low, high) in enumerate(zip(*space.bounds, strict=True)):
            part = f"{name}_{entry}" if space.size > 1 else name
            prefix = figure if part == "action" else f"{figure}_{part}"
            choices = vocabulary.labels if vocabulary else range(int(low), int(high) + 1)
            for index, choice in enumerate(choices):
                columns[f"{prefix}_{choice}"] = by_entry[:, entry, index]
        return columns
