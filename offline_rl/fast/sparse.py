"""An MLP's forward and backward pass on a CPU, with products that skip a ReLU's zeros."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offline_rl.core.process import importing
from offline_rl.fast import capture, openmp

# The fewest outputs of a layer that the kernel takes. Fewer do not fill its SIMD registers.
NARROWEST = 128


def mlp(features: Tensor, parameters: Sequence[Tensor], ends_in_relu: bool) -> Tensor:
    """Maps `[..., inputs]` to `[..., outputs]`. `parameters` is each layer's weight and bias.

    A ReLU follows each layer but the last, and that too if `ends_in_relu`. Every layer with a ReLU
    must have `NARROWEST` outputs or more.
    """
    if features.ndim != 2:
        rows = mlp(features.flatten(0, -2), parameters, ends_in_relu)
        return rows.unflatten(0, features.shape[:-1])
    if not torch.is_grad_enabled():
        return _activations(features, parameters, ends_in_relu)[-1]
    outputs: Tensor = _MLP.apply(features, ends_in_relu, *parameters)
    return outputs


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, ends_in_relu: bool, *parameters: Tensor) -> Tensor:
        _, *context.hidden, outputs = _activations(rows, parameters, ends_in_relu)
        context.save_for_backward(rows, outputs if ends_in_relu else None, *parameters)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, rectified, *parameters = context.saved_tensors
        if rectified is not None:
            gradient = gradient * rectified.detach().sign()
        is_batched = torch._C._functorch.is_legacy_batchedtensor(gradient)
        if torch.is_grad_enabled() or is_batched or torch._C._are_functorch_transforms_active():
            return _differentiable_gradients(gradient, rows, parameters)
        for_rows, _, *for_parameters = context.needs_input_grad
        inputs = [rows.contiguous(), *context.hidden]
        to_rows, to_layers = _to_layers(gradient.contiguous(), inputs, parameters[::2], for_rows)
        if not any(for_parameters):
            return to_rows, None, *[None] * len(parameters)
        return to_rows, None, *_to_parameters(to_layers, inputs)


def _activations(rows: Tensor, parameters: Sequence[Tensor], ends_in_relu: bool) -> list[Tensor]:
    """Each layer's input, and then the last one's output."""
    activations = [rows.contiguous()]
    products = []
    for index in range(0, len(parameters), 2):
        weight, bias = parameters[index : index + 2]
        left = activations[-1]
        count, terms = left.shape
        columns = weight.shape[0]
        has_relu = ends_in_relu or index + 2 < len(parameters)
        _require_layer(weight, bias, terms, fewest_outputs=NARROWEST if has_relu else 1)
        out = left.new_empty((count, columns))
        product = _kernel().Product(
            *(count, terms, columns, left.data_ptr(), weight.data_ptr(), out.data_ptr()),
            right_is_transposed=True,
            bias=bias.data_ptr(),
            gate=out.data_ptr() if has_relu else 0,
        )
        products.append(product)
        activations.append(out)
    _compute(products)
    return activations


def _to_layers(
    gradient: Tensor, inputs: Sequence[Tensor], weights: Sequence[Tensor], for_rows: bool
) -> tuple[Tensor | None, list[Tensor]]:
    """The gradient of the first layer's input, if it is wanted, and of each layer's output."""
    gradients = [gradient]
    products = []
    takes_rows = for_rows and inputs[0].shape[1] >= NARROWEST
    for index in reversed(range(0 if takes_rows else 1, len(weights))):
        left = gradients[0]
        out = torch.empty_like(inputs[index])
        product = _kernel().Product(
            *(
                *left.shape,
                out.shape[1],
                left.data_ptr(),
                weights[index].data_ptr(),
                out.data_ptr(),
            ),
            gate=inputs[index].data_ptr() if index else 0,
        )
        products.append(product)
        gradients.insert(0, out)
    _compute(products)
    if takes_rows:
        return gradients[0], gradients[1:]
    return gradients[0] @ weights[0] if for_rows else None, gradients


def _to_parameters(to_layers: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of each weight and bias."""
    gradients = []
    products = []
    for left, right in zip(to_layers, inputs, strict=True):
        count, rows = left.shape
        columns = right.shape[1]
        to_weight = left.new_empty((rows, max(columns, _kernel().STRIP)))
        to_bias = left.new_empty(rows)
        product = _kernel().Product(
            *(rows, count, columns, left.data_ptr(), right.data_ptr(), to_weight.data_ptr()),
            left_is_transposed=True,
            left_sums=to_bias.data_ptr(),
        )
        products.append(product)
        gradients += [to_weight[:, :columns], to_bias]
    _compute(products)
    return gradients


def _compute(products: Sequence[Any]) -> None:
    if not products:
        return
    job = _kernel().job_for(products, torch.get_num_threads())
    capture.run(functools.partial(_run, job))


def _run(job: Any) -> None:
    _kernel().rewind(job)
    openmp.on_team(_kernel().take_parts, job, torch.get_num_threads())


def _differentiable_gradients(
    gradient: Tensor, rows: Tensor, parameters: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """The backward pass in torch's own operations, for second derivatives and for `vmap`."""
    weights, biases = parameters[::2], parameters[1::2]
    inputs = [rows]
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        inputs.append(torch.nn.functional.linear(inputs[-1], weight, bias).relu())
    to_parameters: list[Tensor] = []
    for index in reversed(range(len(weights))):
        to_parameters = [gradient.T @ inputs[index], gradient.sum(0), *to_parameters]
        gradient = gradient @ weights[index]
        if index:
            gradient = gradient * (inputs[index] > 0)
    return gradient, None, *to_parameters


def _require_layer(weight: Tensor, bias: Tensor, inputs: int, fewest_outputs: int) -> None:
    """Checks shapes and types, since the kernel gets only raw addresses."""
    is_plain = all(
        each.is_cpu and each.is_contiguous() and each.dtype == torch.float32
        for each in (weight, bias)
    )
    if not is_plain or weight.shape != (len(bias), inputs) or len(bias) < fewest_outputs:
        raise RuntimeError(
            f"A layer of {weight.dtype} {list(weight.shape)} cannot take {inputs} float32 inputs."
        )


@functools.cache
def _kernel() -> Any:
    """Imported on first use, since that loads Numba, and the first time compiles."""
    with importing:
        from offline_rl.kernels import product

    return product
