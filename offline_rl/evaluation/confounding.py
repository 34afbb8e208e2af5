"""Looks for a confounder: an unused column that predicts both the action and what follows it.

The logger may have decided by such a column. A policy that cannot see it would then be credited
with the column's effect.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from offline_rl.core.columns import Column
from offline_rl.core.specs import Array
from offline_rl.evaluation.behaviour import Behaviour
from offline_rl.evaluation.log import Log, standardised

_BINS, _MOST_LABELS, _MOST_CHOICES, _MOST_INPUTS = 6, 16, 16, 64
# A partial correlation counts only if its z-score and its size both exceed these.
_LEAST_Z, _LEAST_CORRELATION = 4.5, 0.04
# The outcome is a discounted return, so that noise in far-off rewards does not hide a correlation.
_DISCOUNT = 0.9


def reason_to_withhold(log: Log, behaviour: Behaviour, unused: Mapping[str, Column]) -> str | None:
    if not unused:
        return None
    count = min(log.choices, _MOST_CHOICES)
    one_hot = log.actions.choice[:, None] == np.arange(count)
    actions = np.column_stack([one_hot, log.actions.amounts])
    expected = np.column_stack([behaviour.probabilities[:, :count], behaviour.mean])
    known = np.column_stack([np.ones(log.steps), log.inputs[:, :_MOST_INPUTS], expected])
    given_state = _basis(known)
    given_action = _basis(np.column_stack([known, actions, actions**2]))
    surprises = _unexplained(actions - expected, given_state)
    returns = log.to_go(log.rewards, np.array([0, _DISCOUNT]))
    outcomes = _unexplained(standardised(returns), given_action)

    found = []
    for name, column in unused.items():
        indicators = _indicators(column, log.rewards)
        predicts_action = _are_linked(log, _unexplained(indicators, given_state), surprises)
        if predicts_action and _are_linked(log, _unexplained(indicators, given_action), outcomes):
            found.append(name)
    if not found:
        return None
    names = " and ".join(map(repr, found))
    subject = f"columns {names} predict" if len(found) > 1 else f"column {names} predicts"
    return (
        f"the unused {subject} both the action and the outcome, so the policy may be credited with "
        "another cause's effect. What was known before the action belongs in the observation "
        "(--column obs=A,B,C). What only follows from the action can be passed over with "
        "--ignore COLUMN (ignore=)"
    )


def _indicators(column: Column, rewards: Array) -> Array:
    """`[steps, K]`: the column as one-hot vectors, over its commonest values or quantile bins."""
    if isinstance(column, pa.Array):
        codes = column.dictionary_encode(null_encoding="encode").indices.to_numpy()
    else:
        numbers = np.nan_to_num(column.astype(np.float64), nan=np.inf)
        if np.allclose(standardised(numbers.clip(max=1e30)), standardised(rewards), atol=1e-3):
            # This is only the reward, in other units.
            return np.zeros((len(numbers), 0))
        edges = np.unique(numbers)
        if len(edges) > _MOST_LABELS:
            edges = np.sort(numbers)[len(numbers) * np.arange(1, _BINS) // _BINS]
        codes = np.searchsorted(edges, numbers)
    commonest = np.argsort(-np.bincount(codes))[:_MOST_LABELS]
    return np.asarray(codes[:, None] == commonest, np.float64)


def _basis(columns: Array) -> Array:
    """Orthonormal columns with the same span."""
    vectors, sizes, _ = np.linalg.svd(columns.astype(np.float64), full_matrices=False)
    return np.asarray(vectors[:, sizes > 1e-5 * sizes[0]])


def _unexplained(columns: Array, basis: Array) -> Array:
    """The residuals of regressing the columns on `basis`, without those that are nearly zero."""
    rest = columns - basis @ (basis.T @ columns)
    return np.asarray(rest[:, rest.std(0) > 1e-4])


def _are_linked(log: Log, first: Array, second: Array) -> bool:
    """Whether any column of `first` is significantly correlated with any column of `second`."""
    for column in second.T:
        # Summed by episode, since an episode's steps are not independent.
        sums = np.add.reduceat(first * column[:, None], np.flatnonzero(log.t == 0))
        z = np.abs(sums.sum(0)) / np.sqrt(np.square(sums - sums.mean(0)).sum(0) + 1e-30)
        correlations = np.abs(sums.sum(0)) / (log.steps * first.std(0) * column.std())
        if ((z > _LEAST_Z) & (correlations > _LEAST_CORRELATION)).any():
            return True
    return False
