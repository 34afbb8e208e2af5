"""Fitted Q evaluation (Le et al. 2019) with linear features, solved in closed form.

It regresses the reward and the next state's features on a state's features, over the logged steps
that act as the policy would. That gives a linear model of the policy's own episodes, and so their
value. The estimate is a weighted sum of logged rewards, whose weights show which steps it uses
(Duan and Wang 2020).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl.core.specs import Array
from offline_rl.evaluation.horizon import Horizon
from offline_rl.evaluation.log import Actions, Log
from offline_rl.evaluation.outcomes import Outcomes
from offline_rl.kernels.traces import accumulate

# The number of features for each member of the ensemble. Few underfit and many overfit, so the
# members' spread shows how much the choice matters.
_FEATURES = (20, 24, 32, 40, 48, 56, 64, 80)
_STEPS_A_FEATURE = 20
_RIDGE = 1e-3
# The lambda of LSTD(lambda): while the log acts as the policy would, its later rewards count too.
_TRACE_DECAY = 0.9
# How many times the regressions are reweighted, and the weight of a state that is never visited.
_REWEIGHTINGS, _LEAST_WEIGHT = 3, 0.05
# The occupancy is not followed further once it falls below this share of the first stage's.
_OVER = 1e-3


class Fit(NamedTuple):
    """One member's fitted Q for one policy. Its arrays have a row for each step, unless noted."""

    # For each episode: the value of its first state, and its share of the estimate's error.
    first_values: Array
    influence: Array
    # The weight of each step's reward in the value. They sum to the policy's episode length.
    weights: Array
    td_errors: Array
    # How often the policy visits states like each step's, whatever action was logged there.
    visits: Array

    @property
    def value(self) -> float:
        return float(self.first_values.mean())


def median_length(fits: Sequence[Fit]) -> float:
    """The members' median estimate of the policy's discounted episode length."""
    return float(np.median([fit.weights.sum() for fit in fits]))


class Likeness(NamedTuple):
    """Two `[steps]` arrays that say how well each logged action matches a policy's."""

    # From 0 to 1: how near the logged action is to the policy's.
    matches: Array
    # Importance ratios, which divide by the logger's probability of a match in that state.
    ratios: Array


class _Model(NamedTuple):
    """Two regressions on the N steps that are used, with F features and K action effects."""

    # `[F + K, F + K]`: each turns `traces.T @ targets` into coefficients.
    for_reward: Tensor
    for_next: Tensor
    # The coefficients of the reward, `[F + K]`, and of the next features, `[F + K, F]`.
    reward: Tensor
    next: Tensor


class FittedQ:
    """Solves for any policy's value, on the features of one member of the ensemble."""

    def __init__(self, log: Log, outcomes: Outcomes, horizon: Horizon, member: int) -> None:
        self._log = log
        self._outcomes = outcomes
        self._horizon = horizon
        self._member = member
        self._features = outcomes.features(member, _FEATURES[member])

    def of_logger(self) -> Fit:
        """The logger's fit. It has no traces, which would favour the commonest of mixed loggers."""
        likeness = Likeness(matches=np.zeros(self._log.steps), ratios=np.ones(self._log.steps))
        return self.of_policy(likeness, [self._log.actions], reweightings=0)

    def of_policy(
        self, likeness: Likeness, draws: list[Actions], reweightings: int = _REWEIGHTINGS
    ) -> Fit:
        log, horizon = self._log, self._horizon
        used = np.flatnonzero(likeness.ratios > 1e-4 * likeness.ratios.mean())
        ratios = torch.from_numpy(likeness.ratios[used])
        effective_steps = float(ratios.sum() ** 2 / ratios.square().sum())
        features = self._features[:, : 1 + int(effective_steps / _STEPS_A_FEATURE)]
        count = features.shape[1]

        # The effects of the logged action are regressors too, and are 0 for the policy's own.
        effects = self._outcomes.action_effects(self._member, draws, used)
        now = torch.cat([features[used], effects[:, :count]], 1)
        rewards = torch.from_numpy(log.rewards[used])
        discounts = torch.from_numpy(log.gamma * ~log.is_last[used])
        after = features[(used + 1) % log.steps] * discounts[:, None]
        follows = (np.diff(used, prepend=-2) == 1) & (log.t[used] > 0)
        decays = _TRACE_DECAY * log.gamma * likeness.matches[used] * follows
        is_followed = torch.from_numpy(~log.is_cut[used])
        firsts = features[log.t == 0]

        # A linear model is most accurate where its regression has most weight. So it is refitted,
        # with more weight on the states that the policy visits according to the earlier fits.
        emphasis = torch.ones(log.steps, dtype=torch.float64)
        visits = torch.zeros_like(emphasis)
        traces = torch.empty_like(now)
        for number in range(1 + (reweightings if horizon.steps > 1 else 0)):
            if number:
                emphasis = _LEAST_WEIGHT + visits / number
            step_weights = ratios * emphasis[used] / (ratios * emphasis[used]).mean()
            weighted = torch.mul(now, step_weights[:, None], out=traces)
            covariance = weighted[:, :count].T @ now[:, :count]
            # Eligibility traces, in place: traces[i] = weighted[i] + decays[i] * traces[i - 1].
            accumulate(traces.numpy(), decays)
            model = _regressed(now, traces, rewards, after, is_followed)
            occupancy = _occupancy(firsts.mean(0), model.next[:count], horizon)
            followed = torch.from_numpy(horizon.followed) * (occupancy[:, 0] > 0)
            paid = followed @ occupancy
            density = features @ (_inverse(covariance) @ paid)
            latest = (density * emphasis).nan_to_num(0, 0, 0).clamp(min=0) + 1e-100
            visits += latest / (latest[used] @ ratios / ratios.sum())

        values_after, values = _values(model.reward[:count], model.next[:count], horizon, followed)
        weights = traces @ (paid @ model.for_reward[:count])
        reward_errors = rewards - now @ model.reward
        next_errors = after.addmm(now, model.next, alpha=-1)
        through_next = traces @ (model.for_next[:count].T @ occupancy.T @ values_after)
        influence = weights * reward_errors + is_followed * _row_products(through_next, next_errors)

        # For TD errors, each step uses the value function of the stage that its time falls in.
        t = log.t[used]
        by_stage = values / followed.clamp(min=1e-9)[:, None]
        own_rewards = rewards - now[:, count:] @ model.reward[count:]
        value_now = _row_products(now[:, :count], by_stage[horizon.stage_at(t)])
        value_after = _row_products(after, by_stage[horizon.stage_at(t + 1)])

        per_step = np.zeros((3, log.steps))
        per_step[:, used] = torch.stack([influence, weights, own_rewards + value_after - value_now])
        first_values = firsts @ values[0]
        of_starts = (first_values - first_values.mean()).numpy() / log.episodes
        of_episodes = log.sums(per_step[0]) + of_starts
        return Fit(first_values.numpy(), of_episodes, per_step[1], per_step[2], latest.numpy())


