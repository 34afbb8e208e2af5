"""ReBRAC: Tarasov et al. 2023, "Revisiting the Minimalist Approach to Offline RL"."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

from offline_rl.algorithms.base import Networks, UpdateContext
from offline_rl.algorithms.td3 import TD3Base
from offline_rl.core.errors import require_within
from offline_rl.models.networks import Batch, without_gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReBRAC(TD3Base):
    """TD3+BC with LayerNorm in the critics, which also pay for straying from the logged actions.

    Args:
        policy_penalty: The weight of the squared distance from the logged action, for the policy.
        critic_penalty: The same for the next action, in the critics' target.
    """

    lr: float = 1e-3
    policy_penalty: float = 0.01
    critic_penalty: float = 0.01
    _layer_norm: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(
            0, float("inf"), policy_penalty=self.policy_penalty, critic_penalty=self.critic_penalty
        )

    def needs(self) -> dict[str, Any]:
        return super().needs() | {"next_action": self.critic_penalty > 0}

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        encode = nets["q1"].actions.encode
        with torch.no_grad():
            next_action, next_q = self._next_action_and_q(nets, batch, step)
            if self.critic_penalty:
                next_distance = (next_action - encode(batch["next_action"])).square().sum(-1)
                next_q = next_q - self.critic_penalty * batch["has_next_action"] * next_distance
        terms = self._critic_terms(nets, batch, next_q)
        if not step.every(self.policy_every):
            return terms

        action = nets["policy"](batch).encoded
        q1 = without_gradient(nets["q1"], batch, action, encoded=True)
        q2 = without_gradient(nets["q2"], batch, action, encoded=True)
        distance = (action - encode(batch["action"])).square().sum(-1)
        policy_loss = self.policy_penalty * distance - self._normalised(torch.minimum(q1, q2), step)
        return terms | {
            "loss": terms["loss"] + policy_loss,
            "policy_loss": policy_loss,
            "distance": distance,
        }
