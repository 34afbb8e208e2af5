"""Checks that the data's actions, pixels and rewards are in the environment's units."""

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.errors import DataError, UserError
from offline_rl.core.specs import Array, Spaces
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats

# A logger's noise may carry this share of its actions past the bounds, where they were clipped.
_MOST_CLIPPED = 0.5
# Rewards that are this many times larger or smaller, at most and on average, are in other units.
_OTHER_UNITS = 20


def action_scale(source: Source, stats: DatasetStats, declared: Spaces) -> str:
    """Resolves `action_scale="auto"` to `raw` or `normalized`. Raises if the data is ambiguous."""
    for name in column_names.under("action", declared):
        space = declared[name]
        if space.discrete:
            continue
        logged, limit = stats.ranges[name], np.abs(space.bounds).max()
        reach = np.abs([logged.low, logged.high]).max()
        is_unit = 0.9 <= reach <= 1 + 1e-6 and logged.low.min() < 0
        if is_unit and np.isfinite(limit) and (limit > 1.2 or name in stats.outside):
            # RLlib logs an action before it stretches it over the bounds.
            if source.format.startswith("rllib"):
                return "normalized"
            raise UserError(
                f"The data's '{name}' fills ±1, and the environment takes {space}. If ±1 stood for "
                "its bounds, add --action-scale normalized (action_scale=). If the actions were "
                "applied as they are, add --action-scale raw."
            )
        if name in stats.outside and stats.outside[name].count > _MOST_CLIPPED * stats.steps:
            raise DataError(
                f"{stats.outside[name]} That is most of the actions, so they seem to be in other "
                "units. Convert them, or to have them clipped add --action-scale raw "
                "(action_scale=)."
            )
    return "raw"


def check_pixels(source: Source, declared: Spaces) -> None:
    """Raises if one of the data and the environment has pixels up to 1, and the other to 255."""
    for name in column_names.under("obs", declared):
        spec = source.schema.specs.get(name)
        if spec is None or not spec.is_picture:
            continue
        in_env = float(np.max(declared[name].bounds))
        in_data = float(source.example.columns[name].max()) if spec.is_float else 255
        is_dimmer = spec.is_float and 0 < in_data <= 1 and in_env == 255
        if is_dimmer or (in_env == 1 and in_data > 2):
            raise UserError(
                f"The data's '{name}' has pixels up to {1 if is_dimmer else 255}, and the "
                f"environment's go up to {in_env:g}. Convert the data, or give an environment that "
                "scales its pictures as the logger did."
            )


def check_rewards(stats: DatasetStats, played: Array) -> None:
    """Refuses online play whose rewards are in other units than the log's."""
    logged_most = np.abs(stats.ranges["reward"][:2]).max()
    logged_mean = np.abs(stats.table["return"]).sum() / stats.steps
    most, mean = np.abs(played).max(), np.abs(played).mean()
    # A policy may well miss the log's rare rewards, or find a rare one that the log missed.
    is_smaller = 0 < _OTHER_UNITS * most < logged_most and _OTHER_UNITS * mean < logged_mean
    is_larger = 0 < _OTHER_UNITS * logged_most < np.quantile(np.abs(played), 0.98)
    if is_smaller or is_larger:
        raise UserError(
            f"The log's rewards reach {logged_most:.3g} and the environment's {most:.3g}, so they "
            "are in other units, and a critic cannot learn from both. Convert the log with "
            "Dataset.map, or the environment with gymnasium.wrappers.TransformReward."
        )
