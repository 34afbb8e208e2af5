"""Settles the action space, between what the data shows and what the environment declares."""

import dataclasses
import functools
from collections.abc import Container, Mapping

import numpy as np
import torch

from offline_rl.connectors.base import Stats
from offline_rl.connectors.builtin.actions import ActionMask
from offline_rl.connectors.builtin.observations import ScaleObs
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, UserError
from offline_rl.core.specs import Space, Spaces, Spec, squeezed
from offline_rl.data.source import Source
from offline_rl.data.stats import MOST_COUNTED, DatasetStats
from offline_rl.envs import making
from offline_rl.inference.actor import EnvSpec
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.opening import Survey
from offline_rl.training import agreeing
from offline_rl.training.settings import Settings
from offline_rl.training.start import Start

_NEARLY_WHOLE = 0.98


def declared_by(settings: Settings, source: Source) -> Spaces:
    """The environment's spaces, or else those that the data stores."""
    stored = source.spaces
    if settings.action_space != "auto":
        return {name: stored[name] for name in column_names.under("obs", stored)}
    if settings.env is None:
        return stored
    with making.create(settings.env) as env:
        declared = making.spaces_of(env)
    check_shapes(declared, source.schema.specs, "action")
    agreeing.check_pixels(source, declared)
    return declared


def of_policy(
    plan: BatchPlan,
    survey: Survey,
    settings: Settings,
    declared: Spaces,
    expected: Spaces,
    start: Start,
) -> tuple[Spaces, EnvSpec]:
    """The spaces of the model's actions, and what the policy takes from and gives to its caller."""
    chain, stats = plan.chain, survey.stats
    assert stats is not None
    normalized = settings.action_scale == "normalized"
    logged = _of_data(chain, stats, expected, settings.action_space)
    if settings.online_steps:
        logged = _with_whole_range(logged, expected)
    _refuse_masked_actions(survey.source, plan, logged)
    model_actions, env_spec = start.actions(
        _of_model(chain, logged, survey.source),
        _env_spec(declared, logged, chain.inputs, normalized),
        is_declared=bool(expected),
        has_mask="action_mask" in chain.outputs,
    )
    allowed = None if expected else _logged_choices(chain, stats, model_actions)
    return model_actions, dataclasses.replace(env_spec, allowed=start.allowed(allowed))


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


def _of_data(chain: Chain, stats: DatasetStats, expected: Spaces, action_space: str) -> Spaces:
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
    if "action_mask" in chain.outputs:
        return _fitted_to_mask(spaces, chain.output_specs["action_mask"], bool(expected))
    return spaces


def _with_whole_range(logged: Spaces, expected: Spaces) -> Spaces:
    """Widens continuous actions to the environment's bounds, since online play may need them."""
    spaces = dict(logged)
    for name, space in logged.items():
        if not space.discrete:
            declared = expected[name].bounds
            low, high = np.where(np.isfinite(declared), declared, space.bounds)
            # Bounds that nearly match are kept, so that an offline run can be resumed online.
            if (np.ptp(space.bounds, axis=0) < _NEARLY_WHOLE * (high - low)).any():
                spaces[name] = Space.of(False, space.shape, space.dtype, low, high)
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


def _logged_choices(chain: Chain, stats: DatasetStats, actions: Spaces) -> tuple[bool, ...] | None:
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


def _of_model(chain: Chain, data_spaces: Spaces, source: Source) -> Spaces:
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
    specs, samples = source.schema.specs, source.example.columns
    measuring = fitting.fitted(
        build(connectors, specs, chain.stats, samples, chunk=chain.chunk), source
    )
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


def _env_spec(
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


def _refuse_masked_actions(source: Source, plan: BatchPlan, spaces: Spaces) -> None:
    """Checks that a stored mask allows every logged action. A computed mask is not checked."""
    if "action_mask" not in plan.outputs:
        return
    stage = plan.chain.stages.get(plan.outputs["action_mask"])
    if stage is not None and not isinstance(stage.connector, ActionMask):
        return
    column = stage.connector.column if stage else "action_mask"
    check = functools.partial(_check_mask, column, spaces)
    for _ in source.map(check, source.request(plan.wanted)):
        pass


def _check_mask(column: str, spaces: Spaces, block: Episodes) -> None:
    if column not in block.columns:
        return
    mask = cols.unpacked(block.columns[column])
    if column_names.root(column) == "obs":
        mask = mask[block.obs_rows]
    steps = np.arange(block.steps)
    # The mask lists the choices of each discrete component in turn.
    first_choice = 0
    for name, space in spaces.items():
        if not space.discrete:
            continue
        components = block.columns[name].reshape(block.steps, -1).T.astype(np.int64)
        lows, highs = np.array(space.bounds, np.int64)
        for taken, low, high in zip(components, lows, highs, strict=True):
            forbidden = mask[steps, first_choice + taken - low] == 0
            if forbidden.any():
                raise DataError(
                    f"{block.place(name, int(forbidden.argmax()))}: '{column}' forbids the action "
                    "that was taken. A mask must be nonzero for the allowed actions."
                )
            first_choice += high - low + 1
