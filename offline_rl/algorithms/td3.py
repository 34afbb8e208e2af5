"""What TD3+BC and ReBRAC take from TD3 (Fujimoto et al. 2018): its networks and its critics."""

import dataclasses
from typing import ClassVar

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Networks, UpdateContext
from offline_rl.algorithms.q_learning import QLearning
from offline_rl.algorithms.trust import TrustRegion
from offline_rl.core.errors import require_positive, require_within
from offline_rl.models.base import Batch
from offline_rl.models.heads import DeterministicSettings
from offline_rl.models.networks import NetworkFactory

_TINY = 1e-8


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Base(QLearning):
    """Twin critics, a deterministic policy that learns less often, and a target network of each.

    Args:
        policy_lr: The policy's learning rate, if not `lr`.
        policy_every: The policy and the target networks move once in this many updates.
        target_noise: The spread of the noise on the next action, whose range counts as -1 to 1.
        noise_clip: The limit of that noise.
    """

    policy_lr: float | None = None
    policy_every: int = 2
    target_noise: float = 0.2
    noise_clip: float = 0.5
    _layer_norm: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(policy_lr=self.policy_lr, policy_every=self.policy_every)
        require_within(0, 2, target_noise=self.target_noise, noise_clip=self.noise_clip)

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        make.require_continuous(type(self).__name__, instead="IQL or CQL")
        online: dict[str, nn.Module] = {
            "policy": make.policy(head=DeterministicSettings()),
            "q1": make.q(layer_norm=self._layer_norm),
            "q2": make.q(layer_norm=self._layer_norm),
        }
        trust = {"trust": TrustRegion(make)} if self._follows_data else {}
        return {**self._with_targets(make, online, every=self.policy_every), **trust}

    def learning_rate(self, network: str) -> float:
        if network == "policy" and self.policy_lr:
            return self.policy_lr
        return self.lr

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        with torch.no_grad():
            next_q = self._next_q(nets, batch, step)
            td_target = nets["units"](batch, step) + batch["discount"] * next_q
        q1 = nets["q1"](batch, batch["action"])
        q2 = nets["q2"](batch, batch["action"])
        q_loss = (q1 - td_target) ** 2 + (q2 - td_target) ** 2
        terms = {"loss": q_loss, "q_loss": q_loss, "q": q1}
        if not step.every(self.policy_every):
            return terms

        action = nets["policy"](batch).encoded
        if self._follows_data:
            terms |= nets["trust"](nets["q1"], batch, action, step)
        else:
            terms |= self._policy_terms(nets, batch, action, step)
        return terms | {"loss": q_loss + terms["policy_loss"] + terms.get("error", 0)}

    def _next_q(self, nets: Networks, batch: Batch, step: UpdateContext) -> Tensor:
        return self._next_action_and_q(nets, batch, step)[1]

    def _policy_terms(
        self, nets: Networks, batch: Batch, action: Tensor, step: UpdateContext
    ) -> dict[str, Tensor]:
        """The paper's `policy_loss` for the policy's `action`, which is scaled to [-1, 1]."""
        raise NotImplementedError

    def _next_action_and_q(
        self, nets: Networks, batch: Batch, step: UpdateContext
    ) -> tuple[Tensor, Tensor]:
        """The target policy's action with clipped noise, and the lower of its two values."""
        action = nets["policy_target"](batch, "next").encoded
        noise = self.target_noise * torch.special.ndtri(step.uniform(action.shape[-1]))
        action = (action + noise.clamp(-self.noise_clip, self.noise_clip)).clamp(-1, 1)
        q1 = nets["q1_target"](batch, action, "next", encoded=True)
        q2 = nets["q2_target"](batch, action, "next", encoded=True)
        return action, torch.minimum(q1, q2)

    @staticmethod
    def _normalised(q: Tensor, step: UpdateContext) -> Tensor:
        """q / mean(|q|), so that a penalty's weight suits any scale of reward."""
        return q / (step.mean(q.abs()) + _TINY)
