"""Views: rules that pick another step for each sample, such as the next one.

The collator reads that step through the same chain, and adds it to the batch with the view's name
before each column: `next_obs`, `last_obs`. A network looks at it with `net(batch, "next")`.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np

from offline_rl.core.episode_arrays import Context
from offline_rl.core.specs import Array


class Samples(NamedTuple):
    """The steps of a batch. Arrays are `[B]`, or for sequences they broadcast to `[B, T]`."""

    # Each sample's episode, as an `ENTRY` of `core/episode_arrays.py`, and its step in that.
    entries: Array
    t: Array
    # How many steps its transition covers.
    span: Array
    # For `core.randomness`. Each follows from the run's seed and the sample's position.
    seeds: Array
    # Every episode that may be sampled now, `[episodes]`.
    all_entries: Array


class Picked(NamedTuple):
    """The steps that a view picked, and further columns for the batch, such as `discount`."""

    entries: Array
    t: Array
    columns: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class View:
    """A subclass sets `name` and writes `pick`. An algorithm asks for it in `needs()["views"]`."""

    name: ClassVar[str]
    # Reads the action at the picked step. Otherwise it reads what the networks take.
    reads_action: ClassVar[bool] = False
    # A condition, such as a goal, is an observation that every network takes beside its own.
    # Training reads it from the picked step, and `act` takes it as a keyword of the view's name.
    is_condition: ClassVar[bool] = False
    # For sequences: whether it picks a step for each of theirs, and so has the same padding.
    is_per_step: ClassVar[bool] = True

    def pick(self, samples: Samples) -> Picked:
        raise NotImplementedError

    def context(self, history: int) -> Context:
        """The steps that a stream must keep when it cuts an episode, given the chain's history."""
        return Context()


@dataclasses.dataclass(frozen=True)
class Next(View):
    """The observation that a transition arrives at. It adds `discount`, 0 at a termination."""

    gamma: float
    longest_span: int
    name = "next"

    def pick(self, samples: Samples) -> Picked:
        entries = samples.entries
        arrival = samples.t + samples.span
        is_terminal = entries["terminated"] & (arrival == entries["length"])
        discount = np.where(is_terminal, 0, self.gamma**samples.span).astype(np.float32)
        # Where the final observation is missing, the one before stands in for it.
        t = np.minimum(arrival, last_observation(entries))
        return Picked(entries, t, {"discount": discount})

    def context(self, history: int) -> Context:
        return Context(after=self.longest_span)


@dataclasses.dataclass(frozen=True)
class NextAction(View):
    """The action that was logged where a transition arrives. It adds `has_next_action`."""

    name = "next"
    reads_action = True

    def pick(self, samples: Samples) -> Picked:
        arrival = samples.t + samples.span
        last_step = samples.entries["length"] - 1
        columns = {"has_next_action": arrival <= last_step}
        return Picked(samples.entries, np.minimum(arrival, last_step), columns)


@dataclasses.dataclass(frozen=True)
class Last(View):
    """The episode's last observation, to bootstrap returns from.

    For sequences it is the window of `slots` steps that ends there, since a recurrent model needs
    those. `last_index`, `[B]`, is then the last observation's place in the window.
    """

    slots: int = 1
    name = "last"
    is_per_step = False

    def pick(self, samples: Samples) -> Picked:
        last = last_observation(samples.entries)
        if samples.t.ndim == 1:
            return Picked(samples.entries, last, {})
        first = np.maximum(last - (self.slots - 1), 0)
        t = np.minimum(first + np.arange(self.slots), last)
        return Picked(samples.entries, t, {"last_index": (last - first)[:, 0].astype(np.int64)})

    def context(self, history: int) -> Context:
        return Context(ending=self.slots + history)


def last_observation(entries: Array) -> Array:
    """The step of each episode's last stored observation."""
    return np.where(entries["has_final"], entries["length"], entries["length"] - 1)
