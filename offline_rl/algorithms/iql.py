"""IQL: Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning"."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Networks, UpdateContext
from offline_rl.core.errors import require_positive, require_within
from offline_rl.models.networks import Batch, NetworkFactory


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQL(Algorithm):
    """Learns the value of the best logged actions, and clones those with exp(beta * advantage).

    Args:
        expectile: From 0.5, the data's own value, towards 1, that of its best actions.
        target_rate: How far the target networks follow after each update.
        reward_scale: Multiplies the rewards. `beta` assumes advantages of about 1.
    """

    expectile: float = 0.8
    beta: float = 3.0
    gamma: float = 0.99
    n_step: int | tuple[int, int] = 1
    target_rate: float = 0.01
    max_weight: float = 100.0
    reward_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(0.5, 0.9999, expectile=self.expectile)
        require_positive(target_rate=self.target_rate, max_weight=self.max_weight)

    def needs(self) -> dict[str, Any]:
        return {"columns": ["reward"], "n_step": self.n_step, "gamma": self.gamma}

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        critics = {"q1": make.q(), "q2": make.q()}
        targets = {
            f"{name}_target": make.lagged(critic, self.target_rate)
            for name, critic in critics.items()
        }
        return {"policy": make.policy(), "value": make.value(), **critics, **targets}

    def critics(self) -> tuple[str, ...]:
        return ("q1", "q2")

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        action = batch["action"]
        with torch.no_grad():
            q = torch.minimum(nets["q1_target"](batch, action), nets["q2_target"](batch, action))
            next_value = nets["value"](batch, "next")
            td_target = self.reward_scale * batch["reward"] + batch["discount"] * next_value

        advantage = q - nets["value"](batch)
        expectile_weight = torch.where(advantage > 0, self.expectile, 1 - self.expectile)
        value_loss = expectile_weight * advantage**2

        q1 = nets["q1"](batch, action)
        q2 = nets["q2"](batch, action)
        q_loss = (q1 - td_target) ** 2 + (q2 - td_target) ** 2

        log_weight = self.beta * advantage.detach()
        weight = log_weight.clamp(max=math.log(self.max_weight)).exp()
        policy_loss = -weight * nets["policy"](batch).log_prob(action)
        return {
            "loss": value_loss + q_loss + policy_loss,
            "value_loss": value_loss,
            "q_loss": q_loss,
            "policy_loss": policy_loss,
            "q": q,
        }
