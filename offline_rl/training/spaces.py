"""Settles the action space, between what the data shows and what the environment declares."""

import dataclasses
from collections.abc import Container, Mapping

import numpy as np
import torch

from offline_rl.connectors.base import Stats
from offline_rl.connectors.builtin.ranges import ScaleObs
from offline_rl.connectors.graph.chain import Chain
from offline_rl.core import column_names
from offline_rl.core.errors import DataError, UserError, warn
from offline_rl.core.specs import Space, Spaces, Spec, squeezed
from offline_rl.data.source import Source
from offline_rl.data.stats import MOST_COUNTED, DatasetStats
from offline_rl.evaluation.online import check_actions
from offline_rl.inference.actor import EnvSpec
from offline_rl.loader import fitting


def expected_in_data(declared: Spaces, normalized: bool) -> Spaces:
    """The spaces that the logged actions should lie in."""
    actions = {name: declared[name] for name in column_names.under("action", declared)}
    if not normalized:
        return actions
    continuous = [name for name, space in actions.items() if not space.discrete]
    if not continuous or not all(np.isfinite(actions[name].bounds).all() for name in continuous):
        raise UserError(
            "--action-scale normalized stretches [-1, 1] over the environment's bounds, so it "
            "needs an --env (env=) with bounded continuous actions."
        )
    for name in continuous:
        actions[name] = dataclasses.replace(actions[name], low=(-1,), high=(1,))
    return actions


def check_shapes(
    declared: Spaces, specs: Mapping[str, Spec], group: str, labelled: Container[str] = ()
) -> None:
    """Raises unless the data's `group`, `obs` or `action`, has the environment's shapes.

    The data may lack parts of the observation.
    """
    # An environment's text has no shape to compare.
    in_data = [name for name in column_names.under(group, specs) if name not in labelled]
    in_env = column_names.under(group, declared)
    # JSON logs keep no difference between a Tuple of numbers and a vector.
    if in_data == ["obs"] and "obs/0" in in_env and specs["obs"].shape == (len(in_env),):
        return
    same_parts = set(in_data) == set(in_env) if group == "action" else set(in_data) <= set(in_env)
    if same_parts and all(
        squeezed(specs[name].shape) == squeezed(declared[name].shape) for name in in_data
    ):
        return
    data_shapes = ", ".join(f"'{name}' {list(specs[name].shape)}" for name in in_data)
    env_shapes = ", ".join(f"'{name}' {list(declared[name].shape)}" for name in in_env)
    raise UserError(
        f"The data has {data_shapes}, but the environment has {env_shapes}. Check --env (env=)."
    )


def of_data(
    chain: Chain, stats: DatasetStats, expected: Spaces, normalized: bool, action_space: str
) -> Spaces:
    """The spaces of the logged actions.

    Discrete parts are as declared. Continuous ones span the data, within what is declared.
    """
    spaces = {}
    for name in sorted(column_names.under("action", chain.inputs), key=column_names.natural_key):
        spec = chain.inputs[name]
        declared = expected.get(name)
        if declared is None:
            spaces[name] = _inferred(name, spec, stats, action_space)
        elif declared.discrete:
            if name in stats.outside:
                raise DataError(f"{stats.outside[name]} Check --env (env=), or repair the data.")
            spaces[name] = dataclasses.replace(declared, shape=spec.shape)
        else:
            logged = stats.ranges[name]
            low, high = np.clip([logged.low, logged.high], *declared.bounds)
            spaces[name] = Space.of(False, spec.shape, "float32", low, high)
            if name in stats.outside:
                warn(f"{stats.outside[name]} Such actions are clipped to it.")
            elif not normalized:
                _warn_if_normalized(spaces[name], declared)
    if "action_mask" in chain.outputs:
        return _fitted_to_mask(spaces, chain.output_specs["action_mask"], bool(expected))
    return spaces


def _inferred(name: str, spec: Spec, stats: DatasetStats, action_space: str) -> Space:
    low, high, is_whole = stats.ranges[name]
    if action_space == "continuous":
        return Space.of(False, spec.shape, "float32", low, high)
    if action_space == "auto":
        return stats.inferred_space(name, spec.shape, spec.dtype)
    space = stats.inferred_space(name, spec.shape, "int64")
    if not space.discrete:
        raise UserError(
            f"'{name}' is a vector with {'too many values' if is_whole else 'fractions'}, so it "
            "cannot be discrete. Leave out --action-space (action_space=)."
        )
    return space


