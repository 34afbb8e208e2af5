"""Fully connected networks."""

from collections.abc import Sequence

from torch import Tensor, nn


class MLP(nn.Sequential):
    """Linear layers and their activations, from `[..., width]` to `[..., outputs]`."""


def mlp(width: int, hidden: Sequence[int], outputs: int = 0, layer_norm: bool = False) -> MLP:
    """A linear layer and a ReLU for each `hidden` size, and then a linear layer for `outputs`."""
    layers: list[nn.Module] = []
    for size in hidden:
        layers += [nn.Linear(width, size), nn.ReLU(inplace=True)]
        if layer_norm:
            layers.append(nn.LayerNorm(size))
        width = size
    if outputs:
        layers.append(nn.Linear(width, outputs))
    return MLP(*layers)


class ResidualMLP(nn.Module):
    """Pre-norm residual blocks of two linear layers each, and then a linear output."""

    def __init__(self, width: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
            )
            for _ in range(blocks)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, features: Tensor) -> Tensor:
        for block in self.blocks:
            features = features + block(features)
        outputs: Tensor = self.output(features)
        return outputs
