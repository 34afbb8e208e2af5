"""Action spaces as networks see them, for any mix of discrete and continuous components."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.core import column_names
from offline_rl.core.specs import Space, Spaces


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
        if action.shape[-1:] == self.space.shape != ():
            return action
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

    def encode(self, action: Tensor, clip: bool = True) -> Tensor:
        """The action as a network's input, `[..., width]`."""
        if not self.space.discrete:
            return self.to_unit(action, clip)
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

    @property
    def are_continuous(self) -> bool:
        return not any(component.space.discrete for component in self.components)

    def parts(self, action: Any) -> list[Tensor]:
        """Splits an action, which may be nested, into a tensor for each component."""
        flat = column_names.flatten("action", action)
        return [flat[name] for name in self.names]

    def whole(self, parts: list[Tensor]) -> Any:
        """The inverse of `parts`."""
        return column_names.nest("action", dict(zip(self.names, parts, strict=True)))

    def encode(self, action: Any, clip: bool = True) -> Tensor:
        """The action as a network's input, `[..., width]`."""
        pairs = zip(self.components, self.parts(action), strict=True)
        encoded = [component.encode(part, clip) for component, part in pairs]
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, -1)

    def contains(self, action: Any) -> Tensor:
        """Whether each discrete part of the action is one of its choices."""
        checks = []
        for component, part in zip(self.components, self.parts(action), strict=True):
            flat = component.flat(part)
            is_within = (flat >= component.low) & (flat <= component.high)
            checks.append(is_within | (not component.space.discrete))
        return torch.cat(checks, -1).all(-1)

    def decode(self, unit: Tensor) -> Any:
        """The inverse of `encode`, for continuous actions."""
        parts = unit.split([component.width for component in self.components], -1)
        pairs = zip(self.components, parts, strict=True)
        return self.whole([component.from_unit(part) for component, part in pairs])

    def squared_error(self, action: Any, logged: Any) -> Tensor:
        """For continuous actions: the mean over their dimensions, in their own units."""
        parts = zip(self.components, self.parts(action), self.parts(logged), strict=True)
        errors = [
            component.flat(ours) - component.flat(theirs).clamp(component.low, component.high)
            for component, ours, theirs in parts
        ]
        return torch.cat(errors, -1).square().mean(-1)
