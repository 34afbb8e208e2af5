"""Chooses the device of a learner in this process, and sets torch up for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from offline_rl.core.errors import UserError
from offline_rl.core.process import ProcessChange


def local_device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError("device is 'cuda', but torch finds no CUDA device. Use 'auto' or 'cpu'.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device(name if ":" in name else f"cuda:{torch.cuda.current_device()}")
    if device.index >= torch.cuda.device_count():
        last = torch.cuda.device_count() - 1
        raise UserError(f"device is '{name}', but torch finds only cuda:0 to cuda:{last}.")
    return device


def refuse_index(name: str) -> None:
    """Refuses a name such as `cuda:1`, where Ray or torchrun chooses each learner's GPU."""
    if ":" in name:
        raise UserError(
            f"device is '{name}', but each learner is given its own GPU. Use 'cuda', and choose "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )


def uses_bf16(precision: str, device: torch.device, has_pictures: bool) -> bool:
    """By default for pictures only, since it would round vector observations to 8 bits."""
    if precision != "auto" or not has_pictures:
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def using(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes a GPU the current one, so that a user's code finds its tensors there."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@ProcessChange
def true_fp32() -> Iterator[None]:
    """Stops cuDNN from multiplying float32 as TF32, which has only 10 bits of mantissa."""
    cudnn: Any = torch.backends.cudnn
    usual = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    # torch's older flag has to agree, or `torch.export` and `cudnn.flags` raise when they read it.
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    yield
    cudnn.allow_tf32 = "tf32" in usual
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = usual
