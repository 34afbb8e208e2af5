"""Keeps the frozen parts of a user's encoder frozen: while training, and after resuming."""

from collections.abc import Mapping, Sequence

from torch import nn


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
