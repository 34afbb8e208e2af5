"""Policy, value, Q and target networks, and the factory that algorithms make them with."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offline_rl.core import serialization
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models import freezing
from offline_rl.models.actions import ActionComponent, Actions
from offline_rl.models.base import ActionCritic, Batch, Network, in_fp32
from offline_rl.models.config import Model
from offline_rl.models.distances import DistanceQ, DistanceValue
from offline_rl.models.encoders import own_encoders
from offline_rl.models.heads import ActionHead, HeadSettings
from offline_rl.models.mlp import mlp
from offline_rl.models.trunk import Trunk


@dataclasses.dataclass(frozen=True)
class NetworkFactory:
    """Makes networks of the user's model for the data at hand. No two share weights that learn."""

    model: Model
    inputs: dict[str, Spec]
    actions: Spaces
    # How many actions a policy gives at once. None means a single action, with no chunk axis.
    chunk: int | None = None

    def __post_init__(self) -> None:
        # The networks will share the encoder's frozen parts, so copy them from the user's object.
        object.__setattr__(self, "model", copy.deepcopy(self.model))

    def policy(
        self, *, squashed: bool = False, head: HeadSettings | None = None
    ) -> "PolicyNetwork":
        """`net(batch)` is a distribution. `squashed` bounds continuous actions with tanh."""
        return PolicyNetwork(self, squashed, head)

    def value(self, *, outputs: int | None = None) -> "ValueNetwork":
        """`net(batch)` is a number for each step, or a vector of `outputs` numbers."""
        return ValueNetwork(self, outputs)

    def q(self, *, layer_norm: bool = False) -> "QNetwork":
        """`net(batch, action)` is a number for each action, or for each chunk of them.

        With `layer_norm`, a `LayerNorm` follows each hidden layer.
        """
        return QNetwork(self, layer_norm)

    def distance_value(self) -> DistanceValue:
        """As `value`, for goals: a constant less a learned distance to the goal."""
        return DistanceValue(self.model, self.inputs, self.actions)

    def distance_q(self) -> DistanceQ:
        """As `q`, for goals: a constant less the distance from where the action leads."""
        return DistanceQ(self.model, self.inputs, self.actions, self.chunk)

    def from_recipe(self, recipe: Mapping[str, Any]) -> Network:
        """A new network like the one whose `recipe` this is."""
        if recipe["kind"] == "q":
            return self.q(layer_norm=recipe.get("layer_norm", False))
        if recipe["kind"] == "value":
            return self.value(outputs=recipe.get("outputs"))
        if recipe["kind"] == "distance_q":
            return self.distance_q()
        if recipe["kind"] == "distance_value":
            return self.distance_value()
        head = recipe.get("head")
        settings = serialization.restore(HeadSettings, head, "policy head") if head else None
        return self.policy(squashed=recipe.get("squashed", False), head=settings)

    def lagged(self, network: nn.Module, rate: float, *, every: int = 1) -> "TargetNetwork":
        """A target network. Every `every` updates, the learner moves it `rate` of the way."""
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


class PolicyNetwork(Network):
    """Maps a batch to a distribution over actions. `at` names a view: "next" reads `next_obs`.

    `distributions.py` has its methods: `log_prob(action)`, `mode()` and `sample(noise)`.
    """

    def __init__(self, factory: NetworkFactory, squashed: bool, head: HeadSettings | None) -> None:
        super().__init__()
        described_head = head and serialization.describe(head)
        self.recipe = {"kind": "policy", "squashed": squashed, "head": described_head}
        self.trunk = Trunk(factory.model, factory.inputs, factory.actions)
        self.head: Any
        if head is None:
            self.head = ActionHead(self.trunk.width, factory.actions, squashed, factory.chunk)
        else:
            self.head = head.build(self.trunk.width, factory.actions, factory.chunk)

    def forward(self, batch: Batch, at: str = "") -> Any:
        mask = batch.get(f"{at}_action_mask" if at else "action_mask")
        return self.head(self.trunk(batch, at), mask, batch.get("chunk_mask"))

    def from_features(self, features: Tensor, mask: Tensor | None = None) -> Any:
        return self.head(features, mask)


