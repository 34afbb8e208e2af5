"""`TrustRegion`: lets a policy climb a critic only as far as the logger's noise explored."""

import math

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import RunningMean, UpdateContext
from offline_rl.algorithms.scales import RunningSize
from offline_rl.models.base import Batch
from offline_rl.models.heads import DeterministicSettings
from offline_rl.models.networks import NetworkFactory, QNetwork, without_gradient

_LEAST_REACH = 1.5
_LEAST_NOISE = 1e-3
# The geometric mean of |x| for a standard normal x.
_TYPICAL_SIZE = 0.53


class TrustRegion(nn.Module):
    """It has a clone of the logger, whose errors are the logger's noise.

    Where the critic is linear, the policy's loss is lowest about as far from the clone as a
    logged action is: sqrt(size of the action) standard deviations, and at least 1.5. So on a log
    with no noise, the policy only clones.
    """

    def __init__(self, make: NetworkFactory) -> None:
        super().__init__()
        self.clone = make.policy(head=DeterministicSettings())
        self.log_noise = RunningMean(0.01)
        self.advantage = RunningSize()

    def forward(
        self, critic: QNetwork, batch: Batch, action: Tensor, step: UpdateContext
    ) -> dict[str, Tensor]:
        """The losses of the policy's `action`, which is scaled to [-1, 1], and of the clone.

        The clone's is named `error`.
        """
        logged = critic.actions.encode(batch["action"])
        action, cloned = _unsaturated(action), _unsaturated(self.clone(batch).encoded)
        errors = cloned - logged
        with torch.no_grad():
            # A geometric mean, since a clone's few large errors are its own and not noise.
            log_errors = (errors.abs() + _LEAST_NOISE).log().mean(-1)
            noise = self.log_noise(step.mean(log_errors)).exp() / _TYPICAL_SIZE
            q_logged, q_cloned = critic(batch, torch.stack([logged, cloned]), encoded=True)
            # What a move of one standard deviation is typically worth.
            misfit = (step.mean(errors.square().mean(-1)) + _LEAST_NOISE**2).sqrt()
            worth = self.advantage.of((q_logged - q_cloned) / misfit, step)
        q = without_gradient(critic, batch, action, encoded=True)
        distance = (action - logged).square().sum(-1)
        reach = max(_LEAST_REACH, math.sqrt(logged.shape[-1]))
        return {
            "policy_loss": distance / 2 - reach * noise * q / worth,
            "error": errors.square().sum(-1),
            "distance": distance,
            "logger_noise": noise,
        }


def _unsaturated(action: Tensor) -> Tensor:
    """The same tanh outputs, with gradients that do not vanish where one is at the wrong bound."""
    fixed = action.detach()
    return fixed + (action - fixed) / (1 - fixed**2 + 1e-3)
