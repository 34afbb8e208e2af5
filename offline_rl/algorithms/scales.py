"""What makes the defaults suit any log: scales that are measured on the batches, not set."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import RunningMean, UpdateContext
from offline_rl.models.actions import Actions
from offline_rl.models.base import Batch
from offline_rl.models.value_units import ValueUnits

TINY = 1e-30
# What is true of the data is averaged over the whole run, and what the networks change is not.
_DATA_RATE, _NETWORK_RATE = 1e-4, 0.01
# Continuous actions range from -1 to 1, and those this close count as the same.
_SAME_ACTION = 0.2
# Gains count half in a log that acts otherwise than the policy at this share of its steps.
_FEW_DEPARTURES = 0.1
# In no state do the weights move a continuous action by much more than this many standard
# deviations of the logger's noise.
_MOST_SHIFT = 2
_PROBES = 3
# In the policy's own play, gains count in units as small as this share of their running size.
_LEAST_SIZE_IN_PLAY = 0.1


class RunningSize(RunningMean):
    """The running root mean square of a quantity."""

    def __init__(self, rate: float = _NETWORK_RATE) -> None:
        super().__init__(rate)

    def of(self, values: Tensor, step: UpdateContext) -> Tensor:
        return (self(step.mean(values**2)) + TINY).sqrt()


class RewardUnits(nn.Module):
    """Gives the rewards that critics learn from. With a `scale`, it only multiplies by that.

    Otherwise critics learn (value - level) / size. The level is the log's mean value, and the size
    is that of the TD errors of a critic that always says so. The best policy stays the same.
    """

    def __init__(self, scale: float | None) -> None:
        super().__init__()
        self.scale = scale
        names = ("reward", "ending", "square") if scale is None else ()
        self.means = nn.ModuleDict({name: RunningMean(_DATA_RATE) for name in names})

    def forward(self, batch: Batch, step: UpdateContext) -> Tensor:
        reward: Tensor = batch["reward"]
        if self.scale is not None:
            return self.scale * reward
        ending = 1 - batch["discount"]
        self.means["reward"](step.mean(reward))
        self.means["ending"](step.mean(ending))
        centred = reward - ending * self.level()
        # Where all rewards are equal, the second term keeps rounding errors small.
        self.means["square"](step.mean(centred**2 + 1e-8 * reward**2))
        return centred / self.size()

    def to_values(self, state: Mapping[str, Tensor]) -> ValueUnits:
        """From a critic's output to a value, with the means in `state`."""
        if self.scale is not None:
            return ValueUnits(1 / self.scale, 0)
        self.load_state_dict({name: state[f"units.{name}"] for name in self.state_dict()})
        return ValueUnits(float(self.size()), float(self.level()))

    def level(self) -> Tensor:
        level: Tensor = self.means["reward"]() / self.means["ending"]().clamp(min=1e-4)
        return level

    def size(self) -> Tensor:
        size: Tensor = (self.means["square"]() + TINY).sqrt()
        return size


class Tilt(nn.Module):
    """Turns gains over the policy's own action into the log-weights of the logged actions.

    Gains count in units of their running size. They count for little in a log that nearly always
    acts as the policy does, since a critic then has nothing to compare.
    """

    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = beta
        self.size = RunningSize()
        self.departures = RunningMean(_NETWORK_RATE)

    def forward(
        self,
        actions: Actions,
        batch: Batch,
        own: Any,
        gain: Tensor,
        doubt: Tensor,
        gain_of: Callable[[Tensor], Tensor],
        step: UpdateContext,
    ) -> Tensor:
        """`gain` is that of the logged action over the policy's `own`, and `doubt` its error.

        `gain_of` gives the gains of other encoded actions, which show what is at stake in a state.
        Where that is far above the usual gain, all the state's weight would go to its most extreme
        logged action. So gains there count in units of the stakes. In online play they do so where
        little is at stake too, since a mistake is then tried and put right.
        """
        own = actions.encode(own)
        gap = actions.encode(batch["action"]) - own
        departs = gap.flatten(gain.ndim).abs().amax(-1) > _SAME_ACTION
        share = self.departures(step.mean(departs.float()))
        variety = share**2 / (share**2 + _FEW_DEPARTURES**2)
        size = self.size.of(gain.hypot(doubt), step)
        if actions.are_continuous:
            if "is_play" in batch:
                size = torch.where(batch["is_play"], _LEAST_SIZE_IN_PLAY * size, size)
            stakes = _stakes(gain_of, own, gap, gain, step)
            size = size.maximum(stakes * self.beta / _MOST_SHIFT)
        log_weight: Tensor = self.beta * variety * gain / size
        return log_weight


def _stakes(
    gain_of: Callable[[Tensor], Tensor], own: Tensor, gap: Tensor, gain: Tensor, step: UpdateContext
) -> Tensor:
    """For each state, the typical gain or loss of an action as far from `own` as the logged one.

    It is the root mean square over that action's `gain` and a few random directions. Actions are
    continuous and encoded, and `gain_of` takes `[probes, ...]` of them.
    """
    shape = gap.shape[gain.ndim :]
    distance = gap.flatten(gain.ndim).square().mean(-1).sqrt().view(*gain.shape, *[1] * len(shape))
    directions = torch.special.ndtri(step.uniform(_PROBES, *shape)).movedim(gain.ndim, 0)
    gains = gain_of((own + distance * directions).clamp(-1, 1))
    return torch.cat([gains, gain[None]]).square().mean(0).sqrt()


def exponential_weights(log_weights: Tensor, most: float) -> Tensor:
    return log_weights.detach().clamp(max=math.log(most)).exp()


@torch.no_grad()
def weighted_error(policy: Any, action: Any, weight: Tensor, step: UpdateContext) -> Tensor:
    """How far the policy is from the actions that it is fitted to. It tells of overfitting."""
    # A few misses can ruin the likelihood of continuous actions that are otherwise right.
    error = policy.agreement(action).get("mse")
    error = -policy.log_prob(action) if error is None else error
    weighted: Tensor = error * weight / step.mean(weight)
    return weighted
