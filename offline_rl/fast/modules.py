"""Runs other code in the place of a module's `forward`, without changing the module for good."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# For each module, the function to call instead of its `forward`.
Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextlib.contextmanager
def using(forwards: Forwards) -> Iterator[None]:
    """Within the block, calling one of these modules calls its function. Its hooks still run."""
    # What the instance had, which is usually nothing: `forward` is then found on its class.
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own_forward in earlier.items():
            if own_forward is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own_forward


def has_hooks(module: nn.Module) -> bool:
    """A module with hooks has to be called, so it cannot be merged with its neighbours."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def is_readable(tensor: Tensor) -> bool:
    """Whether a kernel may read the tensor's memory, which a traced tensor does not have."""
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return tensor.is_cpu and not is_traced
