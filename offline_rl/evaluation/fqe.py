"""Fitted Q evaluation (Le et al. 2019), over the horizon that the log covers."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.core import columns as cols
from offline_rl.core.progress import Progress
from offline_rl.core.specs import Array
from offline_rl.evaluation.ensemble import BATCH, Ensemble, in_batches
from offline_rl.evaluation.intervals import Sample
from offline_rl.evaluation.transitions import Choices, Transitions
from offline_rl.models.networks import TargetNetwork

# Makes the time that is left about as prominent as the standardised features.
_TIME_SCALE = 3


def updates_needed(data: Transitions) -> int:
    """The fewest updates for this horizon. Each carries rewards back by a fraction of a step."""
    return math.ceil(20 * data.horizon.steps)


def usual_updates(data: Transitions) -> int:
    """Enough for the horizon, and for a few passes over all but the largest data."""
    for_the_data = min(10_000, 5 * data.steps // BATCH)
    return max(200, for_the_data, min(20_000, 2 * updates_needed(data)))


class FittedQ:
    """An ensemble of critics for the policy that made these choices. It is fitted when made."""

    def __init__(self, data: Transitions, choices: Choices, updates: int, bar: Progress) -> None:
        self._data = data
        self._choices = choices
        self._time = torch.from_numpy(_TIME_SCALE * data.horizon.share_lost()[data.t]).float()
        self._rewards = torch.from_numpy(data.rewards).float()
        self._discounts = torch.from_numpy(data.discounts).float()

        # The networks give values in units of `_scale`, and so do the bounds on them.
        reward_rms = max(1e-9, float(np.sqrt(np.mean(data.rewards**2))))
        self._scale = reward_rms * math.sqrt(data.horizon.steps)
        self._low = min(0, data.rewards.min()) * data.horizon.most_steps / self._scale
        self._high = max(0, data.rewards.max()) * data.horizon.most_steps / self._scale

        inputs = data.features.shape[1] + 1 + choices.logged.shape[1]
        logged_value = data.logged().returns.mean() / self._scale
        self._networks = Ensemble(inputs, 1, start_at=float(logged_value))
        with torch.enable_grad():
            self._fit(updates, bar)

    def sample(self) -> Sample:
        """Each member's mean value of the first states."""
        first_steps = torch.from_numpy(cols.offsets_of(self._data.lengths)[:-1])
        values = in_batches(self._state_values, first_steps)
        return Sample(self._data.halves.means(values), are_refits=True)

    def per_step(self) -> tuple[Array, Array]:
        """The value of each logged action and of its state, by critics that did not fit them."""
        held_out_mean = self._data.halves.held_out_mean

        def both(steps: Tensor) -> Tensor:
            q = self._bounded_q(self._networks, steps, self._choices.logged[steps])
            v = self._state_values(steps)
            return torch.stack([held_out_mean(q * self._scale, steps), held_out_mean(v, steps)])

        q, v = in_batches(both, torch.arange(self._data.steps))
        return q, v

    def _fit(self, updates: int, bar: Progress) -> None:
        data = self._data
        # A short fit needs faster targets, to carry rewards back over the whole horizon.
        target_rate = max(0.02, min(1, 8 * data.horizon.steps / updates))
        targets = TargetNetwork(self._networks, target_rate)
        draw = data.halves.sampler()
        for update in range(updates):
            steps = draw()
            with torch.no_grad():
                td_targets = self._td_targets(targets, steps, update)
            targets.follow()
            q = self._q(self._networks, steps, self._choices.logged[steps])
            self._networks.learn((q - td_targets).square().mean(), update / updates)
            bar.advance(1)

    def _td_targets(self, targets: nn.Module, steps: Tensor, update: int) -> Tensor:
        drawn = self._choices.drawn
        # An episode's last step has a discount of 0, so any step may stand for its next.
        next_steps = (steps + 1).clamp(max=len(drawn) - 1)
        next_q = self._bounded_q(targets, next_steps, drawn[next_steps, update % drawn.shape[1]])
        return self._rewards[steps] / self._scale + self._discounts[steps] * next_q

    def _q(self, networks: nn.Module, steps: Tensor, actions: Tensor) -> Tensor:
        inputs = [self._data.features[steps], self._time[steps, None], actions]
        q: Tensor = networks(torch.cat(inputs, -1))
        return q[..., 0]

    def _bounded_q(self, networks: nn.Module, steps: Tensor, actions: Tensor) -> Tensor:
        return self._q(networks, steps, actions).clamp(self._low, self._high)

    def _state_values(self, steps: Tensor) -> Tensor:
        """`[members, steps]`, in the rewards' units: the mean over the policy's actions."""
        drawn = self._choices.drawn[steps].unbind(1)
        values = [self._bounded_q(self._networks, steps, actions) for actions in drawn]
        return torch.stack(values).mean(0) * self._scale
