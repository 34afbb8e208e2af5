"""Measures how a policy's actions differ from the logged ones, in the logged states."""

from typing import Any

import numpy as np

from offline_rl.evaluation.encoding import ActionCoder
from offline_rl.evaluation.log import NEVER_LOGGED, Actions, Decisions

_MOST_SWITCHES = 8


def distance(logged: Actions, decisions: Decisions) -> float:
    """The share of discrete actions that differ, plus the mean L2 gap between continuous ones."""
    drawn = decisions.drawn
    gaps = np.linalg.norm(drawn.amounts - logged.amounts[:, None], axis=-1)
    return float(np.mean(drawn.choice != logged.choice[:, None]) + gaps.mean())


def energy_score(logged: Actions, decisions: Decisions) -> float:
    """A proper scoring rule (Gneiting and Raftery 2007), lowest for the logger's distribution."""
    among_draws = np.mean([distance(each, decisions) for each in decisions.draws])
    return distance(logged, decisions) - float(among_draws) / 2


def describe(coder: ActionCoder, logged: Actions, decisions: Decisions) -> dict[str, Any]:
    """Sums up how the policy's first draws differ from the logged actions.

    `switches` are the commonest changes of discrete action, each as a share of all steps. `shifts`
    have the mean change and the mean absolute change of each continuous entry, in its own units.
    """
    own = decisions.draws[0]
    changes = (own.amounts - logged.amounts) * coder.spread
    shifts = [
        {"action": name, "mean": float(change.mean()), "size": float(np.abs(change).mean())}
        for name, change in zip(coder.amount_names, changes.T, strict=True)
    ]
    is_switch = own.choice != logged.choice
    pairs = np.column_stack([logged.choice, own.choice])[is_switch]
    distinct, counts = np.unique(pairs, axis=0, return_counts=True)
    switches = [
        {
            "logged": _label(coder, distinct[index, 0]),
            "policy": _label(coder, distinct[index, 1]),
            "share": float(counts[index] / len(is_switch)),
        }
        for index in np.argsort(-counts, kind="stable")[:_MOST_SWITCHES]
    ]
    described: dict[str, Any] = {"switches": switches, "shifts": shifts}
    if not shifts:
        described["same_share"] = float(1 - is_switch.mean())
    return described


def _label(coder: ActionCoder, choice: int) -> Any:
    """None stands for an action that the log does not have."""
    if choice == NEVER_LOGGED:
        return None
    entries = coder.labels[choice]
    return entries[0] if len(entries) == 1 else entries
