"""Scores logged steps under a policy, giving the columns that offline estimates are made from."""

import collections

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.builtin.tabular import FillMissing
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.source import Source
from offline_rl.evaluation.replay import Replay, Replayed
from offline_rl.inference.actor import Actor

# The columns that can give the logging policy's probability of each action.
PROBABILITY_COLUMNS = ("action_logp", "action_prob")
_SAMPLED_ACTIONS = 8
Scores = dict[str, Tensor]


def score(
    actor: Actor, source: Source, *, greedy: bool, with_ratios: bool, with_critic_inputs: bool
) -> Scores:
    """Runs the policy over all the data.

    Returns:
        For each episode, `lengths`, `terminated` and `has_final_obs`. For each step, `nll`, and
        `accuracy`, `mse` and `reward` where they apply. `with_ratios` adds each step's
        `log_ratio`. `with_critic_inputs` adds each step's encoded `action`, and each
        observation's `features` and `candidates`.
    """
    replay = Replay(actor, source)
    fills = any(isinstance(connector, FillMissing) for connector in actor.chain.connectors)
    generator = torch.Generator().manual_seed(0)
    collected: dict[str, list[Tensor]] = collections.defaultdict(list)
    for episodes in source.map():
        for block in episodes.in_blocks(4096):
            replayed = replay(block)
            _check_finite(block, fills)
            scores = _action_fit(replayed, block) | _outcomes(block)
            if with_ratios:
                log_prob = scores["accuracy"].log() if greedy else -scores["nll"]
                scores["log_ratio"] = log_prob.double() - _logged_log_prob(block, replayed.action)
            if with_critic_inputs:
                scores |= _critic_inputs(actor, replayed, block, greedy, generator)
            for name, values in scores.items():
                collected[name].append(values)
    return {name: torch.cat(parts) for name, parts in collected.items()}


def observation_rows(lengths: Array, has_final_obs: Array) -> Tensor:
    """The index of each step's observation, among observations that include the final ones."""
    starts = cols.offsets_of(lengths + has_final_obs)[:-1]
    return torch.from_numpy(cols.ranges(starts, lengths))


def _check_finite(block: Episodes, fills: bool) -> None:
    for name, column in block.columns.items():
        is_used = column_names.root(name) in ("obs", "action", "reward")
        if not is_used or not isinstance(column, np.ndarray):
            continue
        bad = block.not_finite(name, fills)
        if bad.any():
            raise DataError(
                f"{block.place(name, int(bad.argmax()))}: '{name}' is not finite. Repair it, or "
                "use --skip-bad."
            )


def _action_fit(replayed: Replayed, block: Episodes) -> Scores:
    """How well the policy predicts each logged action: `nll`, and `accuracy` or `mse`."""
    action = column_names.nest("action", replayed.action)
    model_log_prob = replayed.distribution.log_prob(action, clip=False)
    log_prob = model_log_prob - replayed.log_jacobian
    per_observation = {"nll": -log_prob, **replayed.distribution.agreement(action)}
    rows = observation_rows(block.lengths, block.has_final_obs)
    return {name: values[rows] for name, values in per_observation.items()}


def _outcomes(block: Episodes) -> Scores:
    """The logged rewards, and how each episode ended."""
    outcomes = {
        "lengths": torch.tensor(block.lengths),
        "terminated": torch.tensor(block.terminated),
        "has_final_obs": torch.tensor(block.has_final_obs),
    }
    if "reward" in block.columns:
        outcomes["reward"] = torch.tensor(block.columns["reward"], dtype=torch.float64)
    return outcomes


def _logged_log_prob(block: Episodes, action: dict[str, Tensor]) -> Tensor:
    """The logging policy's log-probability of each action, `[steps]`."""
    name = next(name for name in PROBABILITY_COLUMNS if name in block.columns)
    log_prob = torch.tensor(block.columns[name], dtype=torch.float64)
    if name == "action_prob":
        log_prob = log_prob.log()
    is_density = any(component.is_floating_point() for component in action.values())
    valid = log_prob.isfinite()
    if not is_density:
        valid &= log_prob < 1e-3
    if not valid.all():
        place = block.place(name, int((~valid).nonzero()[0]))
        allowed = "above 0" if is_density else "above 0 and at most 1"
        raise DataError(
            f"{place}: '{name}' must give the logged action a probability {allowed}. Repair the "
            "column, or remove it."
        )
    return log_prob


def _critic_inputs(
    actor: Actor, replayed: Replayed, block: Episodes, greedy: bool, generator: torch.Generator
) -> Scores:
    """What fitted Q evaluation reads. `fqe.Transitions` gives the shapes."""
    actions = actor.network.head.actions
    if greedy:
        candidates = [replayed.distribution.mode()]
    else:
        # Evenly spaced draws from a random start cover the distribution well.
        start = torch.rand(len(replayed.features), actions.size, generator=generator)
        candidates = []
        for draw in range(_SAMPLED_ACTIONS):
            noise = (start + draw / _SAMPLED_ACTIONS) % 1
            candidates.append(replayed.distribution.sample(noise.clamp(1e-6, 1 - 1e-6)))
    logged_actions = actions.encode(column_names.nest("action", replayed.action))
    return {
        "features": replayed.features,
        "candidates": torch.stack([actions.encode(action) for action in candidates], 1),
        "action": logged_actions[observation_rows(block.lengths, block.has_final_obs)],
    }
