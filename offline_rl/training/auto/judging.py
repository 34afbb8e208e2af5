"""Judges `Auto`'s trials: in the environment, on the logged rewards, or else as clones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from offline_rl.data.source import Source
from offline_rl.envs.making import EnvLike
from offline_rl.evaluation import comparing, on_logs
from offline_rl.evaluation.estimating import Estimates
from offline_rl.evaluation.verdicts import interval, number
from offline_rl.inference.policy import Policy
from offline_rl.training.auto.candidates import CLONE

# Another way of cloning has to fit the held-out actions this much better.
_CLEAR_GAIN = 0.05
# Shares of a 95% interval's margin: about two standard errors, and about one.
_CLEAR, _LIKELY = 1.0, 0.5
# By candidate, the policies of its trials.
Policies = Mapping[str, Sequence[Policy]]


class Judgement(NamedTuple):
    chosen: str
    why: str
    # By candidate, its result in a few words.
    results: dict[str, str]
    # What `compare` gives, if it was used.
    comparison: dict[str, Any] | None = None


def in_env(policies: Policies, env: EnvLike, seed: int, progress: bool) -> Judgement:
    players = {name: own[0] for name, own in policies.items()}
    comparison = comparing.compare(players, env=env, seed=seed, progress=progress)
    # A tie goes to the clone, which is listed first.
    best = comparison["policies"][0]
    why = f"It earned most in the environment: {interval(best)} an episode."
    return Judgement(best["name"], why, _results(comparison), comparison)


def on_rewards(policies: Policies, source: Source, progress: bool) -> Judgement:
    """Chooses by the first kind of evidence that names a winner, from the strongest down."""
    comparison, estimates = comparing.cross_fitted(policies, source, progress)
    choice = (
        _by_return(comparison, _CLEAR)
        or _by_advantage(estimates)
        or _by_return(comparison, _LIKELY)
        or (CLONE, "No other candidate was shown to beat cloning on episodes that it had not seen.")
    )
    return Judgement(*choice, _results(comparison), comparison)


def _less_error(value: float, low: float, share: float) -> float:
    """A value, less this share of the way to the low end of its interval."""
    return value - share * (value - low)


def _by_return(comparison: Mapping[str, Any], needed: float) -> tuple[str, str] | None:
    """The surest gain over the log, and the reason, if it is as sure as is `needed`."""
    gains = {
        each["name"]: each["over_logged"]
        for each in comparison["policies"]
        if each["over_logged"]["value"] is not None
    }

    def least(name: str, share: float = _LIKELY) -> float:
        return _less_error(gains[name]["value"], gains[name]["low"], share)

    sure_enough = [name for name in gains if name == CLONE or least(name, needed) > 0]
    best = max(sure_enough, key=least, default=CLONE)
    if best == CLONE:
        return None
    return best, (
        f"On episodes that it had not seen, it has the surest gain over the log: "
        f"{interval(gains[best], signed=True)} in {comparison['outcome']}."
    )


def _by_advantage(estimates: Mapping[str, Estimates]) -> tuple[str, str] | None:
    """The surest advantage over the clone, and the reason, if any is clear.

    A few hundred long episodes seldom show all that a policy would come to. They can still show
    that in the logged states, its actions are followed by more reward than the clone's.
    """
    clone = estimates[CLONE]
    gains = {
        name: each.advantage - clone.advantage
        for name, each in estimates.items()
        if each.advantage and clone.advantage and not _likely_earns_less(each, clone)
    }
    best = max(gains, key=lambda name: gains[name].low, default=CLONE)
    if best == CLONE or gains[best].low <= 0:
        return None
    return best, (
        "The log is too small to show a clear gain in its return. But on episodes that it had not "
        "seen, it keeps to actions that the log tries, and those were followed by clearly more "
        "reward than the clone's. Try it before you rely on it."
    )


def _likely_earns_less(own: Estimates, clone: Estimates) -> bool:
    """Advantages miss errors that add up over an episode, so a return may overrule them."""
    if own.best is None or clone.best is None:
        return False
    loss = clone.best - own.best
    return _less_error(loss.value, loss.low, _LIKELY) > 0


def as_clones(policies: Policies, held_out: Source) -> Judgement:
    players = [own[0] for own in policies.values()]
    misfits = dict(zip(policies, on_logs.misfits(list(policies), players, held_out), strict=True))
    results = {name: f"energy score {number(misfit)}" for name, misfit in misfits.items()}
    best = min(misfits, key=misfits.__getitem__)
    if misfits[best] > (1 - _CLEAR_GAIN) * misfits[CLONE]:
        why = "There are no rewards, and no other clone fits held-out actions clearly better."
        return Judgement(CLONE, why, results)
    return Judgement(best, "There are no rewards, and it fits held-out actions best.", results)


def _results(comparison: Mapping[str, Any]) -> dict[str, str]:
    return {each["name"]: interval(each) for each in comparison["policies"]}
