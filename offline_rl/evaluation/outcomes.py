"""`Outcomes`: networks that learn from the log what follows a state and an action.

Fitted Q takes two things from them: features in which values are nearly linear, and the predicted
change in a step's reward and next state under a slightly different action.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.core.progress import Progress
from offline_rl.core.specs import Array
from offline_rl.evaluation.ensemble import WIDTH, Halves, Layers, in_batches
from offline_rl.evaluation.log import Actions, Log, standardised

# Discounted sums of future rewards, and of terminations, are predicted for each of these.
_DISCOUNTS = np.array([0.7, 0.9, 0.97, 0.99])
# Only this many of the commonest discrete actions get a one-hot input.
_MOST_CHOICES = 64
_MOST_EFFECTS = 8
_ROWS_FOR_AXES = 20_000


class Outcomes(nn.Module):
    """Two ensembles, which are fitted when this is made.

    One predicts sums of later rewards from the state. The other predicts the reward and the
    change of state from the state and the action.
    """

    def __init__(self, log: Log, halves: Halves, updates: int, bar: Progress) -> None:
        super().__init__()
        self._log = log
        self._actions = self._encoded(log.actions)
        is_end = log.is_last & ~log.is_cut
        sums = [log.to_go(each, _DISCOUNTS) for each in (log.rewards, is_end)]
        self._sums = torch.from_numpy(standardised(np.column_stack([log.rewards, *sums])))

        self._goes_on = torch.from_numpy(~log.is_last)[:, None]
        changes = (np.roll(log.states, -1, 0) - log.states) * ~log.is_last[:, None]
        effects = standardised(np.column_stack([log.rewards, changes]))
        # Scaled by the mean absolute value, which outliers affect less than the standard deviation.
        self._effects = torch.from_numpy(effects / np.maximum(np.abs(effects).mean(0), 1e-3))

        inputs = log.inputs.shape[1]
        self._sums_trunk = Layers(inputs, WIDTH, WIDTH, seed=1)
        self._sums_head = Layers(WIDTH, self._sums.shape[1], seed=2)
        self._step_trunk = Layers(inputs, WIDTH, WIDTH, seed=3)
        self._step_head = Layers(WIDTH + self._actions.shape[1], WIDTH, effects.shape[1], seed=4)
        halves.fit(self, self._loss, updates, bar)

    def features(self, member: int, count: int) -> Tensor:
        """`[steps, 1 + count]`: a constant, and a whitened PCA of the inputs and hidden layers."""
        members = slice(member, member + 1)

        def hidden(inputs: Tensor) -> Tensor:
            trunks = (self._sums_trunk, self._step_trunk)
            layers = [functional.silu(trunk(inputs, members))[0] for trunk in trunks]
            return torch.cat([inputs, *layers], 1)

        inputs = self._log.inputs
        sample = hidden(inputs[:: 1 + len(inputs) // _ROWS_FOR_AXES])
        mean = sample.mean(0)
        axes = _main_axes(sample - mean, count)
        features = in_batches(lambda rows: (hidden(rows) - mean) @ axes, inputs)
        return functional.pad(features.double(), (1, 0), value=1)

    def action_effects(self, member: int, draws: list[Actions], steps: Array) -> Tensor:
        """`[steps, K]`: the predicted outcome of the logged action, minus that of the `draws`.

        The columns are the difference in reward, and the principal components of that in the next
        state. There are none if the policy always draws the logged action at these steps.
        """
        members = slice(member, member + 1)
        inputs, logged = self._log.inputs[steps], self._actions[steps]
        own = [self._encoded(each.take(steps)) for each in draws]
        if all(torch.allclose(each, logged, atol=1e-4) for each in own):
            return torch.zeros(len(steps), 0, dtype=torch.float64)

        def of_batch(rows: Tensor) -> Tensor:
            hidden = functional.silu(self._step_trunk(inputs[rows], members))[0]
            as_logged, *as_drawn = (
                self._step_head(torch.cat([hidden, actions[rows]], 1), members)[0]
                for actions in (logged, *own)
            )
            return as_logged - torch.stack(as_drawn).mean(0)

        on_reward, on_state = in_batches(of_batch, torch.arange(len(steps))).tensor_split([1], 1)
        parts = [on_reward @ _main_axes(on_reward, 1)]
        if self._goes_on.any():
            parts.append(on_state @ _main_axes(on_state, _MOST_EFFECTS))
        return torch.cat(parts, 1).double()

    def _encoded(self, actions: Actions) -> Tensor:
        one_hot = actions.choice[:, None] == np.arange(min(self._log.choices, _MOST_CHOICES))
        return torch.from_numpy(np.hstack([one_hot, actions.amounts], dtype=np.float32))

    def _loss(self, steps: Tensor) -> Tensor:
        inputs = self._log.inputs[steps]
        sums = self._sums_head(functional.silu(self._sums_trunk(inputs)))
        of_sums = functional.huber_loss(sums, self._sums[steps], reduction="none")
        hidden = functional.silu(self._step_trunk(inputs))
        effects = self._step_head(torch.cat([hidden, self._actions[steps]], -1))
        errors = functional.huber_loss(effects, self._effects[steps], reduction="none")
        of_changes = errors[..., 1:] * self._goes_on[steps]
        return of_sums.mean(-1) + errors[..., 0] + of_changes.mean(-1)


def _main_axes(rows: Tensor, count: int) -> Tensor:
    """`[width, up to count]`: projects the rows onto their principal components, whitened."""
    squares, axes = torch.linalg.eigh((rows.T @ rows).double() / len(rows))
    is_real = squares > 1e-6 * squares[-1].clamp(min=1e-4)
    scaled: Tensor = axes[:, is_real] / squares[is_real].sqrt()
    return scaled.flip(1)[:, :count].float()
