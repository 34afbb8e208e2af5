"""Captures the operations of one update, to replay them without Python's and autograd's overhead.

It is to a CPU what a CUDA graph is to a GPU. Every tensor keeps its place in memory, and a replay
runs the same kernels on it, so the numbers are those of an ordinary update, bit for bit.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

Call = Callable[[], object]
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_CONSTANTS = ("lift_fresh", "scalar_tensor", "ones_like", "zeros_like", "full_like", "arange")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "exp", "pow", "minimum", "clamp", "where", "cat")
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Capture(TorchDispatchMode):
    """Within `with`, torch works as usual, and each of its operations is added to `calls`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        # False once a tensor's values have steered Python, as with `item()` or a boolean index.
        self.is_replayable = True
        # Keeps the memory that the calls use from being freed.
        self._kept: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes seconds.
        return False

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self.calls:
                call()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs, keywords = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        result = op(*args, **kwargs)
        if _DEPENDS_ON_VALUES.intersection(op.tags):
            self.is_replayable = False
            return result
        results = result if isinstance(result, tuple | list) else [result]
        outputs = tree_map_only(Tensor, Tensor.detach, list(results))
        self._kept += outputs
        if call := _call_for(op, inputs, keywords, outputs):
            self.calls.append(call)
        return result


def run(call: Call) -> None:
    """Runs a kernel that torch does not see, and adds it to the capture if one is being made."""
    call()
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Capture):
            mode.calls.append(call)


def _call_for(op: Any, args: Any, kwargs: Any, outputs: list[Any]) -> Call | None:
    """A call that repeats `op` into the same `outputs`. None for an allocation or a view."""
    name = op.overloadpacket.__name__
    if name in _ALLOCATIONS or torch.Tag.inplace_view in op.tags:
        return None
    if name in _CONSTANTS:
        # A later operation may change the constant in place, so each replay restores it.
        return functools.partial(outputs[0].copy_, outputs[0].clone())
    if op._schema.is_mutable:
        is_in_place = all(each.alias_info for each in op._schema.returns)
        if is_in_place:
            return functools.partial(op, *args, **kwargs)
    elif _storages(outputs) <= _storages((args, kwargs)):
        return None
    if name in ("add", "sub", "mul", "div") and isinstance(args[1], int | float):
        args = (args[0], _as_tensor(args[1], outputs[0]), *args[2:])
    if name in _ARITHMETIC:
        # These are most of the calls, and torch's own functions take their arguments faster.
        return functools.partial(getattr(torch, name), *args, **kwargs, out=outputs[0])
    writing, names = _out_variant(op)
    if writing is not None and all(output is not None for output in outputs):
        return functools.partial(writing, *args, **kwargs, **dict(zip(names, outputs, strict=True)))
    return functools.partial(_copy_results, functools.partial(op, *args, **kwargs), outputs)


def _as_tensor(number: float, result: Tensor) -> Tensor | float:
    """Converts a Python number once. Otherwise torch would do so in every replay."""
    return result.new_tensor(number) if result.dtype == torch.float32 else number


def _storages(values: Any) -> set[int]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@functools.cache
def _out_variant(op: Any) -> tuple[Any, list[str]]:
    """The overload that takes the same arguments and writes to given tensors, and their names."""
    wanted = [(each.name, str(each.type)) for each in op._schema.arguments]
    gives_tensors = all(str(each.type) == "Tensor" for each in op._schema.returns)
    for name in op.overloadpacket.overloads() if gives_tensors else ():
        variant = getattr(op.overloadpacket, name)
        arguments = variant._schema.arguments
        outs = [each.name for each in arguments if each.is_out]
        others = [(each.name, str(each.type)) for each in arguments if not each.is_out]
        if len(outs) == len(op._schema.returns) and others == wanted:
            return variant._op, outs
    return None, []


def _copy_results(compute: Call, outputs: list[Any]) -> None:
    result = compute()
    results = result if isinstance(result, tuple | list) else [result]
    for output, values in zip(outputs, results, strict=True):
        if output is not None:
            output.copy_(values)
