"""How far a policy stays within what the log shows. Every rule that withholds an estimate is here.

A policy can leave the data in three ways: by an action that the log never tries in such a state,
by reaching states that the log lacks, and by matching so few episodes that those decide the result.
Each function gives the reason for the user, or None if the estimate may be given.
"""

import math
from collections.abc import Sequence

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.data.tables import roles
from offline_rl.evaluation.behaviour import Behaviour
from offline_rl.evaluation.fqe import Fit, Likeness, median_length
from offline_rl.evaluation.importance import Weighted
from offline_rl.evaluation.intervals import effective_count
from offline_rl.evaluation.log import NEVER_LOGGED, Actions, Decisions, Log

FEWEST_EPISODES = 10
# If a larger share of a policy's episodes takes an untried action, the interval is too wide to use.
_MOST_LEAVING = 0.2
# A fitted probability is not trusted below this.
_LEAST_CHANCE = 0.01
# A discrete action is untried if its fitted probability is below `_UNLIKELY`, and at most
# `_FEWEST_TRIES` logged actions have one that low.
_UNLIKELY, _FEWEST_TRIES = 0.05, 5
# A continuous action is untried if its density is below this quantile of the logged actions'.
_UNTRIED_QUANTILE = 0.005
# A logger counts as deterministic if its fitted standard deviation, standardised, is below this.
_LEAST_NOISE = 0.1
# The width of the kernel that matches continuous actions, as a share of the logger's noise.
_KERNEL_WIDTH = 0.8
# Fitted Q extrapolates where it gives steps negative weights. This much of the total is allowed.
_MOST_NEGATIVE = 0.25
_FEWEST_FITTED_EPISODES = 7
_FEWEST_WEIGHTED_EPISODES = 40


class Support:
    """How well the log covers one policy's actions, at each logged step."""

    def __init__(self, log: Log, behaviour: Behaviour, decisions: Decisions) -> None:
        self._log = log
        self._behaviour = behaviour
        self.likeness = self._likeness(decisions)
        # The share of the policy's draws that the log never tries in such a state.
        self.untried: Array = np.mean([self._is_untried(each) for each in decisions.draws], 0)
        # A few steps are flagged by model error or by a sampling policy's tails. If no more than
        # that are flagged, only actions that the log never takes anywhere count as untried.
        by_chance = min(_FEWEST_TRIES / _UNLIKELY / log.steps, 0.02)
        is_never_logged = (decisions.drawn.choice == NEVER_LOGGED).mean(1)
        if self.untried.mean() < max(by_chance, 0 if log.is_discrete else 2 * _UNTRIED_QUANTILE):
            self.untried = is_never_logged

    def leaving(self, fits: Sequence[Fit]) -> float:
        """The share of the policy's own episodes in which it takes an untried action."""
        log = self._log
        at_start = float(self.untried[log.t == 0].mean())
        if log.lengths.max() == 1:
            return at_start
        each_step, length = self.untried.mean(), log.lengths.mean()
        if fits:
            each_step = np.median([np.average(self.untried, weights=fit.visits) for fit in fits])
            length = median_length(fits)
        return max(at_start, float(1 - (1 - each_step) ** max(1, length)))

    def _likeness(self, decisions: Decisions) -> Likeness:
        log, behaviour = self._log, self._behaviour
        if log.is_discrete:
            exact = probabilities(log, decisions) / logger_probabilities(log, behaviour)
            return Likeness(np.minimum(1, exact), exact)

        # Continuous actions never match exactly, so a Gaussian kernel stands in for the match.
        size = log.actions.amounts.shape[1]
        width = _KERNEL_WIDTH * np.sqrt(size * np.mean(behaviour.std**2, 0))
        matches, ratios = [], []
        for own in decisions.draws:
            distance = np.square((own.amounts - log.actions.amounts) / width).sum(1, dtype=float)
            matches.append((own.choice == log.actions.choice) * np.exp(-distance / 2))
            log_expected = behaviour.log_density(own.amounts, width)
            log_expected += np.log(width * math.sqrt(2 * math.pi)).sum()
            expected = behaviour.chance_of(own.choice) * np.exp(log_expected)
            ratios.append(matches[-1] / np.maximum(expected, _LEAST_CHANCE))
        return Likeness(np.mean(matches, 0), np.mean(ratios, 0))

    def _is_untried(self, own: Actions) -> Array:
        log, behaviour = self._log, self._behaviour
        of_logged = behaviour.chance_of(log.actions.choice)
        least = min(_UNLIKELY, np.partition(of_logged, _FEWEST_TRIES)[_FEWEST_TRIES])
        is_untried = (behaviour.chance_of(own.choice) < least) & (own.choice != log.actions.choice)
        if log.is_discrete:
            return np.asarray(is_untried)
        differs = np.abs(own.amounts - log.actions.amounts).max(1) > _LEAST_NOISE / 10
        if np.median(behaviour.std) < _LEAST_NOISE:
            return np.asarray(is_untried | differs)
        least = np.quantile(behaviour.log_density(log.actions.amounts), _UNTRIED_QUANTILE)
        return np.asarray(is_untried | (differs & (behaviour.log_density(own.amounts) < least)))


