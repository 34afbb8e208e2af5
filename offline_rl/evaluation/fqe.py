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
from offline_rl.models.dense import Dense

_REPLICAS = 20
_BATCH = 256
_HIDDEN = (128, 128)
_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Transitions:
    """Logged episodes laid end to end, as the critic sees them."""

    # `[observations, F]`.
    features: Tensor
    # `[observations, K, A]`: encoded actions drawn from the policy.
    candidates: Tensor
    # `[steps]`: the index of each step's observation.
    rows: Tensor
    # `[steps, A]`: the logged actions, encoded.
    actions: Tensor
    # `[steps]`.
    rewards: Tensor
    # `[steps]`: zero after a termination, and NaN where the next observation is unknown.
    discounts: Tensor
    # `[episodes]`.
    lengths: Array


class FittedQ:
    """A critic of the policy that drew `data.candidates`. It is fitted on construction."""

    def __init__(self, data: Transitions, gamma: float, updates: int) -> None:
        self._data = data
        self._features = _standardised(data.features)
        horizon = _horizon(data, gamma)
        # Each update carries the rewards back by a fraction of a step.
        self.updates_needed = math.ceil(20 * horizon)

        # The network gives values in units of `_scale`, and so do the bounds on them.
        reward_rms = float(data.rewards.square().mean().sqrt().clamp(min=1e-9))
        self._scale = reward_rms * math.sqrt(horizon)
        lowest_reward = float(data.rewards.min().clamp(max=0))
        highest_reward = float(data.rewards.max().clamp(min=0))
        self._low = lowest_reward / max(1 - gamma, 1e-4) / self._scale
        self._high = highest_reward / max(1 - gamma, 1e-4) / self._scale

        with torch.random.fork_rng([]), torch.enable_grad():
            torch.manual_seed(0)
            # Output 0 counts every episode once. The others count them by Poisson draws.
            self._counts = torch.poisson(torch.ones(len(data.lengths), 1 + _REPLICAS))
            self._counts[:, 0] = 1
            width = data.features.shape[1] + data.actions.shape[1]
            self._network = Dense(width, _HIDDEN, 1 + _REPLICAS)
            target_rate = max(0.02, min(1, 8 * horizon / updates))
            self._fit(updates, target_rate)

    def per_step(self) -> tuple[Array, Array]:
        """The value of each logged action, and of its state under the policy."""
        q = self._action_values(self._data.rows, self._data.actions)
        v = self._state_values(self._data.rows)
        return q[:, 0].double().numpy(), v[:, 0].double().numpy()

    def estimate(self) -> Estimate:
        """The mean value of the first states, with an interval from the replicas' spread."""
        first_steps = cols.offsets_of(self._data.lengths)[:-1]
        first_values = self._state_values(self._data.rows[first_steps])
        episodes_counted = self._counts.sum(0)
        means = (first_values * self._counts).sum(0) / episodes_counted
        means = means[episodes_counted > 0]
        value = float(means[0])
        margin = 1.96 * float(means[1:].std())
        return {"value": value, "low": value - margin, "high": value + margin}

    def _fit(self, updates: int, target_rate: float) -> None:
        data = self._data
        target_network = copy.deepcopy(self._network)
        episode_of_step = torch.from_numpy(np.repeat(np.arange(len(data.lengths)), data.lengths))
        usable_steps = (~data.discounts.isnan()).nonzero()[:, 0]
        optimizer = torch.optim.Adam(self._network.parameters(), fused=True)
        for update in range(updates):
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, 2 * (1 - update / updates))
            steps = usable_steps[torch.randint(len(usable_steps), (_BATCH,))]
            with torch.no_grad():
                targets = self._td_targets(target_network, steps)
                torch._foreach_lerp_(
                    list(target_network.parameters()), list(self._network.parameters()), target_rate
                )
            errors = self._q(self._network, data.rows[steps], data.actions[steps]) - targets
            loss = (self._counts[episode_of_step[steps]] * errors**2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def _td_targets(self, target_network: nn.Module, steps: Tensor) -> Tensor:
        data = self._data
        next_rows = (data.rows[steps] + 1).clamp(max=len(data.features) - 1)
        drawn = torch.randint(data.candidates.shape[1], (len(steps),))
        next_actions = data.candidates[next_rows, drawn]
        next_q = self._q(target_network, next_rows, next_actions).clamp(self._low, self._high)
        rewards = data.rewards[steps, None] / self._scale
        return rewards + data.discounts[steps, None] * next_q

    def _q(self, network: nn.Module, rows: Tensor, actions: Tensor) -> Tensor:
        return network(torch.cat([self._features[rows], actions], 1))

    @torch.no_grad()
    def _action_values(self, rows: Tensor, actions: Tensor) -> Tensor:
        """`[rows, 1 + replicas]`, in the rewards' units."""
        batches = zip(rows.split(_ROWS_AT_ONCE), actions.split(_ROWS_AT_ONCE), strict=True)
        values = torch.cat([self._q(self._network, *batch) for batch in batches])
        return values.clamp(self._low, self._high) * self._scale

    def _state_values(self, rows: Tensor) -> Tensor:
        """The mean of `_action_values` over the actions drawn from the policy."""
        candidates = self._data.candidates[rows].unbind(1)
        total = torch.zeros(())
        for actions in candidates:
            total = total + self._action_values(rows, actions)
        return total / len(candidates)


def _standardised(features: Tensor) -> Tensor:
    std = features.std(0, correction=0)
    return (features - features.mean(0)) / torch.where(std > 1e-6, std, 1)


def _horizon(data: Transitions, gamma: float) -> float:
    """About how many steps of reward make up a value."""
    all_terminate = data.discounts.eq(0).sum() == len(data.lengths)
    longest_episode = float(data.lengths.max()) if all_terminate else 1e4
    return min(1 / max(1 - gamma, 1e-9), longest_episode)
