"""`Behaviour`: a model of the behaviour policy (the logger), fitted to the log."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.core.progress import Progress
from offline_rl.core.specs import Array
from offline_rl.evaluation.ensemble import WIDTH, Halves, Layers, in_batches
from offline_rl.evaluation.log import NEVER_LOGGED, Log

_LEAST_STD = 0.01
# Discrete actions are numbered by frequency. All but this many commonest ones share one class.
_MOST_CHOICES = 256


class Behaviour:
    """A categorical over the discrete action, and a diagonal Gaussian over the continuous one.

    The constructor fits an ensemble. Each step's prediction is the average over the members that
    did not train on it.
    """

    def __init__(self, log: Log, halves: Halves, updates: int, bar: Progress) -> None:
        self._log = log
        self._halves = halves
        self._classes = min(log.choices, _MOST_CHOICES + 1)
        self._size = log.actions.amounts.shape[1]
        self._choices = torch.from_numpy(log.actions.choice).clamp(max=self._classes - 1)
        self._amounts = torch.from_numpy(log.actions.amounts)
        self._networks = Layers(log.inputs.shape[1], WIDTH, WIDTH, self._classes + 2 * self._size)
        halves.fit(self._networks, self._loss, updates, bar)

        predicted = in_batches(self._held_out, torch.arange(log.steps)).numpy()
        # `probabilities` is `[steps, classes]`. The others are `[steps, size]`.
        self.probabilities, self.mean, square = np.split(
            predicted, [self._classes, self._classes + self._size], 1
        )
        self.std = np.sqrt(np.maximum(square - self.mean**2, _LEAST_STD**2))

    def chance_of(self, choice: Array) -> Array:
        """`[steps]`: the probability of a choice at each step."""
        chance = self.probabilities[np.arange(len(choice)), choice.clip(0, self._classes - 1)]
        if self._log.choices > self._classes:
            is_rare = choice >= _MOST_CHOICES
            chance = np.where(is_rare, chance / (self._log.choices - _MOST_CHOICES), chance)
        return np.where(choice == NEVER_LOGGED, 0.0, chance)

    def log_density(self, amounts: Array, blur: Array | float = 0) -> Array:
        """`[steps]`: the log-density of continuous actions, adding `blur**2` to the variance."""
        variance = self.std**2 + np.square(blur)
        terms = (amounts - self.mean) ** 2 / variance + np.log(2 * math.pi * variance)
        return np.asarray(-0.5 * terms.sum(1, dtype=np.float64))

    def _predicted(self, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each member's log-probabilities, mean and standard deviation."""
        outputs = self._networks(self._log.inputs[steps])
        logits, mean, raw_std = outputs.split([self._classes, self._size, self._size], -1)
        return logits.log_softmax(-1), mean, _LEAST_STD + functional.softplus(raw_std)

    def _loss(self, steps: Tensor) -> Tensor:
        log_probs, mean, std = self._predicted(steps)
        of_choice = log_probs.gather(-1, self._choices[steps][..., None])[..., 0]
        of_amounts = 0.5 * ((self._amounts[steps] - mean) / std) ** 2 + std.log()
        return of_amounts.sum(-1) - of_choice

    def _held_out(self, steps: Tensor) -> Tensor:
        log_probs, mean, std = self._predicted(steps)
        moments = torch.cat([log_probs.exp(), mean, mean**2 + std**2], -1)
        return self._halves.held_out_mean(moments, steps)
