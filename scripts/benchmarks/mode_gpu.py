"""Training on a GPU. It needs no peer and no Ray.

Pong-sized BC is set against the bare update and a plain DataLoader, and IQL with CUDA graphs
against IQL without.
"""

import sys
import tempfile
from typing import Any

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


def second_half(
    algorithm: orl.Algorithm, data: orl.Dataset, updates: int, device: str, **settings: Any
) -> dict[str, float]:
    """Makes `updates` to warm up, and gives the metrics of as many again."""
    records: list[dict[str, float]] = []
    settings |= {"steps": 2 * updates, "log_every": updates, "checkpoint_every": updates}
    with tempfile.TemporaryDirectory() as out:
        orl.train(
            algorithm,
            data,
            out=out,
            device=device,
            callback=records.append,
            progress=False,
            **settings,
        )
    return records[-1]


def iql_updates_per_s(device: str, updates: int, cuda_graphs: bool) -> float:
    """On data of HalfCheetah's shapes."""
    rng, steps = np.random.default_rng(0), 50_000
    obs, actions = rng.normal(size=(steps, 17)), rng.uniform(-1, 1, (steps, 6))
    ends = np.arange(steps) % 1000 == 999
    data = orl.from_arrays(obs, actions, rng.normal(size=steps), truncated=ends)
    metrics = second_half(orl.IQL(), data, updates, device, cuda_graphs=cuda_graphs)
    return metrics["samples_per_s"] / orl.IQL().batch_size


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
    data = orl.from_arrays(frames, actions, truncated=np.arange(steps) % 2000 == 1999)
    ours = second_half(orl.BC(batch_size=batch_size), data, updates, device, connectors=STACKS)
    learner, batch = learner_and_batch(data, device, batch_size)

    def bare_updates() -> None:
        for _ in range(updates):
            learner.update(batch)
        learner.take_metrics()

    bare = timing.repeat(bare_updates, updates * batch_size)["rate"]
    plain = plain_loop(Stacks(frames, actions), device, batch_size, updates)
    graphs, ordinary = (iql_updates_per_s(device, 10 * updates, each) for each in (True, False))
    return {
        "iql_updates_per_s": {"graphs": graphs, "ordinary": ordinary},
        "targets": {"gpu_bare": 0.9, "gpu_graphs": 3, "iql_updates_per_s": 1850},
        "samples_per_s": {"ours": ours["samples_per_s"], "bare": bare, "dataloader": plain},
        "data_wait_share": ours["data_wait_share"],
        "ratios": {
            "gpu_bare": ours["samples_per_s"] / bare,
            "gpu_dataloader": ours["samples_per_s"] / plain,
            "gpu_graphs": graphs / ordinary,
        },
    }
