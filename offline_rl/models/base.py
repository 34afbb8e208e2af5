"""What all networks that a policy can act through have in common."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.models.actions import Actions
from offline_rl.models.trunk import Trunk

Batch = Mapping[str, Any]


class Network(nn.Module):
    """A trunk and a head. A policy can act through it, since it can be built again from JSON."""

    trunk: Trunk
    # The `NetworkFactory` method that made it, as `kind`, and that method's arguments.
    recipe: dict[str, Any]

    def from_features(self, features: Tensor, mask: Tensor | None = None) -> Any:
        """The head's output for the trunk's `[..., width]` features, and an action mask."""
        raise NotImplementedError


class ActionCritic(Network):
    """A network that is called with an action, or a chunk of them, and gives its value."""

    actions: Actions
    chunk: int | None

    @property
    def _action_width(self) -> int:
        return (self.chunk or 1) * self.actions.width

    def _with_action(self, features: Tensor, encoded_action: Tensor) -> Tensor:
        """Concatenates the two. The action may have a leading axis of samples."""
        if self.chunk:
            encoded_action = encoded_action.flatten(-2)
        if encoded_action.ndim > features.ndim or encoded_action.shape[:-1] != features.shape[:-1]:
            features = features.expand(*encoded_action.shape[:-1], -1)
        return torch.cat([features, encoded_action], -1)


def in_fp32(head: nn.Module, features: Tensor) -> Tensor:
    """Runs `head` without autocast. bf16 rounds values near 100 to halves, losing advantages."""
    device = features.device.type
    is_mixed = torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_mixed else contextlib.nullcontext():
        values: Tensor = head(features.float())
    return values
