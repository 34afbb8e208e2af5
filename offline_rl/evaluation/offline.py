"""Evaluates one policy on logged data, with no environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl.core.errors import require_within, warn
from offline_rl.data.dataset import Dataset
from offline_rl.evaluation import deciding, on_logs, sources, verdicts
from offline_rl.evaluation.estimating import ESTIMATORS
from offline_rl.evaluation.players import RANDOM, PolicyLike, as_player
from offline_rl.inference.policy import Policy

_NAME = "The policy"
_NO_RETURNS = "it needs whole episodes with a 'reward' column"


def evaluate_offline(
    policy: PolicyLike,
    data: Dataset,
    *,
    gamma: float = 1.0,
    greedy: bool | None = None,
    fqe_updates: int | None = None,
    fit_behaviour: bool = False,
    ignore: Sequence[str] = (),
    memory_budget: int | str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Gives what `compare` would for one policy, with each estimator's result and the policy's fit.

    `value`, `low` and `high` are its return, or None with a `reason`. `estimates` has those three
    for `is`, `wis`, `dr` and `fqe`, and `left_out` says why any is missing. A trained policy also
    gets `nll`, and `accuracy` or `mse`.

    Args:
        policy: A run, a `Policy`, a function of one observation, or `random`.
        greedy: Which policy is evaluated. The default is greedy for discrete actions only.
        fqe_updates: The length of the networks' fit. 0 leaves fitted Q out, and `dr` with it.
        fit_behaviour: Where discrete actions were logged with no probabilities, gives `is`, `wis`
            and `dr` from fitted ones.
        ignore: As for `compare`.
        memory_budget: Of more episodes than fit, the estimates use a random sample.
    """
    require_within(0, np.inf, fqe_updates=fqe_updates or 0)
    require_within(0, 1, gamma=gamma)
    player = as_player(policy)
    if isinstance(player, Policy):
        is_discrete = all(space.discrete for space in player._actor.env_spec.actions.values())
        greedy = deciding.is_greedy(player, is_discrete if greedy is None else greedy)
    else:
        greedy = player != RANDOM
    options = on_logs.Options(
        gamma=gamma,
        greedy=greedy,
        fqe_updates=fqe_updates,
        fits_behaviour=fit_behaviour,
        ignore=[ignore] if isinstance(ignore, str) else ignore,
        progress=progress,
        may_lack_actions=False,
    )
    source = sources.within_budget(data, memory_budget)
    judgement = on_logs.judge([_NAME], [player], source, options)
    result: dict[str, Any] = {
        **judgement.fits[0],
        "steps": judgement.steps,
        "policy": "greedy" if greedy else "stochastic",
        "gamma": gamma,
        "notes": judgement.notes,
        "warnings": judgement.warnings,
    }
    for message in judgement.warnings:
        warn(message)
    judged = judgement.overall
    if judged is None:
        left_out = dict.fromkeys(ESTIMATORS, _NO_RETURNS)
        return (
            result
            | verdicts.NO_ESTIMATE
            | {"reason": _NO_RETURNS, "estimates": {}, "left_out": left_out}
        )

    (own,) = judged.estimates
    (entry,) = verdicts.ranked([_NAME], verdicts.Comparison.on_log(judged))["policies"]
    del entry["name"]
    found = {name: own.found[name] for name in ESTIMATORS if name in own.found}
    result |= entry | {
        "episodes": judged.episodes,
        "data_return": judged.logged.within(*judged.bounds),
        "estimates": {name: each.within(*judged.bounds) for name, each in found.items()},
        "left_out": own.left_out,
    }
    if own.effective_episodes is not None:
        result["effective_sample_size"] = own.effective_episodes
    return result
