"""Distributions over actions, and over chunks of them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.models.actions import ActionComponent, Actions

# The logit of a choice that is masked out.
_FORBIDDEN = -1e9
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_LOWEST_LOG_STD = -5.0
_HIGHEST_LOG_STD = 2.0
# Scaling to [-1, 1] can round an action at its bound to a little less.
_AT_BOUND = 1 - 1e-6


class Categorical:
    """The distribution of a discrete component. Its `logits` are `[..., size, choices]`."""

    def __init__(self, component: ActionComponent, logits: Tensor, mask: Tensor | None) -> None:
        self.component = component
        self.logits = logits.unflatten(-1, (component.space.size, component.choices))
        if component.is_ragged:
            self.logits = self.logits.masked_fill(~component.exists, _FORBIDDEN)
        if mask is not None:
            allowed = mask.index_select(-1, component.mask_index) != 0
            allowed = allowed.unflatten(-1, component.exists.shape) & component.exists
            # A mask that allows nothing is padding.
            forbidden = ~allowed & allowed.any(-1, keepdim=True)
            self.logits = self.logits.masked_fill(forbidden, _FORBIDDEN)

    def _sum_chosen(self, values: Tensor, action: Tensor) -> Tensor:
        """Picks the action's entry in each dimension of `[..., size, choices]`, and sums them."""
        index = self.component.index(action)[..., None]
        return values.gather(-1, index).sum((-2, -1))

    def log_prob(self, action: Tensor, clip: bool) -> Tensor:
        return self._sum_chosen(self.logits.log_softmax(-1), action)

    def censored_log_prob(self, action: Tensor) -> Tensor:
        return self.log_prob(action, clip=True)

    def uniform_log_prob(self) -> Tensor:
        """The log-probability of an action under a uniform policy over the allowed choices."""
        allowed = (self.logits > _FORBIDDEN).sum(-1)
        return -allowed.log().sum(-1)

    def logit(self, action: Tensor) -> Tensor:
        return self._sum_chosen(self.logits, action)

    def mode(self) -> Tensor:
        return self.component.shaped(self.logits.argmax(-1) + self.component.low)

    def sample(self, noise: Tensor) -> Tensor:
        """Samples by inverting the CDF at uniform `noise`, `[..., size]`."""
        cumulative = self.logits.softmax(-1).cumsum(-1)
        below = cumulative < noise[..., None] * cumulative[..., -1:]
        return self.component.shaped(below.sum(-1) + self.component.low)


