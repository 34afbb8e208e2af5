"""ReBRAC: Tarasov et al. 2023, "Revisiting the Minimalist Approach to Offline RL"."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

from offline_rl.algorithms.base import Networks, UpdateContext
from offline_rl.algorithms.td3 import TD3Base
from offline_rl.core.errors import require_within
from offline_rl.models.base import Batch
from offline_rl.models.networks import without_gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReBRAC(TD3Base):
    """TD3+BC with LayerNorm in the critics, which also pay for straying from the logged actions.

    Args:
        policy_penalty: The weight of the squared distance from the logged action, for the policy.
            By default the policy strays about as far as the logger's own noise did.
        critic_penalty: The same for the next action, in the critics' target.
    """

    policy_penalty: float | None = None
    critic_penalty: float = 0.01
    _layer_norm: ClassVar[bool] = True
    _from_data: ClassVar[tuple[str, ...]] = ("policy_penalty", *TD3Base._from_data)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(
            0,
            float("inf"),
            policy_penalty=self.policy_penalty or 0,
            critic_penalty=self.critic_penalty,
        )

    def needs(self) -> dict[str, Any]:
        return super().needs() | {"next_action": self.critic_penalty > 0}

    def _next_q(self, nets: Networks, batch: Batch, step: UpdateContext) -> Tensor:
        next_action, next_q = self._next_action_and_q(nets, batch, step)
        if self.critic_penalty:
            logged = nets["q1"].actions.encode(batch["next_action"])
            next_distance = (next_action - logged).square().sum(-1)
            next_q = next_q - self.critic_penalty * batch["has_next_action"] * next_distance
        return next_q

    def _policy_terms(
        self, nets: Networks, batch: Batch, action: Tensor, step: UpdateContext
    ) -> dict[str, Tensor]:
        q1 = without_gradient(nets["q1"], batch, action, encoded=True)
        q2 = without_gradient(nets["q2"], batch, action, encoded=True)
        distance = (action - nets["q1"].actions.encode(batch["action"])).square().sum(-1)
        policy_loss = self.policy_penalty * distance - self._normalised(torch.minimum(q1, q2), step)
        return {"policy_loss": policy_loss, "distance": distance}
