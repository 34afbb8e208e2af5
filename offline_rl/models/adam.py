"""AdamW with its state by parameter name, so that it can be saved and carried to another model."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The moments of a weight that gets no gradient decay into subnormal numbers, and stay there. Intel
# CPUs are very slow with those. From `_NEGLIGIBLE`, the way there takes over 300 updates.
_NEGLIGIBLE, _ZEROING_EVERY = 1e-23, 256


class _State(NamedTuple):
    weight: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor


class Adam:
    """AdamW for one network, on torch's fused kernel: `torch.optim` takes seconds to import."""

    def __init__(self, network_name: str, network: nn.Module) -> None:
        weights = {
            f"{network_name}.{name}": weight
            for name, weight in network.named_parameters()
            if weight.requires_grad
        }
        # Each weight counts its own steps. As views of one tensor, they count in one operation.
        device = next((weight.device for weight in weights.values()), None)
        self._all_steps = torch.zeros(len(weights), dtype=torch.float32, device=device)
        self._states = {
            name: _State(weight, torch.zeros_like(weight), torch.zeros_like(weight), steps)
            for (name, weight), steps in zip(weights.items(), self._all_steps, strict=True)
        }

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The state, under the names that it has in a checkpoint."""
        return {
            f"adam.{moment}.{name}": getattr(state, moment)
            for moment in ("mean", "square", "steps")
            for name, state in self._states.items()
        }

    def step(self, lr: float, weight_decay: float, grad_clip: float | None) -> None:
        """Updates the weights that have a gradient, and clears that. Call it under `no_grad`."""
        used = [state for state in self._states.values() if state.weight.grad is not None]
        if not used:
            return
        weights, means, squares, steps = map(list, zip(*used, strict=True))
        if grad_clip is not None:
            nn.utils.clip_grad_norm_(weights, grad_clip, foreach=True)
        if len(used) == len(self._states):
            self._all_steps.add_(1)
        else:
            torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            weights,
            [weight.grad for weight in weights],
            exp_avgs=means,
            exp_avg_sqs=squares,
            max_exp_avg_sqs=[],
            state_steps=steps,
            lr=lr,
            weight_decay=weight_decay,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None
        if steps[0].is_cpu and int(steps[0]) % _ZEROING_EVERY == 0:
            for moment in means + squares:
                moment.masked_fill_(moment.abs() < _NEGLIGIBLE, 0)
