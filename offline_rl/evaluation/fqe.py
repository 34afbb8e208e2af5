"""Fitted Q evaluation (Le et al. 2019), with bootstrap replicas as extra outputs of one network."""

import copy
import dataclasses
import math

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.core import columns as cols
from offline_rl.core.specs import Array
from offline_rl.evaluation.estimators import Estimate
from offline_rl.models.dense import dense

_REPLICAS, _BATCH, _HIDDEN = 20, 256, (128, 128)


@dataclasses.dataclass(frozen=True)
class Transitions:
    """`features` and `candidates` have a row for each observation, and the others for each step."""

    features: Tensor
    # `[rows, K, A]`: encoded actions drawn from the policy.
    candidates: Tensor
    rows: Tensor
    actions: Tensor
    rewards: Tensor
    # Zero after a termination, and NaN where the next observation is unknown.
    discounts: Tensor
    lengths: Array


class FittedQ:
    def __init__(self, data: Transitions, gamma: float, updates: int) -> None:
        self._data = data
        centre, spread = data.features.mean(0), data.features.std(0, correction=0)
        self._features = (data.features - centre) / torch.where(spread > 1e-6, spread, 1)
        all_terminate = data.discounts.eq(0).sum() == len(data.lengths)
        horizon = min(1 / max(1 - gamma, 1e-9), float(data.lengths.max()) if all_terminate else 1e4)
        # Each update carries the rewards back by a fraction of a step.
        self.updates_needed = math.ceil(20 * horizon)
        reward_size = float(data.rewards.square().mean().sqrt().clamp(min=1e-9))
        self._scale = reward_size * math.sqrt(horizon)
        bounds = data.rewards.min().clamp(max=0), data.rewards.max().clamp(min=0)
        self._low, self._high = (float(b) / max(1 - gamma, 1e-4) / self._scale for b in bounds)
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.manual_seed(0)
            # Output 0 counts every episode once. The others count them by Poisson draws.
            self._counts = torch.poisson(torch.ones(len(data.lengths), 1 + _REPLICAS))
            self._counts[:, 0] = 1
            width = data.features.shape[1] + data.actions.shape[1]
            self._network = dense(width, _HIDDEN).append(nn.Linear(_HIDDEN[-1], 1 + _REPLICAS))
            self._fit(updates, rate=min(1, 8 * horizon / updates))

    def _q(self, network: nn.Module, rows: Tensor, actions: Tensor) -> Tensor:
        return network(torch.cat([self._features[rows], actions], 1))

    def _fit(self, updates: int, rate: float) -> None:
        data, target = self._data, copy.deepcopy(self._network)
        episode = torch.from_numpy(np.repeat(np.arange(len(data.lengths)), data.lengths))
        usable = (~data.discounts.isnan()).nonzero()[:, 0]
        optimizer = torch.optim.Adam(self._network.parameters(), fused=True)
        for update in range(updates):
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, 2 * (1 - update / updates))
            steps = usable[torch.randint(len(usable), (_BATCH,))]
            with torch.no_grad():
                after = (data.rows[steps] + 1).clamp(max=len(data.features) - 1)
                chosen = data.candidates[after, torch.randint(data.candidates.shape[1], (_BATCH,))]
                following = self._q(target, after, chosen).clamp(self._low, self._high)
                rewards = data.rewards[steps, None] / self._scale
                wanted = rewards + data.discounts[steps, None] * following
                torch._foreach_lerp_(
                    list(target.parameters()), list(self._network.parameters()), max(rate, 0.02)
                )
            error = self._q(self._network, data.rows[steps], data.actions[steps]) - wanted
            optimizer.zero_grad()
            (self._counts[episode[steps]] * error**2).mean().backward()
            optimizer.step()

    @torch.no_grad()
    def _values(self, rows: Tensor, actions: Tensor) -> Tensor:
        parts = zip(rows.split(4096), actions.split(4096), strict=True)
        values = torch.cat([self._q(self._network, *part) for part in parts])
        return values.clamp(self._low, self._high) * self._scale

    def _state_values(self, rows: Tensor) -> Tensor:
        candidates = self._data.candidates[rows].unbind(1)
        return sum((self._values(rows, a) for a in candidates), torch.zeros(())) / len(candidates)

    def per_step(self) -> tuple[Array, Array]:
        """The value of each logged action, and of its state under the policy."""
        q, v = (
            self._values(self._data.rows, self._data.actions),
            self._state_values(self._data.rows),
        )
        return q[:, 0].double().numpy(), v[:, 0].double().numpy()

    def estimate(self) -> Estimate:
        firsts = self._data.rows[cols.offsets_of(self._data.lengths)[:-1]]
        counted = self._counts.sum(0)
        values = ((self._state_values(firsts) * self._counts).sum(0) / counted)[counted > 0]
        value, margin = float(values[0]), 1.96 * float(values[1:].std())
        return {"value": value, "low": value - margin, "high": value + margin}
