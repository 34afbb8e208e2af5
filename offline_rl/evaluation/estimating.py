"""`estimate_all`: each policy's value on a log, by every estimator that the data supports."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from offline_rl.core.columns import Column
from offline_rl.core.progress import Progress
from offline_rl.core.specs import Array
from offline_rl.evaluation import confounding, support
from offline_rl.evaluation.behaviour import Behaviour
from offline_rl.evaluation.ensemble import MEMBERS, Halves, usual_updates
from offline_rl.evaluation.fqe import Fit, FittedQ, median_length
from offline_rl.evaluation.horizon import Horizon
from offline_rl.evaluation.importance import Weighted
from offline_rl.evaluation.intervals import Estimate
from offline_rl.evaluation.log import Decisions, Log
from offline_rl.evaluation.outcomes import Outcomes
from offline_rl.evaluation.support import Support

ESTIMATORS = ("is", "wis", "dr", "fqe")
# In order of preference: the reported value is from the first estimator that is available.
_METHODS = {"dr": "doubly robust", "fqe": "fitted Q", "wis": "weighted importance sampling"}
# The lambda of generalised advantage estimation, and the cap on a step's importance ratio.
_ADVANTAGE_DECAY, _MOST_RATIO = 0.9, 10


@dataclasses.dataclass
class Estimates:
    """What the estimators found for one policy. Each is either in `found` or in `left_out`."""

    found: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    # By estimator, why it was left out, as a clause for the user's message.
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    # The shares of logged steps, and of its own episodes, in which it takes an untried action.
    untried: float | None = None
    leaving: float = 0
    # The effective sample size of its importance weights, if it has any.
    effective_episodes: float | None = None
    # See `_advantage`. It needs only that the log tries the policy's actions.
    advantage: Estimate | None = None

    @staticmethod
    def withheld(reason: str) -> "Estimates":
        return Estimates(left_out=dict.fromkeys(ESTIMATORS, reason))

    @property
    def best(self) -> Estimate | None:
        return next((self.found[name] for name in _METHODS if name in self.found), None)

    @property
    def method(self) -> str | None:
        return next((_METHODS[name] for name in _METHODS if name in self.found), None)

    @property
    def reason(self) -> str | None:
        return None if self.best else self.left_out["fqe"]

    def leave_out(self, reason: str, *names: str) -> None:
        for name in names:
            self.found.pop(name, None)
            self.left_out.setdefault(name, reason)


@torch.no_grad()
def estimate_all(
    log: Log,
    decisions: Sequence[Decisions],
    unused: Mapping[str, Column],
    updates: int | None,
    fits_behaviour: bool,
    progress: bool,
) -> list[Estimates]:
    """Fits the models of the log once, and judges each policy with them.

    Args:
        unused: The data's columns that no policy observes, with a row for each step.
        updates: The length of the networks' fit. 0 leaves out the estimators that need a critic.
        fits_behaviour: Whether fitted probabilities may stand in for the logger's.
    """
    if reason := support.too_few_episodes(log):
        return [Estimates.withheld(reason) for _ in decisions]
    if updates == 0 and not fits_behaviour:
        return [_estimates(log, each, None, None, [], []) for each in decisions]

    halves = Halves(log)
    for_critic = usual_updates(log) if updates is None else updates
    for_behaviour = usual_updates(log) // 2
    with Progress("Fitting", "update", for_behaviour + for_critic, progress) as bar:
        behaviour = Behaviour(log, halves, for_behaviour, bar)
        outcomes = Outcomes(log, halves, for_critic, bar) if for_critic else None
    # Logged probabilities of discrete actions already correct for any confounder.
    if log.log_probs is None or not log.is_discrete:
        reason = confounding.reason_to_withhold(log, behaviour, unused)
        if reason:
            return [Estimates.withheld(reason) for _ in decisions]

    supports = [Support(log, behaviour, each) for each in decisions]
    of_logger, by_policy = _fits(log, outcomes, decisions, supports, progress)
    stand_in = behaviour if fits_behaviour else None
    return [
        _estimates(log, own, stand_in, supported, fits, of_logger)
        for own, supported, fits in zip(decisions, supports, by_policy, strict=True)
    ]


def _fits(
    log: Log,
    outcomes: Outcomes | None,
    decisions: Sequence[Decisions],
    supports: Sequence[Support],
    progress: bool,
) -> tuple[list[Fit], list[list[Fit]]]:
    """Each member's fitted Q: for the logger, and for each policy that matches logged actions."""
    of_logger: list[Fit] = []
    by_policy: list[list[Fit]] = [[] for _ in decisions]
    if outcomes is None:
        return of_logger, by_policy
    horizon = Horizon(log)
    with Progress("Estimating", "fit", MEMBERS, progress) as bar, np.errstate(all="ignore"):
        for member in range(MEMBERS):
            critic = FittedQ(log, outcomes, horizon, member)
            of_logger.append(critic.of_logger())
            for own, supported, fits in zip(decisions, supports, by_policy, strict=True):
                if supported.likeness.matches.sum() > 1:
                    fits.append(critic.of_policy(supported.likeness, own.draws))
            bar.advance(1)
    return of_logger, by_policy


