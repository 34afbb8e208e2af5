"""Which steps make up each sample, as a pure function of a seed and a position."""

import dataclasses
from typing import NamedTuple

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import Context, EpisodeArrays
from offline_rl.core.errors import UserError, require_positive, require_within
from offline_rl.core.randomness import below, mix, permute
from offline_rl.core.specs import Array

# Samples are worked out this many at a time, which spreads NumPy's cost for each call.
_AHEAD = 2**14


@dataclasses.dataclass(frozen=True)
class SampleSpec:
    """What a sample is: a step, a transition (with `n_step`), or a sequence (with `seq_len`)."""

    n_step: int | tuple[int, int] | None = None
    gamma: float = 0.99
    seq_len: int | None = None
    burn_in: int = 0
    lookback: int = 0
    # Adds the last observation of each sample's episode, to bootstrap returns from.
    last_obs: bool = False

    def __post_init__(self) -> None:
        require_positive(seq_len=self.seq_len)
        fewest, most = self.n_steps
        if self.n_step is not None and not 1 <= fewest <= most:
            raise UserError(f"n_step must be 1 or more, or a range like (1, 5), not {self.n_step}.")
        require_within(0, 1, gamma=self.gamma)
        if self.seq_len and most > 1:
            raise UserError(
                "n-step returns do not go with sequences. Set n_step=1, or drop seq_len."
            )
        if min(self.burn_in, self.lookback) < 0 or (self.lead and not self.seq_len):
            raise UserError("burn_in and lookback must be 0 or more, and need seq_len.")

    @property
    def n_steps(self) -> tuple[int, int]:
        if isinstance(self.n_step, tuple | list):
            return self.n_step[0], self.n_step[-1]
        return self.n_step or 0, self.n_step or 0

    @property
    def lead(self) -> int:
        return self.burn_in + self.lookback

    @property
    def width(self) -> int:
        return self.lead + (self.seq_len or 1)

    def context(self, history: int) -> Context:
        ending = self.width + history if self.last_obs else 0
        return Context(self.lead + history, self.n_steps[1], ending)

    def check_order(self, ordered: bool) -> None:
        if not ordered and (self.seq_len or self.n_steps[1] > 1):
            raise UserError(
                "This data is single transitions with no time order, so it gives neither sequences "
                "nor n-step returns. Use a feed-forward model with n_step=1, or whole episodes."
            )


class SampleIndices(NamedTuple):
    """One value a sample."""

    entries: Array
    # A transition's step, or the first step that a sequence trains on.
    t: Array
    # How many steps the transition spans, or the sequence trains on.
    span: Array

    def between(self, start: int, stop: int) -> "SampleIndices":
        return SampleIndices(self.entries[start:stop], self.t[start:stop], self.span[start:stop])


class Sampler:
    """An endless row of passes over a store. Each pass has every step once, in a new order."""

    def __init__(
        self, arrays: EpisodeArrays, sample_spec: SampleSpec, seed: int, ahead: int = _AHEAD
    ) -> None:
        sample_spec.check_order(arrays.ordered)
        self._entries, self._sample_spec, self._seed, self._ahead = (
            arrays.entries,
            sample_spec,
            seed,
            ahead,
        )
        self._offsets = cols.offsets_of(self._samples_in(arrays.entries))
        self._ready, self._ready_from = self._pick(np.arange(0)), 0

    def __len__(self) -> int:
        """The samples in one pass."""
        return int(self._offsets[-1])

    def pick(self, position: int, count: int) -> SampleIndices:
        start = position - self._ready_from
        if start < 0 or start + count > len(self._ready.t):
            ahead = max(count, min(self._ahead, len(self)))
            self._ready = self._pick(np.arange(position, position + ahead))
            self._ready_from, start = position, 0
        return self._ready.between(start, start + count)

    def _reach(self, entries: Array) -> Array:
        """The furthest step that a transition may arrive at."""
        return np.asarray(entries["length"] - ~(entries["has_final"] | entries["terminated"]))

    def _usable(self, entries: Array) -> Array:
        if self._sample_spec.n_step is None:
            return entries["count"]
        return np.asarray(np.minimum(entries["count"], self._reach(entries) - entries["first"]))

    def _samples_in(self, entries: Array) -> Array:
        return -(-self._usable(entries) // (self._sample_spec.seq_len or 1))

    def _pick(self, positions: Array) -> SampleIndices:
        size = max(1, len(self))
        passes, within = np.divmod(positions, size)
        samples = permute(within, size, mix(self._seed, passes))
        # Looking up in sorted order stays in the cache, however large the index is.
        order, index = np.argsort(samples), np.empty_like(samples)
        index[order] = np.searchsorted(self._offsets, samples[order], "right") - 1
        entries, number = self._entries.take(index), samples - self._offsets[index]
        if length := self._sample_spec.seq_len:
            # Windows tile the episode. They shift from pass to pass by up to the room to spare.
            usable = self._usable(entries)
            begin = number * length - below(-usable % length + 1, self._seed, passes, index)
            t = np.maximum(begin, 0)
            return SampleIndices(
                entries, entries["first"] + t, np.minimum(begin + length, usable) - t
            )
        t = entries["first"] + number
        fewest, most = self._sample_spec.n_steps
        wanted = fewest + (
            below(most - fewest + 1, self._seed, positions, 1) if most > fewest else 0
        )
        return SampleIndices(entries, t, np.minimum(wanted, self._reach(entries) - t))
