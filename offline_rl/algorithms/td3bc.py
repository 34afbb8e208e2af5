"""TD3+BC: Fujimoto and Gu 2021, "A Minimalist Approach to Offline Reinforcement Learning"."""

import dataclasses
from typing import ClassVar

from torch import Tensor

from offline_rl.algorithms.base import Networks, UpdateContext
from offline_rl.algorithms.td3 import TD3Base
from offline_rl.core.errors import require_within
from offline_rl.models.base import Batch
from offline_rl.models.networks import without_gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3BC(TD3Base):
    """A deterministic policy that climbs a critic, and is pulled towards the logged actions.

    Args:
        alpha: The critic's weight against that pull. At 0 it only clones, and the paper has 2.5.
            By default the policy strays about as far as the logger's own noise did.
    """

    alpha: float | None = None
    _from_data: ClassVar[tuple[str, ...]] = ("alpha", *TD3Base._from_data)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(0, float("inf"), alpha=self.alpha or 0)

    def _policy_terms(
        self, nets: Networks, batch: Batch, action: Tensor, step: UpdateContext
    ) -> dict[str, Tensor]:
        assert self.alpha is not None
        q = without_gradient(nets["q1"], batch, action, encoded=True)
        distance = (action - nets["q1"].actions.encode(batch["action"])).square().mean(-1)
        policy_loss = distance - self.alpha * self._normalised(q, step)
        return {"policy_loss": policy_loss, "distance": distance}
