"""Divides episodes into segments, by the value that a column has at their first step."""

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array
from offline_rl.data.reading import Reading
from offline_rl.data.tables import roles, scalars

_MOST_SEGMENTS, _QUANTILES = 8, 4
_MISSING = "(missing)"


def column_named(name: str, steps: Columns, reading: Reading) -> Column:
    """A column with one value a step, by its name in the data. It may be a part of a vector."""
    found = {
        ours: column
        for ours, column in steps.items()
        if ours[0] != "@" and "/@" not in ours and np.ndim(column[:1]) < 2
    }
    for role, sources in reading.roles.items():
        if role in found:
            found[sources[0]] = found.pop(role) if sources[0] != role else found[role]
        elif role in steps and steps[role].shape[1:] == (len(sources),):
            found |= dict(zip(sources, steps[role].T, strict=True))
    outcomes = [role for role in reading.roles if column_names.root(role) in ("action", "reward")]
    for role in outcomes:
        for source in reading.roles[role]:
            found.pop(source, None)
    for known, column in found.items():
        if roles.plain(name) in (roles.plain(known), roles.plain(known.removeprefix("obs/"))):
            return column
    raise UserError(
        f"There is no column {name!r} to divide by. Choose among: {roles.listing(list(found))}."
    )


def of(firsts: Column) -> dict[str, Array]:
    """By label, a mask of the episodes: for the commonest values, or else for each quartile."""
    if isinstance(firsts, pa.Array):
        texts, codes = scalars.distinct_values(firsts)
        commonest = np.argsort(-np.bincount(codes), kind="stable")
        if len(texts) > _MOST_SEGMENTS:
            commonest = commonest[: _MOST_SEGMENTS - 1]
        masks = {texts[code] or _MISSING: codes == code for code in commonest}
        masks["(all others)"] = ~np.isin(codes, commonest)
    else:
        numbers = firsts.astype(np.float64)
        masks = _of_numbers(numbers) | {_MISSING: np.isnan(numbers)}
    return {label: mask for label, mask in masks.items() if mask.any()}


def _of_numbers(numbers: Array) -> dict[str, Array]:
    values = np.unique(numbers[~np.isnan(numbers)])
    if len(values) <= _MOST_SEGMENTS:
        return {text: numbers == value for value, text in _printed(values, 7).items()}
    edges = np.unique(np.nanquantile(numbers, np.arange(1, _QUANTILES) / _QUANTILES))
    quantile = np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers))
    masks = [quantile == index for index in np.unique(quantile[quantile >= 0])]
    ranges = [(numbers[mask].min(), numbers[mask].max()) for mask in masks]
    texts = _printed(np.ravel(ranges), 5)
    labels = [f"{texts[low]} to {texts[high]}" for low, high in ranges]
    return dict(zip(labels, masks, strict=True))


def _printed(values: Array, digits: int) -> dict[float, str]:
    """Whole numbers in full, and others with `digits`, or as many more as tell them apart."""
    texts = {value: f"{value:.{digits}g}" if value % 1 else f"{value:.0f}" for value in values}
    return texts if len(set(texts.values())) == len(texts) else _printed(values, digits + 1)