class Gaussian:
    """The distribution of a continuous component, scaled to [-1, 1].

    If `squashed`, tanh keeps samples in that range. Otherwise they are clipped to it.
    """

    def __init__(
        self, component: ActionComponent, mean: Tensor, log_std: Tensor, squashed: bool
    ) -> None:
        self.component = component
        self.mean = mean
        self.squashed = squashed
        self.log_std = log_std.clamp(_LOWEST_LOG_STD, _HIGHEST_LOG_STD)

    def _unit_log_prob(self, raw: Tensor) -> Tensor:
        """The log-density in [-1, 1] of a sample that is `raw` before any tanh."""
        standardised = (raw - self.mean) / self.log_std.exp()
        log_prob = -0.5 * standardised**2 - self.log_std - _LOG_SQRT_2PI
        if self.squashed:
            # log(1 - tanh(raw)^2), written so that it is stable for large values.
            log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
            log_prob = log_prob - log_slope
        return log_prob.sum(-1)

    def log_prob(self, action: Tensor, clip: bool) -> Tensor:
        unit = self.component.to_unit(action, clip)
        raw = unit.clamp(-0.9999, 0.9999).atanh() if self.squashed else unit
        return self._unit_log_prob(raw) - self.component.radius.log().sum()

    def censored_log_prob(self, action: Tensor) -> Tensor:
        """Only for a distribution that is not squashed."""
        unit = self.component.to_unit(action)
        standardised = (unit - self.mean) / self.log_std.exp()
        log_scale = self.log_std + _LOG_SQRT_2PI + self.component.radius.log()
        log_density = -0.5 * standardised**2 - log_scale
        log_tail: Tensor = torch.special.log_ndtr(-unit.sign() * standardised)
        return torch.where(unit.abs() < _AT_BOUND, log_density, log_tail).sum(-1)

    def mode(self) -> Tensor:
        unit = self.mean.tanh() if self.squashed else self.mean
        return self.component.from_unit(unit)

    def sample_unit(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterised sample on the [-1, 1] scale and its log-density, from uniform noise."""
        raw = self.mean + self.log_std.exp() * torch.special.ndtri(noise)
        unit = raw.tanh() if self.squashed else raw
        return unit, self._unit_log_prob(raw)

    def sample(self, noise: Tensor) -> Tensor:
        unit, _ = self.sample_unit(noise)
        return self.component.from_unit(unit)


class Distribution:
    """A policy network's output: an independent `Categorical` or `Gaussian` for each component.

    Actions have the structure and units of `batch["action"]`.
    """

    def __init__(self, actions: Actions, parts: list[Any]) -> None:
        self._actions = actions
        self._parts = parts

    def log_prob(self, action: Any, clip: bool = True) -> Tensor:
        """`clip` treats an action beyond the space's bounds as one at the bound."""
        return _total([part.log_prob(value, clip) for part, value in self._with_action(action)])

    def censored_log_prob(self, action: Any) -> Tensor:
        """As `log_prob`, but an action at a bound counts as any sample that is clipped to it.

        Fitting the density there would pull the mean inwards: noise around full thrust is clipped
        on one side, so the policy would learn less than full thrust.
        """
        return _total([part.censored_log_prob(value) for part, value in self._with_action(action)])

    def widen(self, noise: float) -> None:
        """Adds normal noise of this standard deviation to the continuous parts."""
        for part in self._parts:
            if isinstance(part, Gaussian):
                part.log_std = ((2 * part.log_std).exp() + noise**2).log() / 2

    def logit(self, action: Any) -> Tensor:
        """For discrete actions: the network's raw score, summed over the action's parts."""
        return _total([part.logit(value) for part, value in self._with_action(action)])

    def mode(self) -> Any:
        """The greedy action."""
        return self._actions.whole([part.mode() for part in self._parts])

    def sample(self, noise: Tensor) -> Any:
        """Samples an action. `noise` is uniform, with one number for each of its dimensions."""
        samples = [part.sample(part_noise) for part, part_noise in self._with_noise(noise)]
        return self._actions.whole(samples)

    def sample_encoded(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """For continuous actions: a sample scaled to [-1, 1], and its log-density there."""
        samples = []
        log_probs = []
        for part, part_noise in self._with_noise(noise):
            sample, log_prob = part.sample_unit(part_noise)
            samples.append(sample)
            log_probs.append(log_prob)
        return torch.cat(samples, -1), _total(log_probs)

    def agreement(self, action: Any) -> dict[str, Tensor]:
        """`accuracy` of the greedy action's discrete parts, and `mse` of its continuous ones."""
        matches = []
        squared_errors = []
        for part, value in self._with_action(action):
            component = part.component
            greedy = component.flat(part.mode())
            logged = component.flat(value)
            if isinstance(part, Categorical):
                matches.append(greedy == logged)
            else:
                squared_errors.append((greedy - logged.clamp(component.low, component.high)) ** 2)
        metrics = {}
        if matches:
            metrics["accuracy"] = torch.cat(matches, -1).all(-1).float()
        if squared_errors:
            metrics["mse"] = torch.cat(squared_errors, -1).mean(-1)
        return metrics

    def _uniform_log_prob(self) -> Tensor:
        """For discrete actions: the log-probability of each under random play."""
        return _total([part.uniform_log_prob() for part in self._parts])

    def _probabilities(self) -> dict[str, Tensor]:
        """For each discrete column: `[..., choices]`, or `[..., size, choices]` for a vector."""
        return {
            name: part.logits.softmax(-1).squeeze(-2)
            for name, part in zip(self._actions.names, self._parts, strict=True)
            if isinstance(part, Categorical)
        }

    def _with_action(self, action: Any) -> list[tuple[Any, Tensor]]:
        """Pairs each component's distribution with its part of the action."""
        return list(zip(self._parts, self._actions.parts(action), strict=True))

    def _with_noise(self, noise: Tensor) -> list[tuple[Any, Tensor]]:
        """Pairs each component's distribution with its slice of the noise."""
        sizes = [component.space.size for component in self._actions.components]
        return list(zip(self._parts, noise.split(sizes, -1), strict=True))


def _total(terms: list[Tensor]) -> Tensor:
    # Starting from the first term saves adding it to zero.
    return sum(terms[1:], terms[0])


class ChunkDistribution:
    """The distribution of a chunk of actions, which are independent given the observation.

    `log_prob` and `agreement` are means over the unpadded steps, so they do not grow with length.
    """

    def __init__(self, steps: Distribution, is_real: Tensor | None) -> None:
        self._steps = steps
        self._is_real = is_real

    def log_prob(self, action: Any, clip: bool = True) -> Tensor:
        return chunk_mean(self._steps.log_prob(action, clip), self._is_real)

    def censored_log_prob(self, action: Any) -> Tensor:
        return chunk_mean(self._steps.censored_log_prob(action), self._is_real)

    def agreement(self, action: Any) -> dict[str, Tensor]:
        figures = self._steps.agreement(action)
        return {name: chunk_mean(values, self._is_real) for name, values in figures.items()}

    def mode(self) -> Any:
        return self._steps.mode()

    def sample(self, noise: Tensor) -> Any:
        return self._steps.sample(noise)


def chunk_mean(values: Tensor, is_real: Tensor | None) -> Tensor:
    """The mean over the last axis, leaving out the steps past an episode's end."""
    if is_real is None:
        return values.mean(-1)
    return torch.where(is_real, values, 0).sum(-1) / is_real.sum(-1).clamp(min=1)