def _estimates(
    log: Log,
    decisions: Decisions,
    behaviour: Behaviour | None,
    supported: Support | None,
    fits: list[Fit],
    of_logger: list[Fit],
) -> Estimates:
    result = Estimates()
    sound = list(filter(support.is_sound, fits))
    if supported is not None:
        result.untried = float(supported.untried.mean())
        result.leaving = supported.leaving(sound)
        if reason := support.too_many_leave(result.leaving, supported.untried):
            result.leave_out(reason, *ESTIMATORS)
            return result
        result.advantage = _advantage(log, supported, of_logger) if of_logger else None

    if not of_logger:
        result.leave_out("fqe_updates is 0", "fqe")
    elif reason := support.unsound_fits(log, sound, MEMBERS):
        result.leave_out(reason, "fqe")
    else:
        result.found["fqe"] = _fitted_q(log, sound, of_logger)

    _add_weighted(result, log, decisions, behaviour, sound)
    result.found = {
        name: _widened(each, log, result.leaving) for name, each in result.found.items()
    }
    return result


def _advantage(log: Log, supported: Support, of_logger: Sequence[Fit]) -> Estimate:
    """The advantage of the policy's actions under the logger's value, summed over an episode.

    This is the gain in return to first order (Kakade and Langford 2002): it ignores that the
    policy would visit other states.
    """
    td_errors = np.mean([fit.td_errors for fit in of_logger], 0)
    advantages = log.to_go(td_errors, np.array([_ADVANTAGE_DECAY * log.gamma]))[:, 0]
    ratios = np.minimum(supported.likeness.ratios, _MOST_RATIO)
    return Estimate.mean_of(log.sums((ratios - ratios.mean()) * advantages))


def _fitted_q(log: Log, fits: Sequence[Fit], of_logger: Sequence[Fit]) -> Estimate:
    """The FQE estimate: the median of the members' values, with a term for model error."""
    values = np.array([fit.value for fit in fits])
    deviations = np.abs(values - np.median(values))
    # The member furthest from the median is dropped, or it would overstate the median's variance.
    central = np.argsort(deviations)[:-1]
    influence = np.mean([fits[member].influence for member in central], 0)
    # Model error has two terms: the members' spread, and their error on the logger's known return.
    # The second accumulates over steps, so it is scaled by the ratio of the episode lengths.
    missed = np.median([fit.value for fit in of_logger]) - log.returns.mean()
    missed *= median_length(fits) / max(1, median_length(of_logger))
    doubt = math.hypot(1.25 * deviations[central].mean(), missed)
    return Estimate(float(np.median(values)), influence, support.fitted_episodes(log, fits), doubt)


def _add_weighted(
    result: Estimates,
    log: Log,
    decisions: Decisions,
    behaviour: Behaviour | None,
    fits: Sequence[Fit],
) -> None:
    """Adds the estimators that need importance weights, or the reasons for leaving them out."""
    names = ("is", "wis", "dr")
    if not log.is_discrete and decisions.log_probs is None:
        return result.leave_out("the policy's continuous actions have no density", *names)
    if log.log_probs is None and (behaviour is None or not log.is_discrete):
        advice = " (--fit-behaviour learns them)" if log.is_discrete else ""
        reason = f"the data has no 'action_logp' or 'action_prob' column{advice}"
        return result.leave_out(reason, *names)
    chances = support.probabilities(log, decisions)
    weighted = Weighted(log, chances / support.logger_probabilities(log, behaviour))
    result.effective_episodes = weighted.effective_episodes
    if unsound := support.unsound_weights(weighted):
        return result.leave_out(unsound, *names)

    result.found["is"] = weighted.importance_sampling()
    result.found["wis"] = weighted.weighted_importance_sampling()
    if not fits:
        return result.leave_out(result.left_out["fqe"], "dr")
    first_values: Array = np.mean([fit.first_values for fit in fits], 0)
    td_errors: Array = np.mean([fit.td_errors for fit in fits], 0)
    result.found["dr"] = weighted.doubly_robust(first_values, td_errors)
    return None


def _widened(estimate: Estimate, log: Log, leaving: float) -> Estimate:
    """Widens the interval for outcomes that the data cannot rule out.

    One further episode might have had any return in the logged range. So might the share `leaving`
    of the policy's episodes that take an untried action.
    """
    worst, best = log.returns.min(), log.returns.max()
    doubt = math.hypot(estimate.doubt, (best - worst) / 2 / estimate.episodes)
    slack = leaving * max(0, estimate.value - worst), leaving * max(0, best - estimate.value)
    return estimate.replace(doubt=doubt, slack=slack)
