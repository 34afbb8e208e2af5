"""AdamW with its state by parameter name, so that it can be saved and carried to another model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw


class Adam:
    """It calls torch's fused kernel directly: `torch.optim.AdamW` takes seconds to import."""

    def __init__(self, network_name: str, network: nn.Module) -> None:
        self._weights: dict[str, Tensor] = {
            f"{network_name}.{name}": weight
            for name, weight in network.named_parameters()
            if weight.requires_grad
        }
        weights = self._weights.items()
        self._means = {name: torch.zeros_like(weight) for name, weight in weights}
        self._squares = {name: torch.zeros_like(weight) for name, weight in weights}
        self._steps = {name: weight.new_zeros(()) for name, weight in weights}

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The state, under the names that it has in a checkpoint."""
        moments = {"mean": self._means, "square": self._squares, "steps": self._steps}
        return {
            f"adam.{moment}.{name}": tensor
            for moment, tensors in moments.items()
            for name, tensor in tensors.items()
        }

    @torch.no_grad()
    def step(self, lr: float, weight_decay: float, grad_clip: float | None) -> None:
        """Updates the weights that have a gradient, and clears the gradients."""
        gradients = {
            name: weight.grad for name, weight in self._weights.items() if weight.grad is not None
        }
        if not gradients:
            return
        weights = [self._weights[name] for name in gradients]
        if grad_clip is not None:
            nn.utils.clip_grad_norm_(weights, grad_clip, foreach=True)
        adamw(
            weights,
            list(gradients.values()),
            exp_avgs=[self._means[name] for name in gradients],
            exp_avg_sqs=[self._squares[name] for name in gradients],
            max_exp_avg_sqs=[],
            state_steps=[self._steps[name] for name in gradients],
            lr=lr,
            weight_decay=weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None