def probabilities(log: Log, decisions: Decisions) -> Array:
    """The policy's probability of each logged action. Amounts need a policy with a density."""
    if decisions.log_probs is not None:
        return np.asarray(np.exp(decisions.log_probs.astype(np.float64)))
    assert log.is_discrete
    return np.asarray((decisions.drawn.choice == log.actions.choice[:, None]).mean(1))


def logger_probabilities(log: Log, behaviour: Behaviour | None) -> Array:
    """The logger's probability of each logged action: as recorded, or else as fitted."""
    if log.log_probs is not None:
        return np.asarray(np.exp(log.log_probs))
    assert behaviour is not None
    return np.maximum(behaviour.chance_of(log.actions.choice), _LEAST_CHANCE).astype(np.float64)


def too_few_episodes(log: Log) -> str | None:
    if log.episodes >= FEWEST_EPISODES:
        return None
    reason = f"an estimate needs {FEWEST_EPISODES} episodes, and there are {log.episodes}"
    if log.episodes == 1 and log.steps > 1:
        reason += ". If each row is a decision of its own, add --time-limit 1"
    return reason


def nothing_logged(decisions: Decisions, labels: Sequence[Sequence[object]]) -> str | None:
    """Withholds if the policy takes none of the log's choices, `labels`, as after a misspelling."""
    if (decisions.drawn.choice != NEVER_LOGGED).any():
        return None
    logged = roles.listing([" ".join(map(str, entries)) for entries in labels])
    return f"the log never tries its actions, and has only {logged}"


def too_many_leave(leaving: float, untried: Array) -> str | None:
    if leaving <= _MOST_LEAVING:
        return None
    return (
        f"in {untried.mean():.1%} of the logged states it takes an action that the log never tries "
        f"there, which {leaving:.0%} of its episodes would meet"
    )


def is_sound(fit: Fit) -> bool:
    """Whether fitted Q interpolates between logged steps, rather than extrapolating from them."""
    total = fit.weights.sum()
    is_finite = np.isfinite([total, fit.value, fit.influence.sum()]).all()
    return bool(is_finite and -fit.weights.clip(max=0).sum() < _MOST_NEGATIVE * total)


def unsound_fits(log: Log, sound: Sequence[Fit], members: int) -> str | None:
    if 2 * len(sound) <= members:
        return "it would go on to states that the log does not show"
    episodes = fitted_episodes(log, sound)
    if episodes < _FEWEST_FITTED_EPISODES:
        return f"only about {episodes:.0f} logged episodes show what it would do"
    return None


def fitted_episodes(log: Log, fits: Sequence[Fit]) -> float:
    """The effective number of episodes that these fits rest on."""
    return effective_count(log.sums(np.mean([fit.weights for fit in fits], 0)))


def unsound_weights(weighted: Weighted) -> str | None:
    """Importance weights must be spread over many episodes at every step, and have a mean of 1."""
    log = weighted.log
    (running, sums), (running_squares, squares) = weighted.by_time(), weighted.by_time(2)
    # `last` is the time up to which 98% of the discounted steps lie. Later times have few episodes.
    counted = np.cumsum(np.bincount(log.t, log.gamma**log.t))
    last = int(np.searchsorted(counted, 0.98 * counted[-1]))
    of_running = running[: last + 1] ** 2 / np.maximum(running_squares[: last + 1], 1e-300)
    if (
        weighted.effective_episodes < _FEWEST_WEIGHTED_EPISODES
        or of_running.min() < FEWEST_EPISODES
    ):
        effective = min(weighted.effective_episodes, of_running.min())
        return f"at some step, only about {effective:.0f} episodes have acted as the policy would"
    means = sums / log.episodes
    errors = np.sqrt(np.maximum(squares / log.episodes - means**2, 0) / log.episodes)
    if (np.abs(means - 1) > 0.05 + 3.5 * errors).any():
        worst = means[np.abs(means - 1).argmax()]
        return f"the importance weights have a mean of {worst:.2f}, where it should be 1"
    return None
