"""Fully connected layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.models import sparse

_LARGE_PRODUCT = 2**25


def dense(width: int, hidden: Sequence[int], outputs: int = 0, layer_norm: bool = False) -> "Dense":
    """An MLP on `width` inputs, with a ReLU after each `hidden` layer, and then any `outputs`."""
    layers: list[nn.Module] = []
    for size in hidden:
        layers += [Linear(width, size), nn.ReLU(inplace=True)]
        if layer_norm:
            layers.append(nn.LayerNorm(size))
        width = size
    if outputs:
        layers.append(nn.Linear(width, outputs))
    return Dense(*layers)


class Dense(nn.Sequential):
    """Takes each run of plain linear layers and ReLUs as one operation, where that is faster."""

    def forward(self, features: Tensor, last: nn.Module | None = None) -> Tensor:
        """`last` is one more layer, which is faster here than on its own."""
        layers = [*self] if last is None else [*self, last]
        while layers:
            run = _fusable_start(layers) if sparse.suits(features) else []
            if run:
                parameters = [each for layer in run[::2] for each in (layer.weight, layer.bias)]
                features = sparse.mlp(features, parameters, ends_in_relu=len(run) % 2 == 0)
            else:
                features = layers[0](features)
            del layers[: len(run) or 1]
        return features


def _fusable_start(layers: list[nn.Module]) -> list[Any]:
    """Wide linear layers with their ReLUs, and then any one linear layer.

    An algorithm may have changed the layers of a network that it was given.
    """
    count = 0
    for first, second in zip(layers[::2], layers[1::2], strict=False):
        is_wide = _is_plain_linear(first) and first.weight.shape[0] >= sparse.NARROWEST  # type: ignore[index]
        if not (is_wide and type(second) is nn.ReLU and not has_hooks(second)):
            break
        count += 2
    if 0 < count < len(layers) and _is_plain_linear(layers[count]):
        count += 1
    return layers[:count]


def _is_plain_linear(layer: nn.Module) -> bool:
    return type(layer) in (Linear, nn.Linear) and layer.bias is not None and not has_hooks(layer)


def has_hooks(layer: nn.Module) -> bool:
    forward = layer._forward_pre_hooks or layer._forward_hooks
    return bool(forward or layer._backward_pre_hooks or layer._backward_hooks)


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