def _row_products(left: Tensor, scratch: Tensor) -> Tensor:
    """The dot product of each pair of rows. It overwrites `scratch`, since both are large."""
    return scratch.mul_(left).sum(1)


def _regressed(
    now: Tensor, traces: Tensor, rewards: Tensor, after: Tensor, is_followed: Tensor
) -> _Model:
    """Least squares, with the traces as instruments. Cut steps are used only for the reward."""
    products = traces.T @ now
    of_cuts = traces[~is_followed].T @ now[~is_followed]
    for_reward, for_next = _inverse(products), _inverse(products - of_cuts)
    # `after` is 0 at a cut, so those rows add nothing to the last product.
    return _Model(
        for_reward, for_next, for_reward @ (rewards @ traces), for_next @ (traces.T @ after)
    )


def _inverse(products: Tensor) -> Tensor:
    ridge = torch.full((len(products),), _RIDGE, dtype=torch.float64)
    # Shrinking the constant would lose a little of every episode at every step.
    ridge[0] = 1e-9
    inverse: Tensor = torch.linalg.inv_ex(products + ridge.diag()).inverse
    return inverse


def _staying(step_model: Tensor, horizon: Horizon) -> Tensor:
    """The sum of the step model's powers, over the steps for which an episode stays in a stage."""
    identity = torch.eye(len(step_model), dtype=torch.float64)
    summed: Tensor = torch.linalg.inv_ex(identity - (1 - horizon.pace) * step_model).inverse
    return summed


def _values(
    reward_model: Tensor, step_model: Tensor, horizon: Horizon, followed: Tensor
) -> tuple[Tensor, Tensor]:
    """Value coefficients, each `[stages, F]`: for the next state, and for the present one."""
    staying = _staying(step_model, horizon)
    values = torch.zeros(horizon.stages + 1, len(step_model), dtype=torch.float64)
    for stage in reversed(range(horizon.stages)):
        moving_on = horizon.pace * step_model @ values[stage + 1]
        values[stage] = staying @ (followed[stage] * reward_model + moving_on)
    return torch.lerp(values[:-1], values[1:], horizon.pace), values[:-1]


def _occupancy(first: Tensor, step_model: Tensor, horizon: Horizon) -> Tensor:
    """`[stages, F]`: the expected sum of the features over an episode's steps in each stage."""
    staying = _staying(step_model, horizon)
    sums = torch.zeros(horizon.stages, len(first), dtype=torch.float64)
    sums[0] = first @ staying
    for stage in range(1, horizon.stages):
        latest = horizon.pace * sums[stage - 1] @ step_model @ staying
        # The constant feature counts steps. Once nearly all episodes have ended, the rest is error.
        if latest[0] < _OVER * sums[0, 0]:
            break
        sums[stage] = latest
    return sums
