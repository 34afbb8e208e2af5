"""Distributions over actions, for any mix of discrete and continuous parts."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.core import column_names
from offline_rl.core.specs import Space, Spaces

_FORBIDDEN = -1e9
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_LOWEST_LOG_STD, _HIGHEST_LOG_STD = -5.0, 2.0


class ActionComponent(nn.Module):
    """One part of the action. Networks see it as one-hot vectors, or scaled to [-1, 1]."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    exists: Tensor
    mask_index: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        low, high = space.bounds
        counts = (
            (high - low + 1).astype(np.int64) if space.discrete else np.ones(space.size, np.int64)
        )
        self.choices, self.mask_width = int(counts.max()), int(counts.sum()) * space.discrete
        exists = np.arange(self.choices) < counts[:, None]
        self.is_ragged = not exists.all()
        arrays = {"centre": (low + high) / 2, "radius": np.where(high > low, (high - low) / 2, 1)}
        tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
        dtype = torch.int64 if space.discrete else torch.float32
        tensors |= {"low": torch.tensor(low, dtype=dtype), "high": torch.tensor(high, dtype=dtype)}
        tensors |= {"exists": torch.tensor(exists), "mask_index": torch.tensor(exists.cumsum() - 1)}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def width(self) -> int:
        return self.space.size * self.choices

    def flat(self, action: Tensor) -> Tensor:
        return action.reshape(*action.shape[: action.ndim - len(self.space.shape)], self.space.size)

    def shaped(self, flat: Tensor) -> Tensor:
        return flat.reshape((*flat.shape[:-1], *self.space.shape))

    def index(self, action: Tensor) -> Tensor:
        # Padding may hold anything, so it is brought into range.
        return (self.flat(action).long() - self.low).clamp(0, self.choices - 1)

    def to_unit(self, action: Tensor, clip: bool = True) -> Tensor:
        unit = (self.flat(action) - self.centre) / self.radius
        return unit.clamp(-1, 1) if clip else unit

    def from_unit(self, unit: Tensor) -> Tensor:
        return self.shaped((unit * self.radius + self.centre).clamp(self.low, self.high))

    def encode(self, action: Tensor) -> Tensor:
        if not self.space.discrete:
            return self.to_unit(action)
        choices = torch.arange(self.choices, device=action.device)
        return (self.index(action)[..., None] == choices).flatten(-2).float()


