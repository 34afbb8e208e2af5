"""Fully connected layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_LARGE_PRODUCT = 2**25


def dense(width: int, hidden: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden:
        layers += [Linear(width, width := size), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class Linear(nn.Linear):
    """While training on a CPU in fp32, a large product goes to the faster of two libraries."""

    def forward(self, features: Tensor) -> Tensor:
        if (
            self.training
            and features.is_cpu
            and features.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and features.numel() * self.out_features >= _LARGE_PRODUCT
            and _onednn_is_faster()
        ):
            outputs = _product(features.flatten(0, -2).contiguous(), self.weight, self.bias)
            return outputs.unflatten(0, features.shape[:-1]) if features.ndim > 2 else outputs
        return super().forward(features)


@functools.cache
def _onednn_is_faster() -> bool:
    """torch multiplies with MKL, which has half of oneDNN's speed on AMD's CPUs with AVX-512."""
    cpu = torch.cpu.get_capabilities()
    suits = "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))
    return suits and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _Product(torch.autograd.Function):
    """`linear` on oneDNN, whose operator has no gradient of its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = context.saved_tensors, context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            _product(gradient, weight.T, None) if wanted[0] else None,
            _product(gradient.T, rows.T, None) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )


_product: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _Product.apply
