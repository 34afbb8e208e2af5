"""A target: potential-based shaping (Ng et al. 1999), which rewards getting nearer the origin."""

from dataclasses import dataclass

import torch

import offline_rl as orl
from offline_rl.connectors import Target


@dataclass(frozen=True)
class ShapeReward(Target):
    gamma: float = 0.99
    reads = ("reward", "obs")

    def __call__(
        self, reward: torch.Tensor, obs: torch.Tensor, *, terminated: bool
    ) -> torch.Tensor:
        potential = -obs.norm(dim=1)
        # After a termination the potential is 0. A missing final observation repeats the last.
        final = potential[-1:] * (not terminated)
        following = torch.cat([potential[1 : len(reward)], final])
        return reward + self.gamma * following - potential[: len(reward)]


CONNECTORS = [ShapeReward()]


def sample_data() -> orl.Dataset:
    return orl.from_arrays([[3.0], [2.0], [1.0]], [0, 1, 0], [0, 0, 1], terminated=[0, 0, 1])


if __name__ == "__main__":
    print(next(orl.batches(sample_data(), connectors=CONNECTORS)))
