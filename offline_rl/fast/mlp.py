"""Finds the layers of a network that the sparse kernel can compute, and hands them to it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.fast import modules, sparse
from offline_rl.fast.modules import Forwards, has_hooks
from offline_rl.models.heads import ActionHead, DeterministicHead
from offline_rl.models.mlp import MLP
from offline_rl.models.networks import PolicyNetwork, ValueNetwork

# With fewer rows, the kernel saves less time than it spends on copying the weights.
FEWEST_ROWS = 32


def forwards(networks: nn.Module) -> Forwards:
    """A faster `forward` for each MLP that has a wide layer, and for the network around it."""
    found: dict[nn.Module, Callable[..., Any]] = {}
    for module in networks.modules():
        if type(module) is MLP and any(map(_is_wide_linear, module)):
            found[module] = functools.partial(_run_layers, module)
    for module in networks.modules():
        if isinstance(module, PolicyNetwork | ValueNetwork) and module.trunk.dense in found:
            found[module] = functools.partial(_run_with_output_layer, module)
    return found


def _run_layers(all_layers: Iterable[nn.Module], features: Tensor) -> Tensor:
    """As `nn.Sequential`, but each run of linear layers and ReLUs is one call of the kernel."""
    layers = list(all_layers)
    while layers:
        run = _leading_run(layers) if _suits_kernel(features) else []
        if run:
            parameters = [each for layer in run[::2] for each in (layer.weight, layer.bias)]
            features = sparse.mlp(features, parameters, ends_in_relu=len(run) % 2 == 0)
        else:
            features = layers[0](features)
        del layers[: len(run) or 1]
    return features


def _run_with_output_layer(network: Any, *args: Any, **kwargs: Any) -> Any:
    """The network's `forward`, with the trunk's MLP and the head's linear layer in one kernel.

    The MLP is replaced by the identity, and the linear layer by a function that computes both.
    """
    hidden = network.trunk.dense
    output = _only_reader_of_features(network)
    if output is None or any(map(has_hooks, (network.trunk, hidden, network.head, output))):
        return type(network).forward(network, *args, **kwargs)

    def run_both(features: Tensor) -> Tensor:
        with modules.using({output: functools.partial(nn.Linear.forward, output)}):
            return _run_layers([*hidden, output], features)

    with modules.using({hidden: lambda features: features, output: run_both}):
        return type(network).forward(network, *args, **kwargs)


def _only_reader_of_features(network: Any) -> nn.Linear | None:
    """The linear layer that takes the MLP's output, if nothing else does."""
    head = network.head
    if type(head) is DeterministicHead or (type(head) is ActionHead and not head.squashed):
        head = head.linear
    return head if type(head) is nn.Linear and network.trunk.memory is None else None


def _suits_kernel(features: Tensor) -> bool:
    return (
        modules.is_readable(features)
        and features.dtype == torch.float32
        and features.numel() >= FEWEST_ROWS * features.shape[-1] > 0
        and not torch.is_autocast_enabled("cpu")
    )


def _leading_run(layers: list[nn.Module]) -> list[Any]:
    """The leading (wide `Linear`, `ReLU`) pairs, and the `Linear` after them if there is one.

    This is checked at each call, since an algorithm may change the layers or add hooks.
    """
    count = 0
    for first, second in zip(layers[::2], layers[1::2], strict=False):
        if not (_is_wide_linear(first) and type(second) is nn.ReLU and not has_hooks(second)):
            break
        count += 2
    if 0 < count < len(layers) and _is_plain_linear(layers[count]):
        count += 1
    return layers[:count]


def _is_wide_linear(layer: Any) -> bool:
    return _is_plain_linear(layer) and layer.weight.shape[0] >= sparse.NARROWEST


def _is_plain_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and layer.bias is not None and not has_hooks(layer)
