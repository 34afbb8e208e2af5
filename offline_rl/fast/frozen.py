"""Runs a frozen encoder once for each distinct input of an update, however many networks use it."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from offline_rl.fast.modules import Forwards
from offline_rl.models import freezing
from offline_rl.models.encoders import own_encoders

# Smaller parts, such as a frozen batch norm, cost less to run than their results do to keep.
_SMALLEST_SHARE_OF_WEIGHTS = 0.1
# The calls of this update: the module, its arguments and its result.
_CALLS: contextvars.ContextVar[list[tuple[nn.Module, Any, Any]]] = contextvars.ContextVar("calls")


def forwards(networks: nn.Module) -> Forwards:
    """A `forward` that caches results, for each large frozen part that several networks share."""
    encoders = own_encoders(networks)
    uses = collections.Counter(module for encoder in encoders for module in encoder.modules())
    shared = [
        part
        for encoder in encoders
        for part in freezing.constant_parts(encoder)
        if uses[part] > 1
        and _weight_count(part) >= _SMALLEST_SHARE_OF_WEIGHTS * _weight_count(encoder)
    ]
    return {part: functools.partial(_remembered, part, part.forward) for part in shared}


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Results are kept until the end of this block."""
    token = _CALLS.set([])
    try:
        yield
    finally:
        _CALLS.reset(token)


def _remembered(part: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = (args, kwargs, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"))
    leaves, _ = tree_flatten(arguments)
    calls = _CALLS.get(None)
    if calls is None or any(isinstance(each, Tensor) and each.requires_grad for each in leaves):
        return forward(*args, **kwargs)
    for earlier_part, earlier_arguments, result in calls:
        if earlier_part is part and _are_equal(earlier_arguments, arguments):
            return _copied(result)
    # Copies, since the layers before and after may work in place.
    kept_arguments = _copied(arguments)
    result = forward(*args, **kwargs)
    calls.append((part, kept_arguments, _copied(result)))
    return result


def _are_equal(first: Any, second: Any) -> bool:
    """Compares tensors by value, since each network may compute its own copy of an input."""
    first_leaves, first_structure = tree_flatten(first)
    second_leaves, second_structure = tree_flatten(second)
    return first_structure == second_structure and all(map(_is_same, first_leaves, second_leaves))


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return first is second


def _copied(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)


def _weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
