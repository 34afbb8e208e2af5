"""The default normaliser of vectors, which is robust to outliers and long-tailed features."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.base import Stats
from offline_rl.connectors.builtin.observations import NormalizeObs
from offline_rl.core import columns as cols

_SAMPLED_ROWS, _MOST_SAMPLED_VALUES = 4096, 2**19
# A feature is long-tailed if its standard deviation is over this many times its median absolute
# deviation. For a normal distribution the ratio is 1.5.
_LONG_TAIL = 5


@dataclasses.dataclass(frozen=True)
class NormalizeLongTails(NormalizeObs):
    """`NormalizeObs` for vectors, which adds a logarithmic copy of each long-tailed feature.

    Standardising such a feature squeezes its usual values together. The copy, a signed log of the
    distance from the median, keeps them apart. `[N, D]` becomes `[N, D + long-tailed features]`.
    """

    def summarise(self, obs: Tensor) -> Stats:
        rows = obs.reshape(len(obs), -1).float()
        keys = cols.fingerprint(rows.numpy())
        return super().summarise(obs) | _sample(torch.from_numpy(keys.view(np.int64)), rows)

    def merge(self, left: Stats, right: Stats) -> Stats:
        keys, rows = (torch.cat([left[name], right[name]]) for name in ("keys", "rows"))
        return super().merge(left, right) | _sample(keys, rows)

    def finish(self, summary: Stats) -> Stats:
        stats, rows = super().finish(summary), summary["rows"]
        median = rows.median(0).values
        deviations = (rows - median).abs()
        # Leave out zero deviations, or a feature that is mostly 0 would get a scale of 0.
        typical = deviations.where(deviations > 0, torch.nan).nanmedian(0).values
        (tailed,) = (summary["variance"].reshape(-1).sqrt() > _LONG_TAIL * typical).nonzero().T
        if not len(tailed):
            return stats
        median, typical = median[tailed], typical[tailed]
        logs = _signed_log((rows[:, tailed] - median) / typical)
        spread = logs.square().mean(0).sqrt()
        return stats | {"tailed": tailed, "tails": torch.stack([median, typical, spread])}

    def __call__(
        self,
        obs: Tensor,
        *,
        mean: Tensor,
        std: Tensor,
        tailed: Tensor | None = None,
        tails: Tensor | None = None,
    ) -> Tensor:
        normalised = super().__call__(obs, mean=mean, std=std)
        if tailed is None or tails is None:
            return normalised
        if obs.ndim == 1:
            obs, normalised = obs[:, None], normalised[:, None]
        median, typical, spread = tails
        logs = _signed_log((obs.float()[:, tailed] - median) / typical)
        return torch.cat([normalised, logs / spread], 1)


def _sample(keys: Tensor, rows: Tensor) -> Stats:
    """Subsamples the distinct rows with the smallest hashes, so block sizes do not matter."""
    count = max(64, min(_SAMPLED_ROWS, _MOST_SAMPLED_VALUES // rows.shape[1]))
    _, firsts = np.unique(keys.numpy(), return_index=True)
    return {"keys": keys[firsts[:count]], "rows": rows[firsts[:count]]}


def _signed_log(values: Tensor) -> Tensor:
    return values.sign() * (1 + values.abs()).log()
