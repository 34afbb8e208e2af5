"""Action spaces and distributions, for any mix of discrete and continuous components."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.core import column_names
from offline_rl.core.specs import Space, Spaces

# The logit of a choice that is masked out.
_FORBIDDEN = -1e9
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_LOWEST_LOG_STD = -5.0
_HIGHEST_LOG_STD = 2.0


class ActionComponent(nn.Module):
    """One discrete or continuous component of the action, with `space.size` dimensions.

    Networks see it as one-hot vectors, or scaled to [-1, 1].
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    # `[size, choices]`: false for the padding of a dimension that has fewer choices than others.
    exists: Tensor
    # `[size * choices]`: the position of each choice in an action mask, which has no padding.
    mask_index: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        low, high = space.bounds
        if space.discrete:
            choice_counts = (high - low + 1).astype(np.int64)
            self.mask_width = int(choice_counts.sum())
        else:
            choice_counts = np.ones(space.size, np.int64)
            self.mask_width = 0
        self.choices = int(choice_counts.max())
        exists = np.arange(self.choices) < choice_counts[:, None]
        self.is_ragged = not exists.all()

        centre = (low + high) / 2
        radius = np.where(high > low, (high - low) / 2, 1)
        bounds_dtype = torch.int64 if space.discrete else torch.float32
        buffers = {
            "centre": torch.tensor(centre, dtype=torch.float32),
            "radius": torch.tensor(radius, dtype=torch.float32),
            "low": torch.tensor(low, dtype=bounds_dtype),
            "high": torch.tensor(high, dtype=bounds_dtype),
            "exists": torch.tensor(exists),
            "mask_index": torch.tensor(exists.cumsum() - 1),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def width(self) -> int:
        """The length of an encoded action, and the number of outputs that a policy needs."""
        return self.space.size * self.choices

    def flat(self, action: Tensor) -> Tensor:
        """Reshapes `[..., *space.shape]` to `[..., size]`."""
        batch_shape = action.shape[: action.ndim - len(self.space.shape)]
        return action.reshape(*batch_shape, self.space.size)

    def shaped(self, flat: Tensor) -> Tensor:
        """Reshapes `[..., size]` to `[..., *space.shape]`."""
        return flat.reshape((*flat.shape[:-1], *self.space.shape))

    def index(self, action: Tensor) -> Tensor:
        """A discrete action as `[..., size]` indices that count from 0."""
        # Padding may hold anything, so it is brought into range.
        return (self.flat(action).long() - self.low).clamp(0, self.choices - 1)

    def to_unit(self, action: Tensor, clip: bool = True) -> Tensor:
        """A continuous action as `[..., size]`, with its bounds mapped to -1 and 1."""
        unit = (self.flat(action) - self.centre) / self.radius
        return unit.clamp(-1, 1) if clip else unit

    def from_unit(self, unit: Tensor) -> Tensor:
        """The inverse of `to_unit`, clipped to the bounds."""
        return self.shaped((unit * self.radius + self.centre).clamp(self.low, self.high))

    def encode(self, action: Tensor) -> Tensor:
        """The action as a network's input, `[..., width]`."""
        if not self.space.discrete:
            return self.to_unit(action)
        choices = torch.arange(self.choices, device=action.device)
        one_hot = self.index(action)[..., None] == choices
        return one_hot.flatten(-2).float()


class Actions(nn.Module):
    """The whole action space: an `ActionComponent` for each action column."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.names = list(spaces)
        self.components = [ActionComponent(space) for space in spaces.values()]
        # Registered as submodules, so that their buffers move between devices with this one.
        self._registered = nn.ModuleList(self.components)
        self.size = sum(component.space.size for component in self.components)
        self.width = sum(component.width for component in self.components)

    def parts(self, action: Any) -> list[Tensor]:
        """Splits an action, which may be nested, into a tensor for each component."""
        flat = column_names.flatten("action", action)
        return [flat[name] for name in self.names]

    def whole(self, parts: list[Tensor]) -> Any:
        """The inverse of `parts`."""
        return column_names.nest("action", dict(zip(self.names, parts, strict=True)))

    def encode(self, action: Any) -> Tensor:
        """The action as a network's input, `[..., width]`."""
        pairs = zip(self.components, self.parts(action), strict=True)
        return torch.cat([component.encode(part) for component, part in pairs], -1)


class Categorical:
    """The distribution of a discrete component. Its `logits` are `[..., size, choices]`."""

    def __init__(self, component: ActionComponent, logits: Tensor, mask: Tensor | None) -> None:
        self.component = component
        self.logits = logits.unflatten(-1, (component.space.size, component.choices))
        if component.is_ragged:
            self.logits = self.logits.masked_fill(~component.exists, _FORBIDDEN)
        if mask is not None:
            allowed = mask[..., component.mask_index] != 0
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


class ActionHead(nn.Module):
    """Maps features to a `Distribution`, with one linear layer for all logits and means."""

    def __init__(self, features: int, spaces: Spaces, squashed: bool) -> None:
        super().__init__()
        self.actions = Actions(spaces)
        self.squashed = squashed
        self.linear = nn.Linear(features, self.actions.width)
        # Only a squashed policy's spread depends on the state: such a spread would let a clone
        # ignore the states it finds hard.
        self.spread = nn.Linear(features, self.actions.width) if squashed else None
        has_continuous = not all(space.discrete for space in spaces.values())
        self.log_std: nn.Parameter | None = None
        if has_continuous and not squashed:
            self.log_std = nn.Parameter(torch.full((self.actions.width,), -1.0))

    def forward(self, features: Tensor, mask: Tensor | None) -> Distribution:
        """`mask` is nonzero for the allowed choices of the discrete components, end to end."""
        outputs = self.linear(features).float()
        log_std = self.spread(features).float() if self.spread else self.log_std
        parts: list[Categorical | Gaussian] = []
        output_start = 0
        mask_start = 0
        for component in self.actions.components:
            output_slice = slice(output_start, output_start + component.width)
            mask_slice = slice(mask_start, mask_start + component.mask_width)
            part_outputs = outputs[..., output_slice]
            if component.space.discrete:
                part_mask = None if mask is None else mask[..., mask_slice]
                parts.append(Categorical(component, part_outputs, part_mask))
            else:
                assert log_std is not None
                part_log_std = log_std[..., output_slice]
                parts.append(Gaussian(component, part_outputs, part_log_std, self.squashed))
            output_start = output_slice.stop
            mask_start = mask_slice.stop
        return Distribution(self.actions, parts)
