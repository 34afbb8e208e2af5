"""Built-in connectors for actions."""

import dataclasses
import math

import torch
from torch import Tensor

from offline_rl.connectors.base import Connector


@dataclasses.dataclass(frozen=True)
class RelativeActions(Connector):
    """Subtracts the observation's `indices` from the action, and adds them back for acting.

    By default those are its first entries. An index of None leaves that entry, such as a gripper's,
    as it is. A chunk is relative to the observation of its first step. Put this before any stage
    that changes `to`.
    """

    to: str = "obs"
    indices: tuple[int | None, ...] | None = None
    column: str = dataclasses.field(default="action", kw_only=True)

    @property
    def reads(self) -> dict[str, int]:
        return {self.column: 0, self.to: 0}

    def __call__(self, action: Tensor, obs: Tensor) -> Tensor:
        return action - self._origin(action, obs)

    def inverse(self, action: Tensor, obs: Tensor) -> Tensor:
        return action + self._origin(action, obs)

    def _origin(self, action: Tensor, obs: Tensor) -> Tensor:
        """The observation's entries that the action is relative to, in the action's shape."""
        size = math.prod(action.shape[1:])
        indices = range(size) if self.indices is None else self.indices
        if obs.ndim > 2 or not action.is_floating_point():
            raise ValueError("it needs continuous actions, and an observation that is a vector")
        if len(indices) != size:
            raise ValueError(f"it needs {size} indices, one for each entry of the action")
        obs = obs.reshape(obs.shape[0], -1)
        entries = [torch.zeros_like(obs[:, 0]) if at is None else obs[:, at] for at in indices]
        return torch.stack(entries, 1).reshape(action.shape)


@dataclasses.dataclass(frozen=True)
class ActionMask(Connector):
    """Names the column or observation key that is nonzero for the actions that are allowed."""

    column: str = "obs/action_mask"

    @property
    def writes(self) -> str:
        return "action_mask"

    def __call__(self, mask: Tensor) -> Tensor:
        return mask != 0
