"""Behaviour cloning."""

import dataclasses

from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Networks, UpdateContext
from offline_rl.models.base import Batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class BC(Algorithm):
    """Behaviour cloning: makes the logged actions likely. It needs no rewards."""

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        return {"loss": -nets["policy"](batch).log_prob(batch["action"])}
