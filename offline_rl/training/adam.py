"""AdamW with its state by parameter name, so that it can be saved and carried to another model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_MOMENTS = ("mean", "square", "steps")


class Adam:
    """It calls torch's fused kernel directly: `torch.optim.AdamW` takes seconds to import."""

    def __init__(self, name: str, network: nn.Module) -> None:
        self.weights = {f"{name}.{n}": w for n, w in network.named_parameters() if w.requires_grad}
        self._state = {
            moment: {
                n: w.new_zeros(()) if moment == "steps" else torch.zeros_like(w)
                for n, w in self.weights.items()
            }
            for moment in _MOMENTS
        }

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return {f"adam.{m}.{n}": value for m in _MOMENTS for n, value in self._state[m].items()}

    @torch.no_grad()
    def step(self, lr: float, weight_decay: float, grad_clip: float | None) -> None:
        gradients = {name: w.grad for name, w in self.weights.items() if w.grad is not None}
        if not gradients:
            return
        weights: list[Tensor] = [self.weights[name] for name in gradients]
        if grad_clip is not None:
            nn.utils.clip_grad_norm_(weights, grad_clip, foreach=True)
        means, squares, steps = ([self._state[m][name] for name in gradients] for m in _MOMENTS)
        adamw(
            weights, list(gradients.values()), means, squares, [], steps,
            fused=True, amsgrad=False, beta1=0.9, beta2=0.999, lr=lr, weight_decay=weight_decay,
            eps=1e-8, maximize=False,
        )  # fmt: skip
        for weight in weights:
            weight.grad = None
