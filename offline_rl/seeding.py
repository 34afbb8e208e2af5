"""Temporarily seeds torch's global generator, which initialisers and dropout draw from."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_CPU = torch.device("cpu")
# The generator is one for all threads, so they take turns with it.
_in_use = threading.RLock()


@contextlib.contextmanager
def seeded(seed: int = 0, device: torch.device = _CPU) -> Iterator[None]:
    """Seeds the generators of the CPU and of `device`, and restores them after the block."""
    gpus = [device] if device.type == "cuda" else []
    with _in_use, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
