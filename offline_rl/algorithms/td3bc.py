"""TD3+BC: Fujimoto and Gu 2021, "A Minimalist Approach to Offline Reinforcement Learning"."""

import dataclasses

import torch
from torch import Tensor

from offline_rl.algorithms.base import Networks, UpdateContext
from offline_rl.algorithms.td3 import TD3Base
from offline_rl.core.errors import require_within
from offline_rl.models.networks import Batch, without_gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3BC(TD3Base):
    """A deterministic policy that climbs a critic, and is pulled towards the logged actions.

    Args:
        alpha: The critic's weight against that pull. At 0 it only clones.
    """

    alpha: float = 2.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(0, float("inf"), alpha=self.alpha)

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        with torch.no_grad():
            _, next_q = self._next_action_and_q(nets, batch, step)
        terms = self._critic_terms(nets, batch, next_q)
        if not step.every(self.policy_every):
            return terms

        action = nets["policy"](batch).encoded
        q = without_gradient(nets["q1"], batch, action, encoded=True)
        distance = (action - nets["q1"].actions.encode(batch["action"])).square().mean(-1)
        policy_loss = distance - self.alpha * self._normalised(q, step)
        return terms | {
            "loss": terms["loss"] + policy_loss,
            "policy_loss": policy_loss,
            "distance": distance,
        }
