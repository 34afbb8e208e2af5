"""Evaluates a policy on logged data, with no environment."""

from typing import Any

import numpy as np

from offline_rl.core import memory
from offline_rl.core.errors import require_within, warn
from offline_rl.core.progress import Progress
from offline_rl.core.specs import Array
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.source import Source
from offline_rl.data.storage.store import PathLike
from offline_rl.evaluation import cautions
from offline_rl.evaluation.behaviour import BehaviourModel
from offline_rl.evaluation.fqe import FittedQ
from offline_rl.evaluation.scoring import ScoredData, Scorer, Scores, is_discrete, score
from offline_rl.evaluation.transitions import Choices, Transitions
from offline_rl.inference.loading import as_policy
from offline_rl.inference.policy import Policy
from offline_rl.loader.preparing import baked

_NEED_RATIOS = ("is", "wis", "dr")
_NEED_CRITIC = ("dr", "fqe")
NO_RETURNS = "they need whole episodes with a 'reward' column"


def evaluate_offline(
    policy: Policy | PathLike,
    data: Dataset,
    *,
    gamma: float = 0.99,
    greedy: bool | None = None,
    fqe_updates: int = 5000,
    fit_behaviour: bool = False,
    memory_budget: int | str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Gives `nll`, `accuracy` or `mse`, and `estimates` of the policy's discounted return.

    `estimates` has `{value, low, high}` for `is`, `wis`, `dr` and `fqe`. `left_out` says why any is
    missing, and `warnings` when they cannot be trusted.

    Args:
        greedy: Which policy is evaluated. The default is greedy for discrete actions only.
        fqe_updates: The length of fitted Q evaluation. 0 leaves it out, and `dr` with it.
        fit_behaviour: Where discrete actions were logged with no probabilities, learns those.
        memory_budget: Of more episodes than fit, the estimates use a random sample.
    """
    require_within(0, np.inf, fqe_updates=fqe_updates)
    require_within(0, 1, gamma=gamma)
    policy = as_policy(policy)
    source = within_budget(data, memory_budget)
    head = policy._actor.network.head
    if greedy is None or not head.has_density:
        greedy = is_discrete(head) or not head.has_density
    fit_behaviour = fit_behaviour and is_discrete(head)
    for_models = "reward" in source.schema.specs and (fqe_updates > 0 or fit_behaviour)
    scorer = Scorer(policy, source, greedy=greedy, for_models=for_models)
    scored = score(scorer, source, progress)

    result: dict[str, Any] = scorer.fit | {
        "steps": scorer.steps,
        "policy": "greedy" if greedy else "stochastic",
        "gamma": gamma,
        "estimates": {},
        "left_out": dict.fromkeys([*_NEED_RATIOS, "fqe"], NO_RETURNS),
        "warnings": [],
    }
    if has_returns(source, scored):
        scores = scored.scores
        transitions = Transitions([scores], gamma)
        result |= {"left_out": {}, "warnings": scored.warnings}
        log_ratios = _log_ratios(result, policy, scores, transitions, fit_behaviour, progress)
        _add_estimates(result, scores, transitions, log_ratios, fqe_updates, progress)
        result["warnings"] += _warnings(result)
    for message in result["warnings"]:
        warn(message)
    # This is said and not raised as a warning, since checking the fit to training data is usual.
    result["notes"] = cautions.trained_on("The policy", policy, scored.table)
    return result


def within_budget(data: Dataset, memory_budget: int | str | None) -> Source:
    source = source_of(data)
    source.budget = memory.Budget(memory.budget_bytes(memory_budget))
    return baked.as_logged(source)


def has_returns(source: Source, scored: ScoredData) -> bool:
    """Whether the data has rewards and whole episodes. Unordered steps must all be terminal."""
    are_whole = source.schema.ordered or bool(scored.table["terminated"].all())
    return are_whole and "reward" in source.schema.specs


def _log_ratios(
    result: dict[str, Any],
    policy: Policy,
    scores: Scores,
    transitions: Transitions,
    fit_behaviour: bool,
    progress: bool,
) -> Array | None:
    """Each step's log importance ratio. If there are none, the reason is put in `result`."""
    logged = scores.steps.get("logged_log_prob")
    if "log_prob" not in scores.steps:
        reason = "a greedy continuous action has no density to weigh by"
    elif logged is None and not fit_behaviour:
        reason = "the data has no 'action_logp' or 'action_prob' column"
        if is_discrete(policy._actor.network.head):
            reason += " (--fit-behaviour learns them)"
    else:
        if logged is None:
            result["warnings"].append(cautions.FITTED_BEHAVIOUR)
            actions = policy._actor.network.head.actions
            model = BehaviourModel(transitions, Choices.of(scores).logged, actions, progress)
            logged = model.logged_log_probs
        return np.asarray(scores.steps["log_prob"] - logged)
    result["left_out"] |= dict.fromkeys(_NEED_RATIOS, reason)
    return None


def _add_estimates(
    result: dict[str, Any],
    scores: Scores,
    transitions: Transitions,
    log_ratios: Array | None,
    fqe_updates: int,
    progress: bool,
) -> None:
    logged = transitions.logged(log_ratios)
    estimates = result["estimates"]
    result["episodes"] = len(logged.lengths)
    result["data_return"] = logged.data_return()
    if log_ratios is not None:
        estimates["is"] = logged.importance_sampling()
        estimates["wis"] = logged.weighted_importance_sampling()
        result["effective_sample_size"] = logged.effective_episodes
    if not fqe_updates:
        result["left_out"] = dict.fromkeys(_NEED_CRITIC, "fqe_updates is 0") | result["left_out"]
        return
    with Progress("Fitting Q", "update", fqe_updates, progress) as bar:
        critic = FittedQ(transitions, Choices.of(scores), fqe_updates, bar)
    if log_ratios is not None:
        estimates["dr"] = logged.doubly_robust(*critic.per_step())
    estimates["fqe"] = critic.sample().estimate()
    result["warnings"] += cautions.short_fit(transitions, fqe_updates)


def _warnings(result: dict[str, Any]) -> list[str]:
    """The ways in which this data makes the estimates in `result` unreliable."""
    warnings = cautions.few_episodes(result["episodes"], result["steps"])
    effective = result.get("effective_sample_size", np.inf)
    if not warnings and effective < cautions.FEWEST_EPISODES:
        warnings.append(
            f"The effective sample size is {effective:.1f} of {result['episodes']} "
            "episodes, so is, wis and dr cannot be trusted: few logged episodes act as this "
            "policy would."
        )
    if "fqe" in result["estimates"] and result.get("accuracy", 1) < 0.2:
        warnings.append("The data seldom takes this policy's action, so fqe rests on guesses.")
    return warnings