class ValueNetwork(Network):
    """Maps a batch to V(s) for each step, or to a vector of `outputs` numbers."""

    def __init__(self, factory: NetworkFactory, outputs: int | None) -> None:
        super().__init__()
        self.recipe = {"kind": "value", "outputs": outputs}
        self.trunk = Trunk(factory.model, factory.inputs, factory.actions)
        self.head = nn.Linear(self.trunk.width, outputs or 1)
        self.is_scalar = outputs is None

    def forward(self, batch: Batch, at: str = "") -> Tensor:
        return self.from_features(self.trunk(batch, at))

    def from_features(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        values = in_fp32(self.head, features)
        return values.squeeze(-1) if self.is_scalar else values


class QNetwork(ActionCritic):
    """Q(s, a): an MLP on the trunk's features, concatenated with an action or a chunk of them."""

    def __init__(self, factory: NetworkFactory, layer_norm: bool) -> None:
        super().__init__()
        self.recipe = {"kind": "q", "layer_norm": layer_norm}
        self.trunk = Trunk(factory.model, factory.inputs, factory.actions, layers=False)
        self.actions = Actions(factory.actions)
        self.chunk = factory.chunk
        width = self.trunk.width + self._action_width
        self.head = mlp(width, self.trunk.hidden or (256, 256), 1, layer_norm)

    def forward(self, batch: Batch, action: Any, at: str = "", encoded: bool = False) -> Tensor:
        """`action` may have a leading axis of samples.

        Pass `encoded=True` if it is already scaled to [-1, 1], or one-hot.
        """
        encoded_action = action if encoded else self.actions.encode(action)
        return self._q(self.trunk(batch, at), encoded_action)

    def from_features(
        self, features: Tensor, mask: Tensor | None = None
    ) -> Callable[[Any], Tensor]:
        """A function from actions to their Q values."""
        return lambda action: self._q(features, self.actions.encode(action))

    def _q(self, features: Tensor, encoded_action: Tensor) -> Tensor:
        return in_fp32(self.head, self._with_action(features, encoded_action)).squeeze(-1)


class TargetNetwork(nn.Module):
    """A frozen copy of an online network, which follows it by Polyak averaging."""

    def __init__(self, network: nn.Module, rate: float, every: int = 1) -> None:
        super().__init__()
        self.copy = freezing.copy_sharing(network, own_encoders(network))
        self.copy.requires_grad_(False).eval()
        self.rate = rate
        self.every = every
        # In a tuple, so that its weights are not saved or trained as part of this module.
        self._leader = (network,)
        self._pairs: _Pairs | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.copy(*args, **kwargs)

    def follow(self) -> None:
        """Moves the weights `rate` of the way to the online network's, and copies its buffers."""
        # Walking the modules takes longer than the averaging, so it is done once.
        if self._pairs is None:
            self._pairs = _Pairs.of(self.copy, *self._leader)
        weights, online_weights, with_buffers = self._pairs
        with torch.no_grad():
            torch._foreach_lerp_(weights, online_weights, self.rate)
            for module, online in with_buffers:
                for name, buffer in module.named_buffers(recurse=False):
                    buffer.copy_(online.get_buffer(name))


class _Pairs(NamedTuple):
    """What a target network takes from the online one."""

    weights: list[Tensor]
    online_weights: list[Tensor]
    # The modules whose buffers may change, such as batch norms, each with the online one.
    with_buffers: list[tuple[nn.Module, nn.Module]]

    @staticmethod
    def of(target: nn.Module, online: nn.Module) -> "_Pairs":
        with_buffers = [
            (module, leader)
            for module, leader in zip(target.modules(), online.modules(), strict=True)
            if module is not leader
            and list(module.buffers(recurse=False))
            and not isinstance(module, ActionComponent)
        ]
        # Frozen weights are shared by the two, and need no averaging.
        shared = set(target.parameters()) & set(online.parameters())
        weights: list[Tensor] = [each for each in target.parameters() if each not in shared]
        online_weights: list[Tensor] = [each for each in online.parameters() if each not in shared]
        return _Pairs(weights, online_weights, with_buffers)


def without_gradient(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls a network so that gradients reach its inputs, but not its weights."""
    learning = [weight for weight in network.parameters() if weight.requires_grad]
    try:
        for weight in learning:
            weight.requires_grad = False
        return network(*args, **kwargs)
    finally:
        for weight in learning:
            weight.requires_grad = True


@contextlib.contextmanager
def evaluating(networks: Iterable[nn.Module]) -> Iterator[None]:
    """Puts the networks in `eval()` mode, and afterwards each of their modules back in its own."""
    modes = {module: module.training for each in networks for module in each.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def distinct_tensors(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the later names of a tensor that has several, as a frozen encoder's weights do.

    `named` must come from `state_dict(keep_vars=True)`, since tensors are told apart by identity.
    """
    first_names = {id(tensor): name for name, tensor in reversed(list(named.items()))}
    return {name: each.detach() for name, each in named.items() if first_names[id(each)] == name}
