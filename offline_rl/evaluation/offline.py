"""Evaluates a policy on logged data, with no environment."""

from typing import Any

import numpy as np
import torch

from offline_rl.core.errors import UserError, require_within, warn
from offline_rl.core.specs import Array
from offline_rl.data import labels
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.reading import check_same_order
from offline_rl.data.source import Source
from offline_rl.data.storage.store import PathLike
from offline_rl.evaluation.estimators import Logged
from offline_rl.evaluation.fqe import FittedQ, Transitions
from offline_rl.evaluation.scoring import PROBABILITY_COLUMNS, Scores, observation_rows, score
from offline_rl.inference.loading import as_policy
from offline_rl.inference.policy import Policy
from offline_rl.loader.preparing import views

_FEWEST_EFFECTIVE_EPISODES = 10
_ESTIMATORS = ("is", "wis", "dr", "fqe")
_NEED_RATIOS = ("is", "wis", "dr")
_NEED_CRITIC = ("dr", "fqe")


def evaluate_offline(
    policy: Policy | PathLike,
    data: Dataset,
    *,
    gamma: float = 0.99,
    greedy: bool | None = None,
    fqe_updates: int = 5000,
) -> dict[str, Any]:
    """Gives `nll`, `accuracy` or `mse`, and `estimates` of the policy's discounted return.

    `estimates` has `{value, low, high}` for `is`, `wis`, `dr` and `fqe`. `left_out` says why any is
    missing, and `warnings` when they cannot be trusted.

    Args:
        greedy: Which policy is evaluated. The default is greedy for discrete actions only.
        fqe_updates: The length of fitted Q evaluation. 0 leaves it out, and `dr` with it.
    """
    require_within(0, np.inf, fqe_updates=fqe_updates)
    require_within(0, 1, gamma=gamma)
    policy = as_policy(policy)
    actor = policy._actor
    if actor.noise_spec or actor.chain.chunk:
        kind = "gives samples, and has no density" if actor.noise_spec else "acts in chunks"
        raise UserError(
            "Evaluating on data needs the probability of each logged action, and this policy "
            f"{kind}. Evaluate it in an environment, or see val_mse in its run's metrics."
        )
    source = _coded_for(policy, views.as_logged(source_of(data)))
    discrete = all(component.space.discrete for component in actor.network.head.actions.components)
    if greedy is None:
        greedy = discrete
    left_out = _left_out(source, greedy, discrete, fqe_updates)
    scores = score(
        actor,
        source,
        greedy=greedy,
        with_ratios="is" not in left_out,
        with_critic_inputs="fqe" not in left_out,
    )

    result: dict[str, Any] = {}
    for metric in ("nll", "accuracy", "mse"):
        if metric in scores:
            result[metric] = float(scores[metric].double().mean())
    result |= {
        "steps": len(scores["nll"]),
        "policy": "greedy" if greedy else "stochastic",
        "gamma": gamma,
        "estimates": {},
        "left_out": left_out,
        "warnings": [],
    }
    if _has_returns(source):
        _add_estimates(result, scores, gamma, fqe_updates)
    for message in result["warnings"]:
        warn(message)
    return result


def _has_returns(source: Source) -> bool:
    return source.schema.ordered and "reward" in source.schema.specs


def _coded_for(policy: Policy, source: Source) -> Source:
    """The data with the policy's codes for its labels."""
    features = policy._features
    check_same_order(features.reading, source.reading)
    coder = labels.LabelCoder.for_policy(
        features.labels, policy._actor.chain.inputs, source.schema.specs
    )
    return labels.coded(source, coder)


def _left_out(source: Source, greedy: bool, discrete: bool, fqe_updates: int) -> dict[str, str]:
    """The estimators that cannot be used, each with the reason."""
    reasons: dict[str, str] = {}
    if not fqe_updates:
        reasons |= dict.fromkeys(_NEED_CRITIC, "fqe_updates is 0")
    if not _has_returns(source):
        reasons |= dict.fromkeys(_ESTIMATORS, "they need whole episodes with a 'reward' column")
    elif not any(name in source.schema.specs for name in PROBABILITY_COLUMNS):
        reasons |= dict.fromkeys(
            _NEED_RATIOS, "the data has no 'action_logp' or 'action_prob' column"
        )
    elif greedy and not discrete:
        reasons |= dict.fromkeys(
            _NEED_RATIOS, "a greedy continuous action has no density to weigh by"
        )
    return reasons


