"""A fitted stage: maps the range of each feature in the data to [0, 1]."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import offline_rl as orl
from offline_rl.connectors import Fitted


@dataclass(frozen=True)
class MinMax(Fitted):
    def summarise(self, obs: Tensor) -> dict[str, Tensor]:
        return {"low": obs.amin(0), "high": obs.amax(0)}

    def merge(self, left: dict[str, Tensor], right: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "low": left["low"].minimum(right["low"]),
            "high": left["high"].maximum(right["high"]),
        }

    def __call__(self, obs: Tensor, *, low: Tensor, high: Tensor) -> Tensor:
        return (obs - low) / torch.where(high > low, high - low, 1)


CONNECTORS = [MinMax()]


def sample_data() -> orl.Dataset:
    return orl.from_arrays(np.random.default_rng(0).normal(50, 9, (20, 3)), np.arange(20) % 2)


if __name__ == "__main__":
    print(next(orl.batches(sample_data(), connectors=CONNECTORS, batch_size=4)))