def logged_choices(chain: Chain, stats: DatasetStats, actions: Spaces) -> tuple[bool, ...] | None:
    """An action mask that allows only the choices in the data. None if no mask is called for."""
    if "action_mask" in chain.outputs or any(map(chain.inverses, actions)):
        return None
    mask: list[bool] = []
    for name, space in actions.items():
        if not space.discrete:
            continue
        counts = stats.counts.get(name)
        for low, high in zip(*space.bounds, strict=True):
            choices = range(int(low), int(high) + 1)
            if counts is not None and len(counts) <= MOST_COUNTED:
                mask += [choice in counts for choice in choices]
            else:
                mask += [True] * len(choices)
    return None if all(mask) else tuple(mask)


def of_model(chain: Chain, data_spaces: Spaces, source: Source) -> Spaces:
    """The data's spaces, after the connectors that change actions."""
    spaces = dict(data_spaces)
    for name, space in data_spaces.items():
        stages = chain.inverses(name)[::-1]
        if not stages:
            continue
        if any(len(stage.inputs) > 1 for stage in stages):
            spaces[name] = _measured(chain, name, source)
            continue
        bounds = np.reshape(space.bounds, (2, *space.shape))
        ends = torch.from_numpy(bounds.astype(chain.inputs[name].dtype))
        for stage in stages:
            ends = stage(ends)
        spec = stages[-1].spec
        low = ends.amin(0).numpy()
        high = ends.amax(0).numpy()
        spaces[name] = Space.of(not spec.is_float, spec.shape, spec.dtype, low, high)
    return spaces


def _measured(chain: Chain, name: str, source: Source) -> Space:
    """Measures the range of an action that depends on other columns, in a pass over the data."""
    connectors = [*chain.connectors, _Range(column=name)]
    measuring = fitting.fitted_chain(connectors, source, chain.stats, chain.chunk)
    stats = measuring.stages[measuring.outputs[name]].stats
    spec = chain.output_specs[name]
    return Space.of(not spec.is_float, spec.shape, spec.dtype, stats["low"], stats["high"])


@dataclasses.dataclass(frozen=True)
class _Range(ScaleObs):
    """Changes nothing, and keeps the lowest and highest values as its statistics."""

    def finish(self, summary: Stats) -> Stats:
        return summary

    def __call__(self, values: torch.Tensor, **stats: torch.Tensor) -> torch.Tensor:
        return values


def env_spec(
    declared: Spaces, data_spaces: Spaces, inputs: Mapping[str, Spec], normalized: bool
) -> EnvSpec:
    """What the policy takes and gives: as declared, or else as in the data."""
    actions = {name: declared.get(name, space) for name, space in data_spaces.items()}
    observations = {
        name: Spec(declared[name].shape, declared[name].dtype)
        for name in column_names.under("obs", declared)
        if name in inputs
    }
    return EnvSpec(actions, observations, normalized)


def saved_if_compatible(saved: Spaces, new: Spaces) -> Spaces:
    """A resumed run keeps its action space. If it cannot, comparing the two runs reports that."""
    try:
        check_actions(new, saved)
    except UserError:
        return new
    return saved


def _warn_if_normalized(used: Space, declared: Space) -> None:
    reach = np.abs(used.bounds).max()
    limit = np.abs(declared.bounds).max()
    if 0.9 <= reach <= 1 + 1e-6 and 1.2 < limit < np.inf:
        warn(
            f"The data's actions fill only ±1 of the environment's ±{limit:g}. If they were logged "
            "before rescaling, as RLlib does, train with --action-scale normalized (action_scale=)."
        )


def _fitted_to_mask(spaces: Spaces, mask: Spec, is_declared: bool) -> Spaces:
    """Widens a single inferred action to the mask's length. Any other mismatch is an error."""
    choices = 0
    for space in spaces.values():
        if space.discrete:
            low, high = space.bounds
            choices += int((high - low + 1).sum())
    only = spaces.get("action")
    may_widen = not is_declared and len(mask.shape) == 1 and choices <= mask.shape[0]
    if may_widen and only and only.discrete and only.size == 1:
        # The data need not take every action, but the mask counts them all.
        return {"action": dataclasses.replace(only, high=(only.low[0] + mask.shape[0] - 1,))}
    if mask.shape != (choices,):
        raise UserError(
            f"The action mask has shape {list(mask.shape)}, but there are {choices} discrete "
            "choices."
        )
    return spaces
