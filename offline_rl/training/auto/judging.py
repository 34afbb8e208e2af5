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
    """Chooses the largest gain over the log, less about one standard error."""
    comparison, estimates = comparing.cross_fitted(policies, source, progress)
    gains = {each["name"]: each["over_logged"] for each in comparison["policies"]}
    likely = {
        name: (gain["value"] + gain["low"]) / 2
        for name, gain in gains.items()
        if gain["value"] is not None
    }
    best = max(likely, key=likely.__getitem__, default=CLONE)
    if best == CLONE or likely[best] <= 0:
        # Advantages miss errors that add up over an episode, so a return must not speak against it.
        worse = [name for name in likely if gains[name]["value"] < (gains[CLONE]["value"] or 0)]
        left = {name: each for name, each in estimates.items() if name not in worse}
        return Judgement(*_by_advantage(left), _results(comparison), comparison)
    why = (
        f"On episodes that it had not seen, it has the surest gain over the log: "
        f"{interval(gains[best], signed=True)} in {comparison['outcome']}."
    )
    return Judgement(best, why, _results(comparison), comparison)


def _by_advantage(estimates: Mapping[str, Estimates]) -> tuple[str, str]:
    """The choice and its reason, where no whole episode's return shows a gain.

    A few hundred long episodes seldom show all that a policy would come to. They can still show
    that in the logged states, its actions are followed by more reward than the clone's.
    """
    of_clone = estimates[CLONE].advantage
    gains = {
        name: each.advantage - of_clone
        for name, each in estimates.items()
        if of_clone and each.advantage
    }
    best = max(gains, key=lambda name: gains[name].low, default=CLONE)
    if best == CLONE or gains[best].low <= 0:
        return (
            CLONE,
            "No other candidate was shown to beat cloning on episodes that it had not seen.",
        )
    return best, (
        "The log is too small to show a gain in its return. But on episodes that it had not seen, "
        "it keeps to actions that the log tries, and those were followed by clearly more reward "
        "than the clone's. Try it before you rely on it."
    )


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
