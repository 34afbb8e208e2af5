"""TorchRL's slice sampler on tensors in memory, with episode boundaries cached."""

from pathlib import Path

import numpy as np
import timing
import torch
from tensordict import TensorDict
from timing import BATCH, Result
from torchrl.data import ReplayBuffer, SliceSampler, TensorStorage


def buffer(folder: Path, slices: int, length: int) -> ReplayBuffer:
    arrays = {
        n: torch.from_numpy(np.load(folder / f"{n}.npy")) for n in ("obs", "action", "episode")
    }
    storage = TensorStorage(TensorDict(arrays, [len(arrays["obs"])]))
    sampler = SliceSampler(slice_len=length, traj_key="episode", cache_values=True)
    return ReplayBuffer(storage=storage, sampler=sampler, batch_size=slices * length)


def stacks(folder: Path) -> Result:
    sample = buffer(folder, BATCH, 4).sample
    return timing.repeat(sample, BATCH) | timing.pixels(sample()["obs"].reshape(BATCH, 4, 84, 84))


def sequences(folder: Path) -> Result:
    return timing.repeat(buffer(folder, 64, 32).sample, 64)


if __name__ == "__main__":
    timing.main(globals())
