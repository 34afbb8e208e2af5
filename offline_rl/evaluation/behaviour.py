"""`BehaviourModel`: how likely the logging policy was to take an action, learned from the log."""

import copy
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.core.progress import Progress
from offline_rl.core.specs import Array
from offline_rl.evaluation.ensemble import BATCH, Ensemble, in_batches
from offline_rl.evaluation.transitions import Transitions
from offline_rl.models.actions import Actions

_CHECKS, _CHECKED_STEPS = 20, 2048
_LOWEST_LOG_STD = -4.0
# A choice is rare below this probability, or below a fifth of an even share if that is less.
_RARE = 0.02
# A continuous action is rare if it is less likely than all but this share of the logged ones.
_RARE_QUANTILE = 0.01


class BehaviourModel:
    """An ensemble that predicts the logged actions. It is fitted when made.

    Each step is judged by members that did not learn from it.
    """

    def __init__(self, data: Transitions, logged: Tensor, actions: Actions, progress: bool) -> None:
        self._data = data
        self.logged = logged
        self._components = actions.components
        # A mean and a spread, or a logit for each choice and one for those that the policy lacks.
        self._widths = [each.space.size * (each.choices + 1) for each in self._components]
        self._networks = Ensemble(data.features.shape[1], sum(self._widths))
        self._all_steps = torch.arange(len(logged))
        updates = int(np.clip(5 * data.steps // BATCH, 100, 3000))
        with (
            torch.enable_grad(),
            Progress("Fitting the behaviour", "update", updates, progress) as bar,
        ):
            self._fit(updates, bar)
        self.logged_log_probs = self._held_out_log_probs(logged, self._all_steps)

    def is_rare(self, encoded: Tensor) -> Array:
        """Whether the log seldom has each step's action in such a state."""
        log_probs = self._held_out_log_probs(encoded, self._all_steps)
        if not all(each.space.discrete for each in self._components):
            return np.asarray(log_probs < np.quantile(self.logged_log_probs, _RARE_QUANTILE))
        even_share = math.prod(each.choices**-each.space.size for each in self._components)
        return np.asarray(np.exp(log_probs) < min(_RARE, even_share / 5))

    def _fit(self, updates: int, bar: Progress) -> None:
        """Keeps the weights that were best on held-out steps, as overconfidence ruins a ratio."""
        draw = self._data.halves.sampler()
        checked = self._all_steps[:: math.ceil(len(self.logged) / _CHECKED_STEPS)]
        best_fit, best_weights = -math.inf, self._networks.state_dict()
        for update in range(updates):
            steps = draw()
            self._networks.learn(-self._log_probs(self.logged, steps).mean(), update / updates)
            bar.advance(1)
            if update % (updates // _CHECKS) == 0 or update == updates - 1:
                fit = self._held_out_log_probs(self.logged, checked).mean()
                if fit > best_fit:
                    best_fit, best_weights = fit, copy.deepcopy(self._networks.state_dict())
        self._networks.load_state_dict(best_weights)

    def _held_out_log_probs(self, encoded: Tensor, steps: Tensor) -> Array:
        def of_batch(batch: Tensor) -> Tensor:
            probabilities = self._log_probs(encoded, batch).double().exp()
            return self._data.halves.held_out_mean(probabilities, batch).clamp(min=1e-300).log()

        return in_batches(of_batch, steps)

    def _log_probs(self, encoded: Tensor, steps: Tensor) -> Tensor:
        """Each member's log-probability of these steps' encoded actions."""
        outputs = self._networks(self._data.features[steps])
        by_component = outputs.split(self._widths, -1)
        parts = encoded[steps].split([each.width for each in self._components], -1)
        total = torch.zeros(())
        for component, part, own in zip(self._components, parts, by_component, strict=True):
            own = own.unflatten(-1, (component.space.size, -1))
            if component.space.discrete:
                one_hot = part.unflatten(-1, (component.space.size, -1))
                one_hot = torch.cat([one_hot, 1 - one_hot.sum(-1, keepdim=True)], -1)
                total = total + (one_hot * own.log_softmax(-1)).sum((-2, -1))
            else:
                log_std = _LOWEST_LOG_STD + functional.softplus(own[..., 1] + 3)
                error = (part - own[..., 0]) / log_std.exp()
                total = total - (0.5 * error**2 + log_std + 0.5 * math.log(2 * math.pi)).sum(-1)
        return total
