"""CQL(H): Kumar et al. 2020, "Conservative Q-Learning for Offline Reinforcement Learning"."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Networks, UpdateContext
from offline_rl.core.errors import UserError, require_positive
from offline_rl.models.networks import Batch, NetworkFactory, without_gradient


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQL(Algorithm):
    """Q-learning that pushes down the values of actions that the data does not take.

    Discrete actions use double DQN, and continuous ones a soft actor-critic.

    Args:
        alpha: The weight of that penalty.
        samples: Continuous: actions drawn from each of three proposals to estimate it.
        policy_lr: Continuous: the actor's learning rate, if not `lr`.
        target_rate: How far the target networks follow after each update.
        reward_scale: Multiplies the rewards.
    """

    alpha: float = 1.0
    gamma: float = 0.99
    n_step: int | tuple[int, int] = 1
    samples: int = 4
    policy_lr: float | None = None
    target_rate: float = 0.01
    reward_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(
            samples=self.samples, policy_lr=self.policy_lr, target_rate=self.target_rate
        )

    def needs(self) -> dict[str, Any]:
        return {"columns": ["reward"], "n_step": self.n_step, "gamma": self.gamma}

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        if all(make.discrete):
            # The policy's logits are the Q values.
            policy = make.policy()
            return {"policy": policy, "target": make.lagged(policy, self.target_rate)}
        if any(make.discrete):
            raise UserError(
                "CQL needs all parts of the action discrete, or all continuous. Use IQL."
            )
        critics = {"q1": make.q(), "q2": make.q()}
        targets = {
            f"{name}_target": make.lagged(q, self.target_rate) for name, q in critics.items()
        }
        temperature = nn.ParameterDict({"log": torch.zeros(())})
        return {
            "policy": make.policy(squashed=True),
            "temperature": temperature,
            **critics,
            **targets,
        }

    def learning_rate(self, network: str) -> float:
        return self.policy_lr if network == "policy" and self.policy_lr else self.lr

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        return self._continuous(nets, batch, step) if "q1" in nets else self._discrete(nets, batch)

    def _discrete(self, nets: Networks, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            following = nets["target"](batch, "next").logit(nets["policy"](batch, "next").mode())
            target = self.reward_scale * batch["reward"] + batch["discount"] * following
        values = nets["policy"](batch)
        q = values.logit(batch["action"])
        # logsumexp(Q) - Q(a) is the negative log-likelihood under softmax(Q).
        q_loss, penalty = 0.5 * (q - target) ** 2, -values.log_prob(batch["action"])
        return {"loss": q_loss + self.alpha * penalty, "q_loss": q_loss, "penalty": penalty, "q": q}

    def _continuous(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        policy, logged = nets["policy"](batch), nets["q1"].actions.encode(batch["action"])
        size = logged.shape[-1]
        with torch.no_grad():
            noise = step.uniform(3, self.samples, size).movedim((-3, -2), (0, 1))
            here, here_density = policy.sample_encoded(noise[0])
            there, there_density = nets["policy"](batch, "next").sample_encoded(noise[1])
            following = torch.minimum(
                nets["q1_target"](batch, there[0], "next", encoded=True),
                nets["q2_target"](batch, there[0], "next", encoded=True),
            )
            target = self.reward_scale * batch["reward"] + batch["discount"] * following
            # Appendix F: importance sampling from the policy, at both states, and uniformly.
            candidates = torch.cat([logged[None], here, there, 2 * noise[2] - 1])
            uniform_density = torch.full_like(here_density, -size * math.log(2))
            densities = torch.cat([here_density, there_density, uniform_density])
        qs = torch.stack([nets[name](batch, candidates, encoded=True) for name in ("q1", "q2")])
        q_loss = (0.5 * (qs[:, 0] - target) ** 2).sum(0)
        soft_maximum = (qs[:, 1:] - densities).logsumexp(1) - math.log(len(densities))
        penalty = (soft_maximum - qs[:, 0]).sum(0)

        action, density = policy.sample_encoded(step.uniform(size))
        judged = [
            without_gradient(nets[name], batch, action, encoded=True) for name in ("q1", "q2")
        ]
        log_temperature = nets["temperature"]["log"]
        policy_loss = log_temperature.detach().exp() * density - torch.minimum(*judged)
        # The temperature holds the policy's entropy at -1 for each dimension of the action.
        temperature_loss = -log_temperature * (density.detach() - size)
        return {
            "loss": q_loss + self.alpha * penalty + policy_loss + temperature_loss,
            "q_loss": q_loss,
            "penalty": penalty,
            "policy_loss": policy_loss,
            "q": qs[0, 0],
        }