def _add_estimates(result: dict[str, Any], scores: Scores, gamma: float, fqe_updates: int) -> None:
    """Adds to `result` every estimate that `scores` allows, and the warnings about them."""
    log_ratios = scores["log_ratio"].numpy() if "log_ratio" in scores else None
    logged = Logged(scores["lengths"].numpy(), scores["reward"].numpy(), gamma, log_ratios)
    result["episodes"] = len(logged.lengths)
    result["data_return"] = logged.data_return()
    if log_ratios is not None:
        result["estimates"]["is"] = logged.importance_sampling()
        result["estimates"]["wis"] = logged.weighted_importance_sampling()
        result["effective_sample_size"] = logged.effective_episodes
    if "features" in scores:
        _add_critic_estimates(result, logged, _transitions(scores, gamma), fqe_updates)
    result["warnings"] += _data_warnings(result, logged, scores["terminated"].numpy())


def _add_critic_estimates(
    result: dict[str, Any], logged: Logged, transitions: Transitions, fqe_updates: int
) -> None:
    if transitions.discounts.isnan().all():
        reason = "no step has a next observation or terminates"
        result["left_out"] |= dict.fromkeys(_NEED_CRITIC, reason)
        return
    critic = FittedQ(transitions, logged.gamma, fqe_updates)
    if logged.log_ratios is not None:
        q, v = critic.per_step()
        result["estimates"]["dr"] = logged.doubly_robust(q, v)
    result["estimates"]["fqe"] = critic.estimate()
    if fqe_updates < critic.updates_needed:
        result["warnings"].append(
            f"{fqe_updates:,} updates are too few for this horizon, so fqe and its interval "
            f"cannot be trusted. Give --fqe-updates {critic.updates_needed} (fqe_updates=)."
        )


def _data_warnings(result: dict[str, Any], logged: Logged, terminated: Array) -> list[str]:
    """The ways in which this data makes the estimates in `result` unreliable."""
    warnings = []
    episodes = len(logged.lengths)
    if episodes < _FEWEST_EFFECTIVE_EPISODES:
        warnings.append(f"With {episodes} episodes, no estimate or interval can be trusted.")
    elif logged.log_ratios is not None and logged.effective_episodes < _FEWEST_EFFECTIVE_EPISODES:
        warnings.append(
            f"The effective sample size is {logged.effective_episodes:.1f} of {episodes} "
            "episodes, so is, wis and dr cannot be trusted: few logged episodes act as this "
            "policy would."
        )
    if "fqe" in result["estimates"] and result.get("accuracy", 1) < 0.2:
        warnings.append("The data seldom takes this policy's action, so fqe rests on guesses.")
    discount_at_cut = np.where(terminated, 0, logged.gamma**logged.lengths)
    if discount_at_cut.mean() > 0.05:
        warnings.append(
            "Many episodes are cut short. fqe counts the rewards that would follow, and the "
            "others do not."
        )
    return warnings


def _transitions(scores: Scores, gamma: float) -> Transitions:
    lengths = scores["lengths"].numpy()
    has_final_obs = scores["has_final_obs"]
    rows = observation_rows(lengths, has_final_obs.numpy())
    discounts = torch.full((len(rows),), float(gamma))
    last_steps = np.cumsum(lengths) - 1
    if_truncated = torch.where(has_final_obs, float(gamma), torch.nan)
    discounts[last_steps] = torch.where(scores["terminated"], 0, if_truncated)
    return Transitions(
        features=scores["features"],
        candidates=scores["candidates"],
        rows=rows,
        actions=scores["action"],
        rewards=scores["reward"].float(),
        discounts=discounts,
        lengths=lengths,
    )
