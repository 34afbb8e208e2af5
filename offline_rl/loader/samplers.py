"""Samplers choose the steps of each sample, as a pure function of a seed and a position."""

from typing import NamedTuple, Protocol

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import Mixture
from offline_rl.core.errors import UserError
from offline_rl.core.randomness import below, mix, permute
from offline_rl.core.specs import Array
from offline_rl.loader.sample_spec import SampleSpec

# Indices are worked out this many at a time, which spreads NumPy's cost for each call.
_READ_AHEAD = 2**14
# A mix's interleaving repeats after about this many samples, so shares are rounded to 1 / _PERIOD.
_PERIOD = 2**16


class SampleIndices(NamedTuple):
    """Which steps B samples start at. Each field is `[B]`."""

    # Each sample's episode, as an `ENTRY`.
    entries: Array
    # A transition's step, or the first step that a sequence trains on.
    t: Array
    # How many steps the transition spans, or the sequence trains on.
    span: Array

    def between(self, start: int, stop: int) -> "SampleIndices":
        return SampleIndices(self.entries[start:stop], self.t[start:stop], self.span[start:stop])


class Sampler(Protocol):
    """An endless series of samples, in passes of equal length. It keeps no position of its own."""

    def __len__(self) -> int:
        """The samples in one pass."""

    def indices(self, position: int, count: int) -> SampleIndices:
        """The `count` samples from `position` on. They may reach into the next pass."""


def make_sampler(
    entries: Array, spec: SampleSpec, seed: int, read_ahead: int = _READ_AHEAD
) -> Sampler:
    """The sampler for this kind of sample, over the episodes or pieces in `entries`."""
    kind = SequenceSampler if spec.seq_len else TransitionSampler
    return kind(entries, spec, seed, read_ahead)


class _Draws(NamedTuple):
    """Shuffled samples, each field `[B]`. `number` is a sample's index within its episode."""

    position: Array
    pass_number: Array
    entry_index: Array
    entries: Array
    number: Array


class _ShufflingSampler:
    """Each pass has every sample once, in a new order. Subclasses say what the samples are."""

    def __init__(self, entries: Array, spec: SampleSpec, seed: int, read_ahead: int) -> None:
        self._entries = entries
        self._spec = spec
        self._seed = seed
        self._read_ahead = read_ahead
        self._offsets = cols.offsets_of(self._count_samples(entries))
        self._cached = SampleIndices(entries[:0], np.arange(0), np.arange(0))
        self._cached_from = 0

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def indices(self, position: int, count: int) -> SampleIndices:
        start = position - self._cached_from
        if start < 0 or start + count > len(self._cached.t):
            ahead = max(count, min(self._read_ahead, len(self)))
            self._cached = self._locate(self._shuffle(np.arange(position, position + ahead)))
            self._cached_from = position
            start = 0
        return self._cached.between(start, start + count)

    def _count_samples(self, entries: Array) -> Array:
        raise NotImplementedError

    def _locate(self, draws: _Draws) -> SampleIndices:
        raise NotImplementedError

    def _shuffle(self, positions: Array) -> _Draws:
        pass_number, within_pass = np.divmod(positions, len(self))
        samples = permute(within_pass, len(self), mix(self._seed, pass_number))
        # Looking up in sorted order stays in the cache, however large the index is.
        order = np.argsort(samples)
        entry_index = np.empty_like(samples)
        entry_index[order] = np.searchsorted(self._offsets, samples[order], "right") - 1
        number = samples - self._offsets[entry_index]
        return _Draws(positions, pass_number, entry_index, self._entries.take(entry_index), number)

    def _usable_steps(self, entries: Array) -> Array:
        """How many steps of each entry can be sampled. A transition needs a next observation."""
        if self._spec.n_step is None:
            return entries["count"]
        return np.asarray(
            np.minimum(entries["count"], self._last_arrival(entries) - entries["first"])
        )

    def _last_arrival(self, entries: Array) -> Array:
        """For each entry, the largest `t + span` that a transition may have."""
        reaches_end = entries["has_final"] | entries["terminated"] | self._spec.keeps_last_step
        return np.where(reaches_end, entries["length"], entries["length"] - 1)


