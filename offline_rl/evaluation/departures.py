"""Where a policy acts otherwise than the log, in the states that the log has."""

from typing import Any

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.inference.policy import Policy

_MOST_SWITCHES = 8


def describe(policy: Policy, logged: Array, own: Array, is_rare: Array) -> dict[str, Any]:
    """Sums up how the policy's `own` actions differ from the `logged`, both `[steps, width]`.

    `switches` are the commonest changes of a discrete choice, each as a share of all steps.
    `shifts` have the mean and the typical size of the change in a continuous one, each as a share
    of its range.
    """
    actions = policy._actor.network.head.actions
    switches = []
    shifts = []
    start = 0
    for name, component in zip(actions.names, actions.components, strict=True):
        for dimension in range(component.space.size):
            label = f"{name}[{dimension}]" if component.space.shape else name
            columns = slice(start, start + component.choices)
            start = columns.stop
            if not component.space.discrete:
                change = (own[:, columns] - logged[:, columns]) / 2
                size = float(np.sqrt(np.mean(change**2)))
                shifts.append({"action": label, "mean": float(change.mean()), "size": size})
                continue
            vocabulary = policy._features.labels.get(name)
            low = int(component.low[dimension])
            choices = vocabulary.labels if vocabulary else range(low, low + component.choices)
            switches += _switches(label, choices, logged[:, columns], own[:, columns])
    switches.sort(key=lambda switch: -switch["share"])
    described = {"rare_share": float(is_rare.mean()), "shifts": shifts}
    if not shifts:
        described["same_share"] = float((logged == own).all(1).mean())
    return described | {"switches": switches[:_MOST_SWITCHES]}


def _switches(label: str, choices: Any, logged: Array, own: Array) -> list[dict[str, Any]]:
    # The last stands for a logged choice that the policy does not have.
    names = [*choices, None]
    before = np.where(logged.any(1), logged.argmax(1), len(choices))
    pairs, counts = np.unique(before * len(names) + own.argmax(1), return_counts=True)
    return [
        {"action": label, "logged": names[old], "policy": names[new], "share": count / len(own)}
        for old, new, count in zip(*np.divmod(pairs, len(names)), counts.tolist(), strict=True)
        if old != new
    ]
