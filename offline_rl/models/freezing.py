"""The frozen parts of a user's encoder. They stay frozen, and all networks share one copy."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def frozen_modules(encoder: nn.Module) -> list[str]:
    """The names of the modules to keep in eval mode, so that no batch norm learns in them.

    A module is frozen if none of its weights needs a gradient, or if the user has put it, and not
    its parent, in eval mode. A whole encoder in eval mode is trained all the same if it has weights
    to learn, since that is how pretrained ones are loaded.
    """
    modules = dict(encoder.named_modules())
    frozen = []
    for name, module in modules.items():
        learns = [weight.requires_grad for weight in module.parameters()]
        if name:
            parent = modules[name.rpartition(".")[0]]
            singled_out = parent.training and not module.training
        else:
            singled_out = not module.training and not learns
        if singled_out or (learns and not any(learns)):
            frozen.append(name)
    return frozen


def describe(encoder: nn.Module) -> dict[str, list[str]]:
    """What is frozen, as JSON. It is often set after the constructor, which cannot restore it."""
    weights = encoder.named_parameters()
    return {
        "weights": [name for name, weight in weights if not weight.requires_grad],
        "modules": [name for name, module in encoder.named_modules() if not module.training],
    }


def restore(encoder: nn.Module, description: Mapping[str, Sequence[str]]) -> None:
    for name, weight in encoder.named_parameters():
        weight.requires_grad_(name not in description["weights"])
    for name, module in encoder.named_modules():
        module.training = name not in description["modules"]


def constant_parts(module: nn.Module) -> list[nn.Module]:
    """The largest submodules that have weights and learn none. One may be the module itself."""
    learns = [weight.requires_grad for weight in module.parameters()]
    if learns and not any(learns):
        return [module]
    return [part for child in module.children() for part in constant_parts(child)]


def copy_sharing(module: Module, encoders: Iterable[nn.Module]) -> Module:
    """A deep copy of `module`, which shares the constant parts of these encoders within it."""
    shared = {id(part): part for encoder in encoders for part in constant_parts(encoder)}
    return copy.deepcopy(module, memo=shared)
