"""Deciders: each gives what one player would do at the steps of a block of logged episodes.

Their columns have a row for each step. `action`, or each `action/PART`, is `[steps, draws, ...]`,
in the data's own units and labels.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array
from offline_rl.data import labels
from offline_rl.data.reading import check_same_order
from offline_rl.data.source import Source
from offline_rl.evaluation.players import Function, start_episode
from offline_rl.inference.policy import Policy
from offline_rl.inference.runner import Ran, Runner

DRAWS = 8


class PolicyDecider:
    """Runs a trained policy on logged steps, and accumulates how well it fits the logged actions.

    A sampling policy with probabilities also gives `log_prob`, that of the logged action. A policy
    with pictures or history also gives its trunk's `features`, since the raw observation is then
    a poor state for the estimators.

    Args:
        may_lack_actions: Allows logged action labels that the policy never saw in training.
    """

    def __init__(
        self, policy: Policy, source: Source, greedy: bool, may_lack_actions: bool
    ) -> None:
        self._actor = actor = policy._actor
        self._features = policy._features
        check_same_order(self._features.reading, source.reading)
        specs = source.schema.specs
        coder = self._features.coder(actor.chain.inputs, specs)
        self._coder = dataclasses.replace(coder, checks_actions=not may_lack_actions)
        coded = labels.coded(source, self._coder)
        self._runner = Runner(actor, coded, reads_actions=True)
        self.is_greedy = is_greedy(policy, greedy)
        has_pictures = any(spec.is_image for spec in actor.network.trunk.encoder.specs.values())
        self.gives_features = has_pictures or bool(actor.state_specs.keys() & {"steps", "memory"})
        self._generator = torch.Generator().manual_seed(0)
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._steps = 0

    @property
    def fit(self) -> dict[str, float]:
        """`nll`, and `accuracy` or `mse`, over all steps so far."""
        return {name: total / self._steps for name, total in self._totals.items()}

    @torch.no_grad()
    def __call__(self, block: Episodes) -> Columns:
        if self._coder.labels or self._coder.as_numbers:
            block = self._coder(block)
        block.require_finite(("obs", "action"), self._features.fills)
        columns = cols.concat_all([self._of_batch(ran) for ran in self._runner(block)])
        if not self._actor.has_probabilities:
            self._add_to_fit(self._agreement(columns, block))
        self._steps += block.steps
        for name in column_names.under("action", self._features.labels):
            columns[name] = self._features.labels[name].rows[columns[name]]
        return columns

    def _of_batch(self, ran: Ran) -> Columns:
        draws = [ran.played(ran.chosen(noise)) for noise in self._noises(len(ran.t))]
        columns = {name: torch.stack([each[name] for each in draws], 1) for name in draws[0]}
        if self.gives_features:
            columns["features"] = ran.features["policy"]
        if self._actor.has_probabilities:
            distribution = ran.outputs["policy"]
            logged = column_names.nest("action", ran.values)
            is_possible = self._actor.network.head.actions.contains(logged)
            log_prob = distribution.log_prob(logged, clip=False) - ran.log_jacobian()
            log_prob = torch.where(is_possible, log_prob, -torch.inf)
            self._add_to_fit({"nll": -log_prob, **distribution.agreement(logged)})
            if not self.is_greedy:
                columns["log_prob"] = log_prob
        return {name: tensor.numpy() for name, tensor in columns.items()}

    def _noises(self, count: int) -> list[Any]:
        if self.is_greedy:
            return [None]
        if self._actor.noise_spec:
            return [self._actor.noise(count, False, self._generator) for _ in range(DRAWS)]
        # Evenly spaced draws from a random start cover the distribution well.
        start = self._actor.noise(count, False, self._generator)
        assert start is not None
        return [((start + draw / DRAWS) % 1).clamp(1e-6, 1 - 1e-6) for draw in range(DRAWS)]

    def _agreement(self, columns: Columns, block: Episodes) -> dict[str, Array]:
        """Each step's `accuracy` and `mse`, of the first draw of a policy with no probabilities."""
        differences = collections.defaultdict(list)
        for name, space in self._actor.env_spec.actions.items():
            own = columns[name][:, 0].reshape(block.steps, -1)
            logged = cols.unpacked(block.columns[name]).reshape(block.steps, -1)
            differences[space.discrete].append(own - logged)
        figures: dict[str, Any] = {}
        if differences[True]:
            figures["accuracy"] = ~np.hstack(differences[True]).any(1)
        if differences[False]:
            figures["mse"] = np.square(np.hstack(differences[False])).mean(1)
        return figures

    def _add_to_fit(self, figures: Mapping[str, Tensor | Array]) -> None:
        for name, values in figures.items():
            self._totals[name] += float(np.sum(np.asarray(values), dtype=np.float64))


def is_greedy(policy: Policy, wanted: bool) -> bool:
    """Whether it acts greedily: a flow always samples, and a policy with no density never does."""
    actor = policy._actor
    return actor.noise_spec is None and (wanted or not actor.network.head.has_density)


class FunctionDecider:
    """Calls a user's function on each observation."""

    def __init__(self, function: Function, source: Source) -> None:
        if source.baked:
            raise UserError(
                "A function takes observations as they were logged, and these are prepared. Give "
                "the data that they were prepared from."
            )
        self._function = function
        self._actions = column_names.under("action", source.schema.specs)
        self._shapes = {name: source.schema.specs[name].shape for name in self._actions}
        self._named_rows = {
            role: type("Row", (_NamedRow,), {"names": sources})
            for role, sources in source.reading.of_observations().roles.items()
            if source.schema.specs[role].shape == (len(sources),)
        }

    def __call__(self, block: Episodes) -> Columns:
        drawn: dict[str, list[Array]] = {name: [] for name in self._actions}
        for first_step, episode in zip(block.offsets, block, strict=False):
            start_episode(self._function)
            leaves = column_names.flatten("obs", episode.obs)
            for role, row_type in self._named_rows.items():
                leaves[role] = leaves[role].view(row_type)
            for t in range(len(episode)):
                obs = column_names.nest("obs", {name: rows[t] for name, rows in leaves.items()})
                action = self._function(obs)
                try:
                    for name, part in self._parts(action).items():
                        drawn[name].append(part)
                except (KeyError, ValueError):
                    place = block.place(self._actions[0], first_step + t)
                    shapes = {name: list(shape) for name, shape in self._shapes.items()}
                    raise UserError(
                        f"{place}: the function gave {action!r:.80}. Expected finite numbers or a "
                        f"label, like the logged actions, whose shapes are {shapes}."
                    ) from None
        return {name: np.array(rows)[:, None] for name, rows in drawn.items()}

    def _parts(self, action: Any) -> dict[str, Array]:
        given = {"action": action}
        if self._actions != ["action"]:
            given = column_names.flatten("action", action)
        parts = {name: np.array(given[name]).reshape(self._shapes[name]) for name in self._actions}
        for part in parts.values():
            if part.dtype.kind not in "biufU" or (
                part.dtype.kind == "f" and not np.isfinite(part).all()
            ):
                raise ValueError
        return parts


class _NamedRow(np.ndarray):
    """A vector made of a table's columns, which can also be indexed by a column's name."""

    names: tuple[str, ...]

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.names:
            raise KeyError(f"{key!r} is not among the observation's columns, {list(self.names)}")
        return super().__getitem__(self.names.index(key))