class TransitionSampler(_ShufflingSampler):
    """One sample for each step, which spans up to `n_step` steps."""

    def _count_samples(self, entries: Array) -> Array:
        return self._usable_steps(entries)

    def _locate(self, draws: _Draws) -> SampleIndices:
        t = draws.entries["first"] + draws.number
        span: int | Array = self._spec.min_n_step
        choices = self._spec.max_n_step - self._spec.min_n_step + 1
        if choices > 1:
            span = span + below(choices, self._seed, draws.position, 1)
        steps_left = self._last_arrival(draws.entries) - t
        return SampleIndices(draws.entries, t, np.minimum(span, steps_left))


class SequenceSampler(_ShufflingSampler):
    """Cuts each episode into windows of up to `seq_len` steps, at a random offset in each pass.

    An episode has as many windows as its largest shift needs, so all passes are equally long.
    """

    @property
    def _length(self) -> int:
        return self._spec.seq_len or 1

    def _largest_shift(self, steps: Array) -> Array:
        # An episode that fits one window stays whole.
        return np.where(steps > self._length, self._length - 1, -steps % self._length)

    def _count_samples(self, entries: Array) -> Array:
        steps = self._usable_steps(entries)
        return np.asarray(-(-(steps + self._largest_shift(steps)) // self._length))

    def _locate(self, draws: _Draws) -> SampleIndices:
        length = self._length
        steps = self._usable_steps(draws.entries)
        shifts = self._largest_shift(steps) + 1
        shift = below(shifts, self._seed, draws.pass_number, draws.entry_index)
        start = draws.number * length - shift
        stop = np.minimum(start + length, steps)

        # A small shift leaves nothing for the last window, so it takes half of the one before.
        last = self._count_samples(draws.entries) - 1
        last_start = last * length - shift
        halfway = (last_start - length + steps) // 2
        last_start = np.where(last_start < steps, last_start, halfway)
        start = np.where(draws.number == last, last_start, start)
        stop = np.where(draws.number == last - 1, last_start, stop)

        start = np.maximum(start, 0)
        return SampleIndices(draws.entries, draws.entries["first"] + start, stop - start)


class MixtureSampler:
    """Interleaves the parts by share, in a fixed pattern. Each has its own shuffled passes."""

    def __init__(self, entries: Array, mixture: Mixture, spec: SampleSpec, seed: int) -> None:
        self._dtype = entries.dtype
        self._samplers = [
            make_sampler(entries[mixture.parts == part], spec, int(mix(seed, part)[0]))
            for part in range(len(mixture.shares))
        ]
        for number, sampler in enumerate(self._samplers, 1):
            if not len(sampler):
                raise UserError(
                    f"Dataset {number} of the mix gives no samples. If filter, top or split left "
                    "none of it, select before mixing."
                )
        turns = np.round(np.multiply(mixture.shares, _PERIOD)).clip(min=1).astype(int)
        self._turns_per_period = turns
        # Each part's turns are spaced evenly from 0 to 1, and then all are merged by time.
        times = np.concatenate([(np.arange(n) + 0.5) / n for n in turns])
        order = np.argsort(times, kind="stable")
        # For each place in a period: whose turn it is, and how many that part has had before.
        self._part = np.repeat(np.arange(len(turns)), turns)[order]
        self._turn = np.concatenate([np.arange(n) for n in turns])[order]

    def __len__(self) -> int:
        """As many as the parts have together."""
        return sum(map(len, self._samplers))

    def indices(self, position: int, count: int) -> SampleIndices:
        periods, places = np.divmod(np.arange(position, position + count), len(self._part))
        parts = self._part[places]
        mixed = SampleIndices(
            np.empty(count, self._dtype), np.empty(count, int), np.empty(count, int)
        )
        for part in np.unique(parts):
            rows = np.flatnonzero(parts == part)
            first = periods[rows[0]] * self._turns_per_period[part] + self._turn[places[rows[0]]]
            own = self._samplers[part].indices(int(first), len(rows))
            for field, values in zip(mixed, own, strict=True):
                field[rows] = values
        return mixed
