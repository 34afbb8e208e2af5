"""`Ensemble`: small networks that each learn from a random half of the episodes.

They differ by the luck of the data and by that of the fit, so their spread shows both. And each
episode has members that never saw it, whose predictions for it are not overfitted.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.core.specs import Array
from offline_rl.models.adam import Adam

MEMBERS = 8
BATCH = 128
_FEWEST_TO_HALVE = 10
_ROWS_AT_ONCE = 2048
_LR = 3e-3


class Halves:
    """Which members learn from which episodes. It follows from the number of episodes alone."""

    def __init__(self, lengths: Array) -> None:
        halved = np.tile(np.arange(MEMBERS) % 2 == 0, (len(lengths), 1))
        shuffled = np.random.default_rng(0).permuted(halved, axis=1)
        self._is_halved = len(lengths) >= _FEWEST_TO_HALVE and shuffled.any(0).all()
        # `[MEMBERS, episodes]`. With too few episodes to halve, every member learns from all.
        self.learns: Array = shuffled.T if self._is_halved else np.ones_like(shuffled.T)
        self._episode_of_step = np.repeat(np.arange(len(lengths)), lengths)

    def means(self, values: Array) -> Array:
        """Each member's mean over its own episodes. The last axis is that of the episodes."""
        return np.asarray((values * self.learns).sum(1) / self.learns.sum(1))

    def held_out_mean(self, values: Tensor, steps: Tensor) -> Tensor:
        """Averages `[MEMBERS, steps]` over the members that did not learn from each step."""
        learns = torch.from_numpy(self.learns[:, self._episode_of_step[steps.numpy()]])
        counts = ~learns if self._is_halved else learns
        return (values * counts).sum(0) / counts.sum(0)

    def sampler(self) -> Callable[[], Tensor]:
        """A function that draws `[MEMBERS, BATCH]` steps, for each member from its own episodes."""
        generator = torch.Generator().manual_seed(0)
        pools = [np.flatnonzero(learns[self._episode_of_step]) for learns in self.learns]
        steps = torch.from_numpy(np.concatenate(pools))
        sizes = torch.tensor([len(pool) for pool in pools])[:, None]
        starts = sizes.cumsum(0) - sizes

        def draw() -> Tensor:
            offsets = torch.randint(2**62, (MEMBERS, BATCH), generator=generator) % sizes
            return steps[starts + offsets]

        return draw


class Ensemble(nn.Module):
    """Maps `[MEMBERS, N, inputs]`, or one `[N, inputs]` for all, to `[MEMBERS, N, outputs]`."""

    def __init__(self, inputs: int, outputs: int, start_at: float = 0) -> None:
        super().__init__()
        width = 64 if inputs <= 20 else 128
        generator = torch.Generator().manual_seed(0)
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for before, after in itertools.pairwise([inputs, width, width, outputs]):
            uniform = torch.rand(MEMBERS, before + 1, after, generator=generator)
            initial = (2 * uniform - 1) / before**0.5
            self.weights.append(initial[:, 1:].clone())
            self.biases.append(initial[:, :1].clone())
        self.biases[-1].data += start_at
        self._layers = list(zip(self.weights, self.biases, strict=True))
        self._optimizer = Adam("", self)

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs.expand(MEMBERS, -1, -1)
        for weight, bias in self._layers[:-1]:
            features = torch.baddbmm(bias, features, weight).relu_()
        weight, bias = self._layers[-1]
        return torch.baddbmm(bias, features, weight)

    def learn(self, loss: Tensor, progress: float) -> None:
        """One step. In the second half of the fit, the learning rate falls to 0."""
        loss.backward()
        with torch.no_grad():
            self._optimizer.step(_LR * min(1, 2 * (1 - progress)), weight_decay=0, grad_clip=None)


@torch.no_grad()
def in_batches(function: Callable[[Tensor], Tensor], indices: Tensor) -> Array:
    """`function` of a few of the indices at a time, joined along the last axis."""
    return torch.cat([function(part) for part in indices.split(_ROWS_AT_ONCE)], -1).double().numpy()


def standardised(features: Tensor) -> Tensor:
    std = features.std(0, correction=0)
    return (features - features.mean(0)).div_(torch.where(std > 1e-6, std, 1))
