"""Policy, value, Q and target networks, and the factory that algorithms make them with."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models.actions import Actions
from offline_rl.models.config import Model
from offline_rl.models.dense import dense
from offline_rl.models.heads import ActionHead, HeadSettings
from offline_rl.models.trunk import Trunk

Batch = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class NetworkFactory:
    """Makes networks of the user's model for the data at hand. No two share weights."""

    model: Model
    inputs: dict[str, Spec]
    actions: Spaces
    # How many actions a policy gives at once. None is one, with no axis for it.
    chunk: int | None = None

    def policy(
        self, *, squashed: bool = False, head: HeadSettings | None = None
    ) -> "PolicyNetwork":
        """`net(batch)` is a distribution. `squashed` bounds continuous actions with tanh."""
        return PolicyNetwork(self, squashed, head)

    def value(self, *, outputs: int | None = None) -> "ValueNetwork":
        """`net(batch)` is a number for each step, or a vector of `outputs` numbers."""
        return ValueNetwork(self, outputs)

    def q(self, *, layer_norm: bool = False) -> "QNetwork":
        """`net(batch, action)` is a number for each step. `layer_norm` follows each dense layer."""
        return QNetwork(self, layer_norm)

    def lagged(self, network: nn.Module, rate: float, *, every: int = 1) -> "TargetNetwork":
        """A target network, which moves this share of the way to `network` in `every` updates."""
        return TargetNetwork(network, rate, every)

    def require_continuous(self, algorithm: str, instead: str) -> None:
        if any(self.discrete):
            raise UserError(
                f"{algorithm} needs continuous actions. Train {instead}, or if these numbers are "
                "no choices, add --action-space continuous (action_space=)."
            )

    @property
    def discrete(self) -> list[bool]:
        """Whether each component of the action is discrete."""
        return [space.discrete for space in self.actions.values()]


class PolicyNetwork(nn.Module):
    """Maps a batch to a distribution over actions. `at` is as in `Trunk.forward`."""

    def __init__(self, factory: NetworkFactory, squashed: bool, head: HeadSettings | None) -> None:
        super().__init__()
        self.squashed = squashed
        self.head_settings = head
        self.trunk = Trunk(factory.model, factory.inputs, factory.actions)
        self.head: Any
        if head is None:
            self.head = ActionHead(self.trunk.width, factory.actions, squashed, factory.chunk)
        else:
            self.head = head.build(self.trunk.width, factory.actions, factory.chunk)

    def forward(self, batch: Batch, at: str = "") -> Any:
        mask = batch.get(f"{at}_action_mask" if at else "action_mask")
        return self.head(self.trunk(batch, at), mask, batch.get("chunk_mask"))


class ValueNetwork(nn.Module):
    """Maps a batch to V(s) for each step, or to a vector of `outputs` numbers."""

    def __init__(self, factory: NetworkFactory, outputs: int | None) -> None:
        super().__init__()
        self.trunk = Trunk(factory.model, factory.inputs, factory.actions)
        self.head = nn.Linear(self.trunk.width, outputs or 1)
        self.is_scalar = outputs is None

    def forward(self, batch: Batch, at: str = "") -> Tensor:
        values: Tensor = self.head(self.trunk(batch, at)).float()
        return values.squeeze(-1) if self.is_scalar else values


class QNetwork(nn.Module):
    """Maps a batch and an action to Q(s, a). The action joins before the dense head."""

    def __init__(self, factory: NetworkFactory, layer_norm: bool = False) -> None:
        super().__init__()
        self.trunk = Trunk(factory.model, factory.inputs, factory.actions, layers=False)
        self.actions = Actions(factory.actions)
        hidden = self.trunk.hidden or (256, 256)
        self.head = dense(self.trunk.width + self.actions.width, hidden, layer_norm)
        self.head.append(nn.Linear(hidden[-1], 1))

    def forward(self, batch: Batch, action: Any, at: str = "", encoded: bool = False) -> Tensor:
        """An `encoded` action is scaled to [-1, 1], and may have a leading axis of samples."""
        encoded_action = action if encoded else self.actions.encode(action)
        features = self.trunk(batch, at).expand(*encoded_action.shape[:-1], -1)
        q = self.head(torch.cat([features, encoded_action], -1))
        return q.float().squeeze(-1)


class TargetNetwork(nn.Module):
    """A frozen copy of an online network, which follows it by Polyak averaging."""

    def __init__(self, network: nn.Module, rate: float, every: int = 1) -> None:
        super().__init__()
        self.copy = copy.deepcopy(network).requires_grad_(False).eval()
        self.rate = rate
        self.every = every
        # In a tuple, so that its weights are not saved or trained as part of this module.
        self._leader = (network,)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.copy(*args, **kwargs)

    @torch.no_grad()
    def follow(self) -> None:
        """Moves the weights `rate` of the way to the online network's, and copies its buffers."""
        (online,) = self._leader
        torch._foreach_lerp_(list(self.copy.parameters()), list(online.parameters()), self.rate)
        for target_buffer, online_buffer in zip(self.copy.buffers(), online.buffers(), strict=True):
            target_buffer.copy_(online_buffer)


def without_gradient(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls a network so that gradients reach its inputs, but not its weights."""
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    return torch.func.functional_call(network, weights, args, kwargs)
