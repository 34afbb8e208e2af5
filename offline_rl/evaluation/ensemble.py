"""Ensembles of small networks, each of which learns from a random half of the episodes.

Members differ in their data and their initial weights, so their spread reflects both sources of
error. Each episode is held out from half of the members, which predict it out of sample.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.core.progress import Progress
from offline_rl.evaluation.log import Log
from offline_rl.models.adam import Adam

MEMBERS = 8
WIDTH = 64
_BATCH = 128
_ROWS_AT_ONCE = 4096
_LR = 1e-2
_CHECKS, _CHECKED_STEPS = 10, 1024


def usual_updates(log: Log) -> int:
    """The default number of updates: six epochs, but at least 300 and at most 2,000."""
    return int(np.clip(6 * log.steps // _BATCH, 300, 2000))


class Layers(nn.Module):
    """An MLP for each member. It maps `[MEMBERS, N, inputs]`, or one `[N, inputs]` for all."""

    def __init__(self, *widths: int, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for before, after in itertools.pairwise(widths):
            uniform = torch.rand(MEMBERS, before + 1, after, generator=generator)
            initial = (2 * uniform - 1) / before**0.5
            self.weights.append(initial[:, 1:].clone())
            self.biases.append(initial[:, :1].clone())
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, inputs: Tensor, members: slice = slice(None)) -> Tensor:
        """`[members, N, outputs]`."""
        features = inputs.expand(len(range(MEMBERS)[members]), -1, -1)
        for number, (weight, bias) in enumerate(self._layers):
            if number:
                features = functional.silu(features)
            if members != slice(None):
                weight, bias = weight[members], bias[members]
            features = torch.baddbmm(bias, features, weight)
        return features


class Halves:
    """Splits the episodes at random, so that each is trained on by half of the members."""

    def __init__(self, log: Log) -> None:
        rng = np.random.default_rng(0)
        is_first = np.array([rng.permutation(log.episodes) % 2 == 0 for _ in range(MEMBERS // 2)])
        # `[MEMBERS, steps]`.
        self._learns = torch.from_numpy(np.concatenate([is_first, ~is_first])[:, log.episode])

    def held_out_mean(self, values: Tensor, steps: Tensor) -> Tensor:
        """Averages `[MEMBERS, steps, X]` over the members that did not learn from each step."""
        return (values * ~self._learns[:, steps, None]).sum(0) / (MEMBERS // 2)

    def fit(
        self, networks: nn.Module, loss: Callable[[Tensor], Tensor], updates: int, bar: Progress
    ) -> None:
        """Minimises `loss`, which maps `[MEMBERS, N]` step indices to `[MEMBERS, N]` losses.

        Each member ends with the weights that did best on its held-out steps.
        """
        generator = torch.Generator().manual_seed(0)
        draw = _sampler(self._learns, generator)
        checked = _sampler(~self._learns, generator)(_CHECKED_STEPS)
        optimizer = Adam("", networks)
        best_losses = torch.full((MEMBERS,), math.inf)
        best_weights = [weight.detach().clone() for weight in networks.parameters()]
        for update in range(updates):
            with torch.enable_grad():
                loss(draw(_BATCH)).mean().backward()
            optimizer.step(_LR * min(1, 2 * (1 - update / updates)), weight_decay=0, grad_clip=1)
            bar.advance(1)
            if (updates - 1 - update) % math.ceil(updates / _CHECKS) == 0:
                losses = loss(checked).mean(1)
                is_best = losses < best_losses
                best_losses[is_best] = losses[is_best]
                for best, weight in zip(best_weights, networks.parameters(), strict=True):
                    best[is_best] = weight[is_best]
        for best, weight in zip(best_weights, networks.parameters(), strict=True):
            weight.copy_(best)


def _sampler(is_own: Tensor, generator: torch.Generator) -> Callable[[int], Tensor]:
    """A function that draws `[MEMBERS, count]` step indices, where `is_own[member]` is true."""
    steps = is_own.nonzero()[:, 1]
    sizes = is_own.sum(1, keepdim=True)
    starts = sizes.cumsum(0) - sizes

    def draw(count: int) -> Tensor:
        return steps[starts + torch.randint(2**62, (MEMBERS, count), generator=generator) % sizes]

    return draw


def in_batches(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Applies `function` to the rows in batches, and concatenates the results."""
    return torch.cat([function(part) for part in rows.split(_ROWS_AT_ONCE)])
