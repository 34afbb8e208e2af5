"""Fully connected layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.models import sparse

_LARGE_PRODUCT = 2**25


class Dense(nn.Sequential):
    """An MLP on `width` inputs, with a ReLU after each `hidden` layer, and then any `outputs`."""

    def __init__(
        self, width: int, hidden: Sequence[int], outputs: int = 0, layer_norm: bool = False
    ) -> None:
        super().__init__()
        for size in hidden:
            self.extend([Linear(width, size), nn.ReLU(inplace=True)])
            if layer_norm:
                self.append(nn.LayerNorm(size))
            width = size
        if outputs:
            self.append(nn.Linear(width, outputs))
        self._is_wide = min(hidden, default=0) >= sparse.NARROWEST

    def forward(self, features: Tensor, last: nn.Linear | None = None) -> Tensor:
        """`last` is one more layer, which is faster here than on its own."""
        layers = [*self] if last is None else [*self, last]
        if not (self._is_wide and sparse.suits(features)):
            for layer in layers:
                features = layer(features)
            return features
        # The layers between two norms are one operation.
        parameters: list[Tensor] = []
        for layer in layers:
            if isinstance(layer, nn.Linear):
                parameters += [layer.weight, layer.bias]
            elif isinstance(layer, nn.LayerNorm):
                features = layer(sparse.mlp(features, parameters, ends_in_relu=True))
                parameters = []
        if not parameters:
            return features
        return sparse.mlp(features, parameters, ends_in_relu=isinstance(layers[-1], nn.ReLU))


class ResidualMLP(nn.Module):
    """Blocks that each add two normalised layers to their input, and then a linear output."""

    def __init__(self, width: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), Linear(width, width), nn.SiLU(), Linear(width, width)
            )
            for _ in range(blocks)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), Linear(width, outputs))

    def forward(self, features: Tensor) -> Any:
        for block in self.blocks:
            features = features + block(features)
        return self.output(features)


class Linear(nn.Linear):
    """`nn.Linear` that trains large fp32 products on a CPU with oneDNN, where that is faster."""

    def forward(self, features: Tensor) -> Tensor:
        if not self._uses_onednn(features):
            return super().forward(features)
        rows = features.flatten(0, -2).contiguous()
        outputs = _onednn_linear(rows, self.weight, self.bias)
        return outputs.unflatten(0, features.shape[:-1]) if features.ndim > 2 else outputs

    def _uses_onednn(self, features: Tensor) -> bool:
        return (
            self.training
            and features.is_cpu
            and features.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and features.numel() * self.out_features >= _LARGE_PRODUCT
            and _onednn_is_faster()
        )


@functools.cache
def _onednn_is_faster() -> bool:
    """torch multiplies with MKL, which has half of oneDNN's speed on AMD's CPUs with AVX-512."""
    cpu = torch.cpu.get_capabilities()
    is_amd_avx512 = "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))
    return is_amd_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _OneDNNProduct(torch.autograd.Function):
    """`linear` on oneDNN, whose operator has no gradient of its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        rows, weight, _ = inputs
        context.save_for_backward(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        for_rows, for_weight, for_bias = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            _onednn_linear(gradient, weight.T, None) if for_rows else None,
            _onednn_linear(gradient.T, rows.T, None) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


_onednn_linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _OneDNNProduct.apply
