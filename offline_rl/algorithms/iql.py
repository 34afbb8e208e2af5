"""IQL: Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning"."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Networks, UpdateContext
from offline_rl.algorithms.discounting import Discounting
from offline_rl.algorithms.q_learning import QLearning
from offline_rl.algorithms.scales import Tilt, exponential_weights, weighted_error
from offline_rl.core.errors import require_positive, require_within
from offline_rl.models.base import Batch
from offline_rl.models.networks import NetworkFactory

_TARGETS = ("q1_target", "q2_target")


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQL(QLearning):
    """Learns the value of the best logged actions, and clones those with exp(beta * advantage).

    Args:
        expectile: From 0.5, the data's own value, towards 1, that of its best actions. The default
            is 0.8, and down to 0.53 where `gamma` follows the data.
        beta: The paper has 3. By default it follows the size of the advantages: see `Tilt`.
    """

    expectile: float | None = None
    beta: float | None = None
    max_weight: float = 100.0
    _from_data: ClassVar[tuple[str, ...]] = ("beta", "expectile", *QLearning._from_data)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expectile is not None:
            require_within(0.5, 0.9999, expectile=self.expectile)
        require_positive(max_weight=self.max_weight)

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        critics = self._with_targets(make, {"q1": make.q(), "q2": make.q()})
        tilt = {"tilt": Tilt(beta=3)} if self.beta is None else {}
        return {"policy": make.policy(), "value": make.value(), **critics, **tilt}

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        action = batch["action"]
        with torch.no_grad():
            q_targets = torch.stack([nets[name](batch, action) for name in _TARGETS])
            q = q_targets.amin(0)
            next_value = nets["value"](batch, "next")
            td_target = nets["units"](batch, step) + batch["discount"] * next_value

        advantage = q - nets["value"](batch)
        expectile = self.expectile or Discounting().expectile
        expectile_weight = torch.where(advantage > 0, expectile, 1 - expectile)
        value_loss = expectile_weight * advantage**2

        q1 = nets["q1"](batch, action)
        q2 = nets["q2"](batch, action)
        q_loss = (q1 - td_target) ** 2 + (q2 - td_target) ** 2

        policy = nets["policy"](batch)
        if self.beta is None:
            log_weight = _tilt(nets, batch, policy.mode(), q_targets, step)
            log_prob = policy.censored_log_prob(action)
        else:
            log_weight = self.beta * advantage
            log_prob = policy.log_prob(action)
        weight = exponential_weights(log_weight, self.max_weight)
        policy_loss = -weight * log_prob
        terms = {
            "loss": value_loss + q_loss + policy_loss,
            "value_loss": value_loss,
            "q_loss": q_loss,
            "policy_loss": policy_loss,
            "weight": weight,
            "q": q,
        }
        if self.beta is None:
            terms["error"] = weighted_error(policy, action, weight, step)
        return terms


@torch.no_grad()
def _tilt(nets: Networks, batch: Batch, own: Any, q_targets: Tensor, step: UpdateContext) -> Tensor:
    """Sets the logged action against the policy's `own`, so that errors about the state cancel."""
    q_own = torch.stack([nets[name](batch, own) for name in _TARGETS])
    gain, doubt = (q_targets - q_own).mean(0), q_targets[0] - q_targets[1]

    def gain_of(actions: Tensor) -> Any:
        return nets[_TARGETS[0]](batch, actions, encoded=True) - q_own[0]

    actions = nets["q1"].actions
    log_weight: Tensor = nets["tilt"](actions, batch, own, gain, doubt, gain_of, step)
    return log_weight