class Actions(nn.Module):
    """The whole action space."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.names, self.components = (
            list(spaces),
            [ActionComponent(space) for space in spaces.values()],
        )
        self._registered = nn.ModuleList(self.components)
        self.size = sum(component.space.size for component in self.components)
        self.width = sum(component.width for component in self.components)

    def parts(self, action: Any) -> list[Tensor]:
        flat = column_names.flatten("action", action)
        return [flat[name] for name in self.names]

    def whole(self, parts: list[Tensor]) -> Any:
        return column_names.nest("action", dict(zip(self.names, parts, strict=True)))

    def encode(self, action: Any) -> Tensor:
        pairs = zip(self.components, self.parts(action), strict=True)
        return torch.cat([component.encode(part) for component, part in pairs], -1)


class Categorical:
    def __init__(self, component: ActionComponent, logits: Tensor, mask: Tensor | None) -> None:
        self.component, self.logits = (
            component,
            logits.unflatten(-1, (component.space.size, component.choices)),
        )
        if component.is_ragged:
            self.logits = self.logits.masked_fill(~component.exists, _FORBIDDEN)
        if mask is not None:
            allowed = (mask[..., component.mask_index] != 0).unflatten(
                -1, component.exists.shape
            ) & component.exists
            # A mask that allows nothing is padding.
            self.logits = self.logits.masked_fill(~allowed & allowed.any(-1, True), _FORBIDDEN)

    def _of(self, values: Tensor, action: Tensor) -> Tensor:
        return values.gather(-1, self.component.index(action)[..., None]).sum((-2, -1))

    def log_prob(self, action: Tensor, clip: bool) -> Tensor:
        return self._of(self.logits.log_softmax(-1), action)

    def logit(self, action: Tensor) -> Tensor:
        return self._of(self.logits, action)

    def mode(self) -> Tensor:
        return self.component.shaped(self.logits.argmax(-1) + self.component.low)

    def sample(self, noise: Tensor) -> Tensor:
        cumulative = self.logits.softmax(-1).cumsum(-1)
        below = cumulative < noise[..., None] * cumulative[..., -1:]
        return self.component.shaped(below.sum(-1) + self.component.low)


class Gaussian:
    """Over the action scaled to [-1, 1]. If `squashed`, tanh keeps it there; else it is clipped."""

    def __init__(
        self, component: ActionComponent, mean: Tensor, log_std: Tensor, squashed: bool
    ) -> None:
        self.component, self.mean, self.squashed = component, mean, squashed
        self.log_std = log_std.clamp(_LOWEST_LOG_STD, _HIGHEST_LOG_STD)

    def _unit_log_prob(self, raw: Tensor) -> Tensor:
        density = (
            -0.5 * ((raw - self.mean) / self.log_std.exp()) ** 2 - self.log_std - _LOG_SQRT_2PI
        )
        if self.squashed:
            density = density - 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
        return density.sum(-1)

    def log_prob(self, action: Tensor, clip: bool) -> Tensor:
        unit = self.component.to_unit(action, clip)
        raw = unit.clamp(-0.9999, 0.9999).atanh() if self.squashed else unit
        return self._unit_log_prob(raw) - self.component.radius.log().sum()

    def mode(self) -> Tensor:
        return self.component.from_unit(self.mean.tanh() if self.squashed else self.mean)

    def sample_unit(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        raw = self.mean + self.log_std.exp() * torch.special.ndtri(noise)
        return raw.tanh() if self.squashed else raw, self._unit_log_prob(raw)

    def sample(self, noise: Tensor) -> Tensor:
        return self.component.from_unit(self.sample_unit(noise)[0])


class Distribution:
    """What a policy network gives. Actions have the structure and units of `batch["action"]`."""

    def __init__(self, actions: Actions, parts: list[Any]) -> None:
        self._actions, self._parts = actions, parts

    def log_prob(self, action: Any, clip: bool = True) -> Tensor:
        """`clip` treats an action beyond the space's bounds as one at the bound."""
        pairs = zip(self._parts, self._actions.parts(action), strict=True)
        return _total([part.log_prob(own, clip) for part, own in pairs])

    def logit(self, action: Any) -> Tensor:
        """For discrete actions: the network's raw score, summed over the action's parts."""
        pairs = zip(self._parts, self._actions.parts(action), strict=True)
        return _total([part.logit(own) for part, own in pairs])

    def mode(self) -> Any:
        return self._actions.whole([part.mode() for part in self._parts])

    def sample(self, noise: Tensor) -> Any:
        """`noise` is uniform, with one number for each of the action's components."""
        return self._actions.whole([part.sample(own) for part, own in self._with(noise)])

    def sample_encoded(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """For continuous actions: a sample scaled to [-1, 1], and its log-density there."""
        units, densities = zip(
            *(part.sample_unit(own) for part, own in self._with(noise)), strict=True
        )
        return torch.cat(units, -1), _total(list(densities))

    def agreement(self, action: Any) -> dict[str, Tensor]:
        """`accuracy` of the greedy action's discrete parts, and `mse` of its continuous ones."""
        hits, errors = [], []
        for part, own in zip(self._parts, self._actions.parts(action), strict=True):
            greedy, logged = part.component.flat(part.mode()), part.component.flat(own)
            if isinstance(part, Categorical):
                hits.append(greedy == logged)
            else:
                errors.append((greedy - logged.clamp(part.component.low, part.component.high)) ** 2)
        found = {"accuracy": torch.cat(hits, -1).all(-1).float()} if hits else {}
        return found | ({"mse": torch.cat(errors, -1).mean(-1)} if errors else {})

    def _with(self, noise: Tensor) -> list[tuple[Any, Tensor]]:
        sizes = [component.space.size for component in self._actions.components]
        return list(zip(self._parts, noise.split(sizes, -1), strict=True))


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


class ActionHead(nn.Module):
    def __init__(self, features: int, spaces: Spaces, squashed: bool) -> None:
        super().__init__()
        self.actions, self.squashed = Actions(spaces), squashed
        self.linear = nn.Linear(features, self.actions.width)
        # A spread that depends on the state lets a clone ignore the states it finds hard.
        self.spread = nn.Linear(features, self.actions.width) if squashed else None
        continuous = not all(space.discrete for space in spaces.values())
        self.log_std = (
            nn.Parameter(torch.full((self.actions.width,), -1.0))
            if continuous and not squashed
            else None
        )

    def forward(self, features: Tensor, mask: Tensor | None) -> Distribution:
        outputs = self.linear(features).float()
        log_std = self.spread(features).float() if self.spread else self.log_std
        parts: list[Any] = []
        start = mask_start = 0
        for component in self.actions.components:
            own = slice(start, start := start + component.width)
            own_mask = slice(mask_start, mask_start := mask_start + component.mask_width)
            if component.space.discrete:
                parts.append(
                    Categorical(
                        component, outputs[..., own], None if mask is None else mask[..., own_mask]
                    )
                )
            else:
                assert log_std is not None
                parts.append(
                    Gaussian(component, outputs[..., own], log_std[..., own], self.squashed)
                )
        return Distribution(self.actions, parts)
