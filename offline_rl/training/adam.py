"""AdamW with its state by parameter name, so that it can be saved and carried to another model."""

import array
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_FEWEST_FOR_KERNEL = 2**14


class _State(NamedTuple):
    weight: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor


class Adam:
    """It calls a kernel directly, torch's or ours: `torch.optim.AdamW` takes seconds to import."""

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
        is_large = sum(weight.numel() for weight in weights.values()) >= _FEWEST_FOR_KERNEL
        self._suits_kernel = is_large and all(map(_is_plain, weights.values()))

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The state, under the names that it has in a checkpoint."""
        return {
            f"adam.{moment}.{name}": getattr(state, moment)
            for moment in ("mean", "square", "steps")
            for name, state in self._states.items()
        }

    def step(
        self, lr: float, weight_decay: float, grad_clip: float | None, compiled: bool = False
    ) -> None:
        """Updates the weights that have a gradient, and clears that. Call it under `no_grad`."""
        used = [state for state in self._states.values() if state.weight.grad is not None]
        if not used:
            return
        if grad_clip is not None:
            nn.utils.clip_grad_norm_([state.weight for state in used], grad_clip, foreach=True)
        if len(used) == len(self._states):
            self._all_steps.add_(1)
        else:
            torch._foreach_add_([state.steps for state in used], 1)
        take_step = _compiled_step if compiled and self._suits_kernel else _fused_step
        take_step(used, lr, weight_decay)
        for state in used:
            state.weight.grad = None


def _is_plain(weight: Tensor) -> bool:
    """Whether it is float32 in main memory, with no gaps. Its gradient then has the same layout."""
    has_no_gaps = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    return weight.is_cpu and weight.dtype == torch.float32 and has_no_gaps


def _fused_step(states: list[_State], lr: float, weight_decay: float) -> None:
    weights, means, squares, steps = map(list, zip(*states, strict=True))
    torch._fused_adamw_(
        *(weights, [weight.grad for weight in weights], means, squares, [], steps),
        lr=lr,
        weight_decay=weight_decay,
        beta1=_BETA1,
        beta2=_BETA2,
        eps=_EPSILON,
        amsgrad=False,
        maximize=False,
    )


def _compiled_step(states: list[_State], lr: float, weight_decay: float) -> None:
    import offline_rl.kernels.adam as kernel

    settings = array.array("f", [lr, weight_decay, 1 - _BETA1, 1 - _BETA2, _EPSILON])
    address, _ = settings.buffer_info()
    steps = []
    for weight, *others in states:
        addresses = map(Tensor.data_ptr, (weight, weight.grad, *others))
        steps.append(kernel.Step(weight.numel(), *addresses, address))
    kernel.take(steps, torch.get_num_threads())
