"""Pong-sized BC on a GPU, against the bare update and a plain DataLoader. No peer, no Ray."""

import sys
import tempfile

import numpy as np
import timing
import torch
from torch import nn
from with_offline_rl import STACKS, learner_and_batch

import offline_rl as orl


class Stacks(torch.utils.data.Dataset):
    def __init__(self, frames: np.ndarray, actions: np.ndarray) -> None:
        self.frames, self.actions = frames, actions

    def __len__(self) -> int:
        return len(self.frames) - 3

    def __getitem__(self, t: int) -> tuple[np.ndarray, int]:
        return self.frames[t : t + 4].astype(np.float32) / 255, self.actions[t + 3]


def plain_loop(stacks: Stacks, device: str, batch_size: int, updates: int) -> float:
    convs = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)]
    layers = [
        each
        for layer in [*convs, nn.Sequential(nn.Flatten(), nn.Linear(3136, 512))]
        for each in (layer, nn.ReLU())
    ]
    network = nn.Sequential(*layers, nn.Linear(512, 6)).to(device)
    optimizer = torch.optim.Adam(network.parameters())
    loader = torch.utils.data.DataLoader(
        stacks, batch_size, shuffle=True, num_workers=4, pin_memory=device == "cuda"
    )
    for update, (obs, actions) in zip(range(updates + 2), loader, strict=False):
        loss = nn.functional.cross_entropy(network(obs.to(device)), actions.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update == 1:
            loss.item()
            start = timing.now()
    loss.item()
    return timing.result(batch_size * (update - 1), start)["rate"]


def measure(
    device: str = "cuda", steps: int = 200_000, batch_size: int = 1024, updates: int = 150
) -> timing.Result:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("The gpu mode needs a CUDA device.")
    # What the pixels are does not matter to the time of a gather or a convolution.
    rng = np.random.default_rng(0)
    frames, actions = (
        rng.integers(256, size=(steps, 84, 84), dtype=np.uint8),
        rng.integers(6, size=steps),
    )
    data, records = orl.from_arrays(frames, actions, truncated=np.arange(steps) % 2000 == 1999), []
    with tempfile.TemporaryDirectory() as out:
        settings = {"steps": 2 * updates, "log_every": updates, "device": device, "progress": False}
        orl.train(
            orl.BC(batch_size=batch_size),
            data,
            connectors=STACKS,
            out=out,
            callback=records.append,
            **settings,
        )
    learner, batch = learner_and_batch(data, device, batch_size)

    def bare_updates() -> None:
        for _ in range(updates):
            learner.update(batch)
        learner.take_metrics()

    ours, bare = records[-1], timing.repeat(bare_updates, updates * batch_size)["rate"]
    plain = plain_loop(Stacks(frames, actions), device, batch_size, updates)
    return {
        "samples_per_s": {"ours": ours["samples_per_s"], "bare": bare, "dataloader": plain},
        "data_wait_share": ours["data_wait_share"],
        "ratios": {
            "gpu_bare": ours["samples_per_s"] / bare,
            "gpu_dataloader": ours["samples_per_s"] / plain,
        },
    }
