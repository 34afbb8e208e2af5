"""Judges a policy on logged data, with no environment."""

import collections
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, require_within, warn
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.storage.files import PathLike
from offline_rl.evaluation.estimators import Logged
from offline_rl.evaluation.fqe import FittedQ, Transitions
from offline_rl.evaluation.replay import Replay, Replayed
from offline_rl.inference.actor import Actor
from offline_rl.inference.loading import as_policy
from offline_rl.inference.policy import Policy

_SAMPLED_ACTIONS = 8
_FEWEST_EFFECTIVE_EPISODES = 10
_PROBABILITIES = ("action_logp", "action_prob")
Columns = dict[str, Tensor]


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
        greedy: Which policy is judged. The default is greedy for discrete actions only.
        fqe_updates: The length of fitted Q evaluation. 0 leaves it out, and `dr` with it.
    """
    require_within(0, np.inf, fqe_updates=fqe_updates)
    require_within(0, 1, gamma=gamma)
    actor, source = as_policy(policy)._actor, source_of(data)
    discrete = all(leaf.space.discrete for leaf in actor.network.head.actions.components)
    greedy = discrete if greedy is None else greedy
    specs = source.schema.specs
    left_out = {}
    if not source.schema.ordered or "reward" not in specs:
        left_out = dict.fromkeys(
            ("is", "wis", "dr", "fqe"), "they need whole episodes with a 'reward' column"
        )
    elif not set(_PROBABILITIES) & set(specs):
        left_out = dict.fromkeys(
            ("is", "wis", "dr"), "the data has no 'action_logp' or 'action_prob' column"
        )
    elif greedy and not discrete:
        left_out = dict.fromkeys(
            ("is", "wis", "dr"), "a greedy continuous action has no density to weigh by"
        )
    if not fqe_updates:
        left_out = dict.fromkeys(("dr", "fqe"), "fqe_updates is 0") | left_out

    replay, generator = Replay(actor, source), torch.Generator().manual_seed(0)
    found: dict[str, list[Tensor]] = collections.defaultdict(list)
    for whole in source.map():
        for block in whole.in_blocks(4096):
            replayed = replay(block)
            columns = _per_step(actor, replayed, block, greedy, "is" not in left_out)
            if "fqe" not in left_out:
                columns |= _for_critic(actor, replayed, block, greedy, generator)
            for name, values in columns.items():
                found[name].append(values)
    columns = {name: torch.cat(parts) for name, parts in found.items()}
    result: dict[str, Any] = {
        n: float(columns[n].double().mean()) for n in ("nll", "accuracy", "mse") if n in columns
    }
    result |= {
        "steps": len(columns["nll"]),
        "policy": "greedy" if greedy else "stochastic",
        "gamma": gamma,
    }
    result |= {"estimates": {}, "left_out": left_out, "warnings": []}
    if source.schema.ordered and "reward" in specs:
        _estimate(result, columns, gamma, fqe_updates)
    for message in result["warnings"]:
        warn(message)
    return result


def _step_rows(block: Episodes) -> Tensor:
    starts = cols.offsets_of(block.lengths + block.has_final_obs)[:-1]
    return torch.from_numpy(cols.ranges(starts, block.lengths))


def _per_step(
    actor: Actor, replayed: Replayed, block: Episodes, greedy: bool, weighs: bool
) -> Columns:
    for name, column in block.columns.items():
        used = column_names.root(name) in ("obs", "action", "reward") and isinstance(
            column, np.ndarray
        )
        if used and (bad := cols.not_finite(column)).any():
            raise DataError(
                f"{block.place(name, int(bad.argmax()))}: '{name}' is not finite. Repair it, or "
                "use --skip-bad."
            )
    rows, action = _step_rows(block), column_names.nest("action", replayed.action)
    log_prob = replayed.distribution.log_prob(action, clip=False) - log_stretch(
        actor, replayed.action
    )
    columns = {"nll": -log_prob, **replayed.distribution.agreement(action)}
    columns = {name: values[rows] for name, values in columns.items()}
    columns |= {
        n: torch.tensor(getattr(block, n)) for n in ("lengths", "terminated", "has_final_obs")
    }
    if "reward" in block.columns:
        columns["reward"] = torch.tensor(block.columns["reward"], dtype=torch.float64)
    if weighs:
        ours = columns["accuracy"].log() if greedy else -columns["nll"]
        columns["log_ratio"] = ours.double() - _logged_log_prob(block, replayed.action)
    return columns


def log_stretch(actor: Actor, action: dict[str, Tensor]) -> Tensor:
    """Turns a density over the model's actions into one over the data's."""
    total = torch.zeros(())
    for name, values in action.items():
        if values.is_floating_point() and actor.chain.inverses(name):
            above, below = (actor.in_data_units(name, values + step) for step in (0.01, -0.01))
            total = total + ((above - below).abs() / 0.02).log().reshape(len(values), -1).sum(1)
    return total


def _logged_log_prob(block: Episodes, action: dict[str, Tensor]) -> Tensor:
    name = next(name for name in _PROBABILITIES if name in block.columns)
    values = torch.tensor(block.columns[name], dtype=torch.float64)
    values = values if name == "action_logp" else values.log()
    is_density = any(part.is_floating_point() for part in action.values())
    if not (possible := values.isfinite() & (is_density | (values < 1e-3))).all():
        raise DataError(
            f"{block.place(name, int((~possible).nonzero()[0]))}: '{name}' must give the logged "
            f"action a probability above 0{'' if is_density else ' and at most 1'}. Repair the "
            "column, or remove it."
        )
    return values


def _for_critic(
    actor: Actor, replayed: Replayed, block: Episodes, greedy: bool, generator: torch.Generator
) -> Columns:
    actions, count = actor.network.head.actions, len(replayed.features)
    if greedy:
        candidates = [replayed.distribution.mode()]
    else:
        # Evenly spaced draws from a random start cover the distribution well.
        start = torch.rand(count, actions.size, generator=generator)
        noises = ((start + k / _SAMPLED_ACTIONS) % 1 for k in range(_SAMPLED_ACTIONS))
        candidates = [replayed.distribution.sample(noise.clamp(1e-6, 1 - 1e-6)) for noise in noises]
    return {
        "features": replayed.features,
        "candidates": torch.stack([actions.encode(action) for action in candidates], 1),
        "action": actions.encode(column_names.nest("action", replayed.action))[_step_rows(block)],
    }


def _estimate(result: dict[str, Any], columns: Columns, gamma: float, fqe_updates: int) -> None:
    lengths, terminated = columns["lengths"].numpy(), columns["terminated"].numpy()
    ratios = columns["log_ratio"].numpy() if "log_ratio" in columns else None
    logged, estimates = (
        Logged(lengths, columns["reward"].numpy(), gamma, ratios),
        result["estimates"],
    )
    result |= {"episodes": len(lengths), "data_return": logged.own_return()}
    if ratios is not None:
        estimates |= {
            "is": logged.importance_sampling(),
            "wis": logged.weighted_importance_sampling(),
        }
        result["effective_sample_size"] = logged.effective_episodes
    transitions = _transitions(columns, gamma) if "features" in columns else None
    if transitions and transitions.discounts.isnan().all():
        result["left_out"] |= dict.fromkeys(
            ("dr", "fqe"), "no step has a next observation or terminates"
        )
    elif transitions:
        critic = FittedQ(transitions, gamma, fqe_updates)
        estimates |= {} if ratios is None else {"dr": logged.doubly_robust(*critic.per_step())}
        estimates["fqe"] = critic.estimate()
        if fqe_updates < critic.updates_needed:
            result["warnings"].append(
                f"{fqe_updates:,} updates are too few for this horizon, so fqe and its interval "
                f"cannot be trusted. Give --fqe-updates {critic.updates_needed} (fqe_updates=)."
            )

    warnings = result["warnings"]
    if len(lengths) < _FEWEST_EFFECTIVE_EPISODES:
        warnings.append(f"With {len(lengths)} episodes, no estimate or interval can be trusted.")
    elif ratios is not None and logged.effective_episodes < _FEWEST_EFFECTIVE_EPISODES:
        warnings.append(
            f"The effective sample size is {logged.effective_episodes:.1f} of {len(lengths)} "
            "episodes, so is, wis and dr cannot be trusted: few logged episodes act as this "
            "policy would."
        )
    if "fqe" in estimates and result.get("accuracy", 1) < 0.2:
        warnings.append("The data seldom takes this policy's action, so fqe rests on guesses.")
    if np.mean(gamma**lengths * ~terminated) > 0.05:
        warnings.append(
            "Many episodes are cut short. fqe counts the rewards that would follow, and the "
            "others do not."
        )


def _transitions(columns: Columns, gamma: float) -> Transitions:
    lengths, has_final = columns["lengths"].numpy(), columns["has_final_obs"]
    rows = cols.ranges(cols.offsets_of(lengths + has_final.numpy())[:-1], lengths)
    discounts = torch.full((len(rows),), float(gamma))
    at_end = torch.where(columns["terminated"], 0, torch.where(has_final, float(gamma), torch.nan))
    discounts[np.cumsum(lengths) - 1] = at_end
    parts = columns["features"], columns["candidates"], torch.from_numpy(rows), columns["action"]
    return Transitions(*parts, columns["reward"].float(), discounts, lengths)
