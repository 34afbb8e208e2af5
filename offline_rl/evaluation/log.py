"""`Log` and `Decisions`: logged steps, and what a policy would do at them, as plain arrays.

Throughout the estimators, the logger is the behaviour policy, a choice is the discrete part of an
action, and amounts are its continuous part.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl.core import columns as cols
from offline_rl.core.specs import Array

# The choice of a policy whose discrete action the log never takes.
NEVER_LOGGED = -1
# With more inputs than this, ranks are not added to them.
_MOST_RANKED = 64


class Actions(NamedTuple):
    """Actions as `ActionCoder` encodes them, so that those of any two policies can be compared."""

    # `[...]`: all discrete parts together, as an index into the log's choices. 0 if there are none.
    choice: Array
    # `[..., size]`: the continuous parts, in standard deviations from the log's mean.
    amounts: Array

    def take(self, index: Any) -> "Actions":
        return Actions(self.choice[index], self.amounts[index])


class Decisions(NamedTuple):
    """What one policy would do at each logged step."""

    # `[steps, draws]`. A greedy policy has one draw.
    drawn: Actions
    # `[steps]`: its log-probability or log-density of the logged action, if it has one.
    log_probs: Array | None = None

    @property
    def draws(self) -> list[Actions]:
        count = self.drawn.choice.shape[1]
        return [self.drawn.take(np.s_[:, draw]) for draw in range(count)]

    def at(self, steps: Array) -> "Decisions":
        log_probs = None if self.log_probs is None else self.log_probs[steps]
        return Decisions(self.drawn.take(steps), log_probs)


@dataclasses.dataclass(frozen=True, eq=False)
class Log:
    """Whole episodes, laid end to end. `lengths` and `terminated` have a row for each episode."""

    lengths: Array
    terminated: Array
    # `[steps, F]`: all that any of the policies observes.
    states: Array
    actions: Actions
    # How many discrete choices the log has.
    choices: int
    rewards: Array
    # The logger's own log-probability of each action, where it recorded that.
    log_probs: Array | None = None
    gamma: float = 1.0

    @property
    def episodes(self) -> int:
        return len(self.lengths)

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def is_discrete(self) -> bool:
        return not self.actions.amounts.shape[1]

    @functools.cached_property
    def episode(self) -> Array:
        """The index of each step's episode."""
        return np.repeat(np.arange(self.episodes), self.lengths)

    @functools.cached_property
    def t(self) -> Array:
        """The position of each step in its episode."""
        return cols.ranges(np.zeros_like(self.lengths), self.lengths)

    @functools.cached_property
    def is_last(self) -> Array:
        return np.asarray(self.t == self.lengths[self.episode] - 1)

    @functools.cached_property
    def ends(self) -> Array:
        """For each episode, whether it counts as terminated.

        All do if rewards come only at last steps, as success labels do, and a truncated episode has
        one too.
        """
        is_paid_at_end = self.rewards[self.is_last].any() and not self.rewards[~self.is_last].any()
        is_paid_when_cut = self.rewards[self.is_last][~self.terminated].any()
        return np.asarray(self.terminated | (is_paid_at_end and is_paid_when_cut))

    @functools.cached_property
    def is_cut(self) -> Array:
        """`[steps]`: true at the last step of each episode that does not count as terminated."""
        return np.asarray(self.is_last & ~self.ends[self.episode])

    @functools.cached_property
    def returns(self) -> Array:
        return self.sums(self.gamma**self.t * self.rewards)

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that an episode could earn, with rewards like the log's."""
        discounts = self.gamma ** np.arange(self.lengths.max())
        # For each length: the summed discounts of the steps before the last.
        before_last = np.cumsum(discounts) - discounts
        last = self.rewards[self.is_last]
        going_on = self.rewards[~self.is_last | self.is_cut]
        if not len(going_on):
            return float(last.min()), float(last.max())
        low = before_last * going_on.min() + discounts * min(last.min(), going_on.min())
        high = before_last * going_on.max() + discounts * max(last.max(), going_on.max())
        return float(low.min()), float(high.max())

    @functools.cached_property
    def inputs(self) -> Tensor:
        """The networks' input: standardised states, with long tails compressed by arcsinh.

        Each column's ranks are appended, which spread out values that lie close together.
        """
        states = standardised(self.states)
        parts = [3 * np.arcsinh(states / 3)]
        if states.shape[1] <= _MOST_RANKED:
            parts += [_soft_ranks(column) for column in states.T if len(np.unique(column)) > 2]
        return torch.from_numpy(np.column_stack(parts).astype(np.float32))

    def sums(self, per_step: Array) -> Array:
        """Sums `[steps]` values within each episode, to `[episodes]`."""
        return np.bincount(self.episode, per_step, self.episodes)

    def to_go(self, per_step: Array, discounts: Array) -> Array:
        """`[steps, discounts]`: for each discount, the sum from each step to its episode's end."""
        sums = np.repeat(per_step[:, None].astype(np.float64), len(discounts), 1)
        remaining = self.lengths[self.episode] - self.t
        # Each pass doubles the number of steps that a sum covers.
        span = 1
        while span < self.lengths.max():
            steps = np.flatnonzero(remaining > span)
            sums[steps] += discounts**span * sums[steps + span]
            span *= 2
        return sums

    def select(self, is_kept: Array) -> "Log":
        """The episodes that `is_kept` marks."""
        steps = is_kept[self.episode]
        return dataclasses.replace(
            self,
            lengths=self.lengths[is_kept],
            terminated=self.terminated[is_kept],
            states=self.states[steps],
            actions=self.actions.take(steps),
            rewards=self.rewards[steps],
            log_probs=None if self.log_probs is None else self.log_probs[steps],
        )


def standardised(values: Array) -> Array:
    """Each column with a mean of 0, and a spread of 1 unless it is constant."""
    spread = values.std(0, dtype=np.float64)
    is_constant = spread <= 1e-9 * np.abs(values).max(0, initial=0)
    centred = values - values.mean(0, dtype=np.float64)
    return np.asarray(centred / np.where(is_constant, np.inf, spread), np.float32)


def _soft_ranks(values: Array) -> Array:
    """The ranks of standardised values, with a spread of about 1."""
    levels = np.linspace(0, 1, 65)
    # Without the second term, differences as small as rounding would be spread out too.
    knots = np.quantile(values, levels) + 0.03 * (levels - 0.5)
    return np.asarray(np.interp(values, knots, 3.4 * (levels - 0.5)))
