"""CQL(H): Kumar et al. 2020, "Conservative Q-Learning for Offline Reinforcement Learning"."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Networks, UpdateContext
from offline_rl.algorithms.q_learning import QLearning
from offline_rl.algorithms.scales import RunningSize
from offline_rl.algorithms.trust import TrustRegion
from offline_rl.core.errors import UserError, require_positive
from offline_rl.models.base import Batch
from offline_rl.models.distributions import Distribution
from offline_rl.models.networks import NetworkFactory, without_gradient

_CRITICS = ("q1", "q2")
# With no `alpha`, what a typical TD error is worth: in a discrete policy's logits, and as a
# continuous one's `alpha`.
_LOGITS_AN_ERROR, _ALPHA_AN_ERROR = 3, 0.1


class _CriticTerms(NamedTuple):
    """For each step: the two critics' summed losses, and their Q values as `[2, 1 + K, ...]`.

    The second axis has the logged action, and then the K sampled ones.
    """

    q_loss: Tensor
    penalty: Tensor
    q_values: Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQL(QLearning):
    """Q-learning that pushes down the values of actions that the data does not take.

    Discrete actions use double DQN, and continuous ones a soft actor-critic.

    Args:
        alpha: The weight of that penalty. By default it follows the size of the TD errors, and a
            continuous policy strays only about as far as the logger's own noise did.
        samples: Continuous: actions drawn from each of three proposals to estimate it.
        policy_lr: Continuous: the actor's learning rate, if not `lr`.
        learns_values: Discrete, with no pictures: also fits a Q network with no penalty, for
            `Policy.values`. The penalty makes an action look worse for being rare.
    """

    alpha: float | None = None
    samples: int = 1
    policy_lr: float | None = None
    learns_values: bool = True
    _from_data: ClassVar[tuple[str, ...]] = ("alpha", *QLearning._from_data)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(samples=self.samples, policy_lr=self.policy_lr)

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        if all(make.discrete):
            return self._discrete_networks(make)
        if any(make.discrete):
            raise UserError(
                "CQL needs all parts of the action discrete, or all continuous. Use IQL."
            )
        networks = self._with_targets(make, {name: make.q() for name in _CRITICS})
        networks["policy"] = make.policy(squashed=True)
        if self._follows_data:
            return networks | {"trust": TrustRegion(make), "error_size": RunningSize()}
        return networks | {"temperature": nn.ParameterDict({"log": torch.zeros(())})}

    def _discrete_networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        policy = make.policy()
        networks = {"policy": policy, "target": make.lagged(policy, self.target_rate)}
        networks["units"] = self._units()
        if self._follows_data:
            networks |= self._with_targets(make, {"value": make.value()})
            networks["error_size"] = RunningSize()
        has_pictures = any(spec.is_image for spec in make.inputs.values())
        if self.learns_values and not has_pictures:
            networks["unpenalised"] = make.q()
        return networks

    def critics(self) -> tuple[str, ...]:
        return ("unpenalised", *_CRITICS)

    def learning_rate(self, network: str) -> float:
        if network == "policy" and self.policy_lr:
            return self.policy_lr
        return self.lr

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        if "q1" in nets:
            return self._continuous_loss(nets, batch, step)
        return self._discrete_loss(nets, batch, step)

    def _discrete_loss(
        self, nets: Networks, batch: Batch, step: UpdateContext
    ) -> dict[str, Tensor]:
        # What one unit of the policy's logits is worth.
        unit = nets["error_size"]().sqrt() / _LOGITS_AN_ERROR if self._follows_data else 1

        def q_of(logits: Distribution, action: Any, value: str, at: str) -> Tensor:
            """In the paper the logits are the Q values. By default they are only the advantages."""
            if not self._follows_data:
                return logits.logit(action)
            q: Tensor = nets[value](batch, at) + unit * logits.log_prob(action)
            return q

        with torch.no_grad():
            next_action = nets["policy"](batch, "next").mode()
            next_q = q_of(nets["target"](batch, "next"), next_action, "value_target", "next")
            td_target = nets["units"](batch, step) + batch["discount"] * next_q
        logits = nets["policy"](batch)
        q = q_of(logits, batch["action"], "value", "")
        q_loss = 0.5 * (q - td_target) ** 2
        # logsumexp(Q) - Q(a) is the negative log-likelihood under softmax(Q).
        penalty = -logits.log_prob(batch["action"])
        if self.alpha is None:
            size = nets["error_size"].of(q.detach() - td_target, step)
            loss = q_loss / (size / _LOGITS_AN_ERROR) ** 2 + penalty
        else:
            loss = q_loss + self.alpha * penalty
        if "unpenalised" in nets:
            loss = loss + 0.5 * (nets["unpenalised"](batch, batch["action"]) - td_target) ** 2
        return {"loss": loss, "q_loss": q_loss, "penalty": penalty, "q": q}

    def _continuous_loss(
        self, nets: Networks, batch: Batch, step: UpdateContext
    ) -> dict[str, Tensor]:
        policy = nets["policy"](batch)
        logged_action = nets["q1"].actions.encode(batch["action"])
        action_size = logged_action.shape[-1]
        critic = self._critic_terms(nets, batch, step, policy, logged_action)
        terms = {"q_loss": critic.q_loss, "penalty": critic.penalty, "q": critic.q_values[0, 0]}
        action, log_prob = policy.sample_encoded(step.uniform(action_size))
        if self.alpha is None:
            alpha = _ALPHA_AN_ERROR * nets["error_size"].of(critic.q_loss.detach().sqrt(), step)
            terms |= nets["trust"](nets["q1"], batch, action, step)
            actor_loss = terms["policy_loss"] + terms["error"]
            return terms | {"loss": critic.q_loss + alpha * critic.penalty + actor_loss}

        q1 = without_gradient(nets["q1"], batch, action, encoded=True)
        q2 = without_gradient(nets["q2"], batch, action, encoded=True)
        log_temperature = nets["temperature"]["log"]
        policy_loss = log_temperature.detach().exp() * log_prob - torch.minimum(q1, q2)
        # The temperature holds the policy's entropy at -1 for each dimension of the action.
        temperature_loss = -log_temperature * (log_prob.detach() - action_size)
        loss = critic.q_loss + self.alpha * critic.penalty + policy_loss + temperature_loss
        return terms | {"loss": loss, "policy_loss": policy_loss}

    def _critic_terms(
        self,
        nets: Networks,
        batch: Batch,
        step: UpdateContext,
        policy: Distribution,
        logged_action: Tensor,
    ) -> _CriticTerms:
        """The TD loss and the conservative penalty. `logged_action` is scaled to [-1, 1]."""
        action_size = logged_action.shape[-1]
        with torch.no_grad():
            # Appendix F: importance sampling from the policy, at both states, and uniformly.
            # The noise is `[proposal, sample, *steps, action_size]`.
            noise = step.uniform(3, self.samples, action_size).movedim((-3, -2), (0, 1))
            actions, log_probs = policy.sample_encoded(noise[0])
            next_actions, next_log_probs = nets["policy"](batch, "next").sample_encoded(noise[1])

            next_q1 = nets["q1_target"](batch, next_actions[0], "next", encoded=True)
            next_q2 = nets["q2_target"](batch, next_actions[0], "next", encoded=True)
            next_q = torch.minimum(next_q1, next_q2)
            td_target = nets["units"](batch, step) + batch["discount"] * next_q

            uniform_actions = 2 * noise[2] - 1
            uniform_log_probs = torch.full_like(log_probs, -action_size * math.log(2))
            candidates = torch.cat([logged_action[None], actions, next_actions, uniform_actions])
            sampled_log_probs = torch.cat([log_probs, next_log_probs, uniform_log_probs])

        q_values = torch.stack([nets[name](batch, candidates, encoded=True) for name in _CRITICS])
        q_loss = (0.5 * (q_values[:, 0] - td_target) ** 2).sum(0)
        weighted_q = q_values[:, 1:] - sampled_log_probs
        soft_maximum = weighted_q.logsumexp(1) - math.log(len(sampled_log_probs))
        penalty = (soft_maximum - q_values[:, 0]).sum(0)
        return _CriticTerms(q_loss, penalty, q_values)
