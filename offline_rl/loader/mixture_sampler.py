"""`MixtureSampler`: takes turns between the samplers of a mixture's parts."""

import numpy as np

from offline_rl.core.episode_arrays import Mixture
from offline_rl.core.errors import UserError
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.samplers import SampleIndices, make_sampler

# The turns repeat after about this many samples, which is how finely shares are met.
_PERIOD = 2**16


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
