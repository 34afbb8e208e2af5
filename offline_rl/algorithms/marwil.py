"""MARWIL: Wang et al. 2018, "Exponentially Weighted Imitation Learning"."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Networks, RunningMean, UpdateContext
from offline_rl.algorithms.discounting import Discounting
from offline_rl.algorithms.scales import (
    TINY,
    RewardUnits,
    RunningSize,
    Tilt,
    exponential_weights,
    weighted_error,
)
from offline_rl.core.errors import UserError, require_choice, require_positive
from offline_rl.models.base import Batch
from offline_rl.models.networks import NetworkFactory
from offline_rl.models.value_units import ValueUnits

_BETA = 2.0
# A rare choice wins only once its weight makes up for being rare, while an amount moves with any.
_BETA_FOR_CHOICES = 5.0
# A learned advantage is doubted by this much, in units of the TD errors.
_DOUBT = 0.1
_TARGET_RATE = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class MARWIL(Algorithm):
    """Cloning in which each step counts exp(beta * advantage / the advantages' running scale).

    Args:
        beta: The default is 2, or 5 for the learned advantage of discrete actions.
        gamma: The default is 0.99. With a learned advantage, it is up to 0.999 where episodes earn
            more by lasting longer.
        advantage: By default a network learns the mean TD error of each action. With a `beta`,
            `episode_weight` or `lapses`, the default is `returns`, which uses whole episodes, as
            the paper does. `td` uses one step. `td_on_returns` learns values as the first does, and
            judges each action as the second.
        episode_weight: How much the whole episode's standing adds to a step's advantage. The value
            network may tell who is playing, and good play then has no advantage of its own. 0 is
            the paper's method, and one-step advantages have no episodes.
        lapses: For discrete actions, where poor episodes are erratic rather than wrong on purpose.
            Their standing then gives the chance that an action was meant, in place of a weight.
        max_weight: The default is 20, or 100 with a learned advantage, which is less noisy.
        scale_rate: How fast the running scales follow the batches.
    """

    beta: float | None = None
    gamma: float | None = None
    advantage: str | None = None
    episode_weight: float = 1.0
    lapses: bool = False
    max_weight: float | None = None
    scale_rate: float = 0.01
    _from_data: ClassVar[tuple[str, ...]] = ("beta", "advantage", "max_weight", "gamma")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("advantage", self.advantage, None, "returns", "td", "td_on_returns")
        require_positive(max_weight=self.max_weight, scale_rate=self.scale_rate)
        if self.lapses and self.advantage == "td":
            raise UserError("MARWIL's lapses need whole episodes. Choose another advantage.")

    @property
    def _is_learned(self) -> bool:
        is_paper_s = self.beta is not None or self.lapses or self.episode_weight != 1
        return self.advantage is None and not is_paper_s

    def _discounted(self, usual: Discounting) -> Self:
        return self._filled_in(gamma=(usual if self._is_learned else Discounting()).gamma)

    def needs(self) -> dict[str, Any]:
        needs = {"gamma": self._discounted(Discounting()).gamma, "columns": ["reward"]}
        if self._is_learned:
            return needs | {"n_step": "chunk"}
        if self.advantage == "td":
            return needs | {"n_step": 1}
        if self.advantage == "td_on_returns":
            return needs | {"n_step": 1, "returns": True}
        return needs | {"returns": True}

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        if self.lapses and (make.chunk or not all(make.discrete)):
            raise UserError("MARWIL's lapses need discrete actions, and no chunks. Leave them out.")
        policy, value = make.policy(), make.value()
        if self._is_learned:
            return {
                "policy": policy,
                "value": value,
                "value_target": make.lagged(value, _TARGET_RATE),
                "advantage": make.q(),
                "units": RewardUnits(None),
                "error_size": RunningSize(self.scale_rate),
                "tilt": Tilt(_BETA_FOR_CHOICES if all(make.discrete) else _BETA),
            }
        means = {
            name: RunningMean(self.scale_rate)
            for name in ("return_mean", "return_variance", "advantage_square")
        }
        return {"policy": policy, "value": value, **means}

    def critics(self) -> tuple[str, ...]:
        return ("value",)

    def value_units(self, state: Mapping[str, Tensor]) -> ValueUnits:
        if self._is_learned:
            return RewardUnits(None).to_values(state)
        mean, variance = (
            float(state[f"{name}.total"] / state[f"{name}.weight"].clamp(min=self.scale_rate))
            for name in ("return_mean", "return_variance")
        )
        return ValueUnits(math.sqrt(variance), mean)

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        policy = nets["policy"](batch)
        beta = _BETA if self.beta is None else self.beta
        if self._is_learned:
            log_prob = policy.censored_log_prob(batch["action"])
            log_weight, terms = _learned_advantage(nets, batch, policy.mode(), step)
        else:
            log_prob = policy.log_prob(batch["action"])
            terms = self._logged_advantage(nets, batch, step)
            log_weight = beta * terms["advantage"] / terms["advantage_scale"]
        if self.episode_weight and "mean_return" in batch:
            standing = beta * self.episode_weight * _standing(batch, step)
            if self.lapses:
                log_prob = _with_lapses(log_prob, policy._uniform_log_prob(), standing, step)
            else:
                log_weight = log_weight + standing
        max_weight = self.max_weight or (100 if self._is_learned else 20)
        weight = exponential_weights(log_weight, max_weight)
        if self._is_learned:
            terms["error"] = weighted_error(policy, batch["action"], weight, step)

        policy_loss = -weight * log_prob
        return terms | {
            "loss": policy_loss + terms["value_loss"],
            "policy_loss": policy_loss,
            "weight": weight,
            "clipped_share": (log_weight > math.log(max_weight)).float(),
            "effective_sample_share": step.mean(weight) ** 2 / (step.mean(weight**2) + TINY),
        }

    def _logged_advantage(
        self, nets: Networks, batch: Batch, step: UpdateContext
    ) -> dict[str, Tensor]:
        """The value network's terms, where the advantage is that of what followed in the log."""
        # The value network predicts standardised returns, so any scale of reward will do.
        with torch.no_grad():
            returns = self._returns(nets, batch)
            return_mean = nets["return_mean"](step.mean(returns))
            return_variance = nets["return_variance"](step.mean((returns - return_mean) ** 2))
            return_std = (return_variance + TINY).sqrt()
        value_error = (returns - return_mean) / return_std - nets["value"](batch)

        residual = value_error.detach() * return_std
        advantage = residual
        if self.advantage == "td_on_returns":
            # The luck of all later steps drops out.
            advantage = _td_target(nets, batch) - (returns - residual)
        advantage_square = nets["advantage_square"](step.mean(advantage**2))
        return {
            "value_loss": 0.5 * value_error**2,
            "advantage": advantage,
            "advantage_scale": (advantage_square + TINY).sqrt(),
            "explained_variance": _explained(returns, residual, step),
        }

    def _returns(self, nets: Networks, batch: Batch) -> Tensor:
        """Each step's return, bootstrapped from the value of the next or the last observation."""
        if "returns" not in batch:
            return _td_target(nets, batch)
        bootstrap = 0
        # The batch has no last observations where every episode terminated.
        if "last_obs" in batch:
            bootstrap = batch["last_discount"] * _value(nets, batch, "last")
        return batch["returns"] + bootstrap


def _learned_advantage(
    nets: Networks, batch: Batch, own: Any, step: UpdateContext
) -> tuple[Tensor, dict[str, Tensor]]:
    """The log-weights of the logged actions beside the policy's `own`, and the critics' terms."""
    with torch.no_grad():
        next_value = nets["value_target"](batch, "next")
        td_target = nets["units"](batch, step) + batch["discount"] * next_value
    value_error = td_target - nets["value"](batch)
    td_error = value_error.detach()
    size = nets["error_size"].of(td_error, step)

    network = nets["advantage"]
    predicted = network(batch, batch["action"])
    with torch.no_grad():
        of_own = network(batch, own)
        gain = predicted - of_own

        def gain_of(actions: Tensor) -> Any:
            return network(batch, actions, encoded=True) - of_own

        doubt = torch.full_like(gain, _DOUBT)
        log_weight = nets["tilt"](network.actions, batch, own, gain, doubt, gain_of, step)
    return log_weight, {
        "value_loss": 0.5 * value_error**2 + 0.5 * (predicted - td_error / size) ** 2,
        "advantage": td_error,
        "advantage_scale": size,
        "explained_variance": _explained(td_target, td_error, step),
    }


@torch.no_grad()
def _td_target(nets: Networks, batch: Batch) -> Tensor:
    return batch["reward"] + batch["discount"] * _value(nets, batch, "next")


def _value(nets: Networks, batch: Batch, at: str) -> Tensor:
    """The value network's prediction, converted back to the units of the returns."""
    return_mean = nets["return_mean"]()
    return_std = nets["return_variance"]().sqrt()
    return return_mean + return_std * nets["value"](batch, at)


def _standing(batch: Batch, step: UpdateContext) -> Tensor:
    """`[B]`: the mean return of each step's episode, less the batch's, in standard deviations."""
    gain = batch["mean_return"] - step.mean(batch["mean_return"])
    # A short episode's returns are mostly its steps' own luck, which the advantage already has.
    gain = gain * batch["beyond_horizon"]
    size = step.mean(batch["returns"].abs())
    # Where all returns are equal, this keeps rounding errors from passing for a difference.
    return gain / (_variance(batch["returns"], step).sqrt() + 1e-3 * size + TINY)


def _with_lapses(
    log_prob: Tensor, uniform_log_prob: Tensor, standing: Tensor, step: UpdateContext
) -> Tensor:
    """log(p * policy(a) + (1 - p) * uniform(a)), `[B]`, where p falls with the episode's standing.

    The better episodes are taken to have no such lapses. The others then teach what to do in their
    own states, which a good player seldom reaches, without teaching the policy to be erratic.
    """
    is_better = (standing > 0).float()
    of_the_better = step.mean(is_better * standing) / (step.mean(is_better) + TINY)
    log_meant = (standing - of_the_better).clamp(max=0)
    log_lapsed = (-log_meant.expm1()).log()
    return torch.logaddexp(log_meant + log_prob, log_lapsed + uniform_log_prob)


def _explained(targets: Tensor, errors: Tensor, step: UpdateContext) -> Tensor:
    return 1 - _variance(errors, step) / (_variance(targets, step) + TINY)


def _variance(values: Tensor, step: UpdateContext) -> Tensor:
    return step.mean((values - step.mean(values)) ** 2)
