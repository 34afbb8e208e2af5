"""Arrays with two leading axes: `[episodes, steps, ...]`, or `[steps, environments, ...]`."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.errors import MalformedError
from offline_rl.core.specs import Array
from offline_rl.data.blocks import Block
from offline_rl.data.options import ReadOptions
from offline_rl.data.questions import Answer, Question
from offline_rl.data.reading import Reading
from offline_rl.data.tables import roles, steps

# By name. Each has a `shape` and `nbytes`, and need not be read yet.
Arrays = Mapping[str, Any]
# Reads some rows of such an array.
Load = Callable[[Any, Any], Any]

_LENGTHS = re.compile(r"((episode|ep|traj|trajectory|seq)_)?(lengths?|lens)")
# How much of the observations is looked at, to see along which axis they change less.
_ROWS_COMPARED = 8


def leading_shape(arrays: Arrays, sources: roles.Sources, options: ReadOptions) -> tuple[int, ...]:
    """The sizes of the two axes that index the steps, or `()` for arrays with one row a step."""

    def shape_of(*names: str) -> tuple[int, ...]:
        found = [ours for name in names for ours in column_names.under(name, sources)]
        return tuple(getattr(arrays[roles.used(sources, found)[0]], "shape", ())) if found else ()

    obs, action = shape_of("obs"), shape_of("action")
    if len(obs) < 2 or len(action) < 2:
        return ()
    if options.time_axis is not None:
        return action[:2]
    if tuple(np.subtract(obs[:2], action[:2])) not in ((0, 0), (0, 1), (1, 0)):
        return ()
    # Rewards and flags are scalars, so their shape decides. Without them, go by the ranks of the
    # observation and the action, taking a step's observation to be at least a vector.
    if marks := shape_of("reward", *roles.FLAGS):
        return action[:2] if marks[:2] == action[:2] and action[1] > 1 else ()
    is_long = action[1] > 1 and not shape_of("t", "episode_id")
    return action[:2] if len(obs) > 2 and (len(action) > 2 or len(obs) == 3) and is_long else ()


def read(
    arrays: Arrays, load: Load, shape: tuple[int, ...], place: str, options: ReadOptions
) -> Iterator[Block]:
    """Reads arrays whose `leading_shape` is `shape`. The other axis gives the `env_id`."""
    sources = roles.resolve(arrays, options, place)
    role_of = roles.roles_by_source(sources)
    of_lengths = [arrays[n] for n in filter(_LENGTHS.fullmatch, arrays)]
    of_lengths = [each for each in of_lengths if getattr(each, "shape", ())[:2] != shape]
    lengths = load(of_lengths[0], slice(None)) if of_lengths else None
    per_step = {
        name: array
        for name, array in arrays.items()
        if role_of.get(name) == "obs" or getattr(array, "shape", ())[:2] == shape
    }
    if unfit := [name for name in role_of if name not in per_step]:
        raise MalformedError(f"expected '{unfit[0]}' to start with the axes {list(shape)}")
    left_out = dict.fromkeys(arrays.keys() - per_step.keys(), "not one value a step")
    axis = options.time_axis
    if axis is None:
        axis = 1 if lengths is not None else _time_axis(per_step, load, role_of, shape)
    if axis is None:
        yield Reading(questions=(_question(place, shape),))
        axis = 1
    yield Reading(left_out=left_out, decisions=(f"axis {axis} of the arrays is time",))

    nbytes = sum(array.nbytes for array in per_step.values())
    options.require_room(nbytes // shape[0], place)
    count = max(1, options.block_bytes * shape[0] // nbytes)
    for start in range(0, shape[0], count):
        stop = min(shape[0], start + count)
        positions = np.indices((stop - start, shape[1])).reshape(2, -1)
        positions[0] += start
        is_step = slice(None) if lengths is None else positions[axis] < lengths[positions[1 - axis]]
        table = {"env_id": positions[1 - axis]}
        for name, array in per_step.items():
            has_final = array.shape[axis] == shape[axis] + 1
            rows = load(array, slice(start, stop + (has_final and axis == 0)))
            if has_final:
                table[f"next.{name}"] = _flat(np.delete(rows, 0, axis))
                rows = np.delete(rows, -1, axis)
            table[name] = _flat(rows)
        table = {name: column[is_step] for name, column in table.items()}
        numbers = positions[0] * shape[1] + positions[1] + 1
        yield from steps.to_steps(table, f"{place}, flattened row", numbers[is_step], options)


def _flat(rows: Array) -> Array:
    return rows.reshape(-1, *rows.shape[2:])


def _time_axis(
    arrays: Arrays, load: Load, role_of: Mapping[str, str], shape: tuple[int, ...]
) -> int | None:
    """Which of the two leading axes is time, or None if nothing shows it.

    It is the axis that has one more observation than actions, or whose last entries all have an end
    flag, or along which the observations change much less.
    """
    obs = next(arrays[name] for name in role_of if role_of[name] == "obs")
    for axis in (0, 1):
        if obs.shape[axis] == shape[axis] + 1 or shape[1 - axis] == 1:
            return axis
    flags = [
        load(arrays[name], slice(None)) != 0 for name in role_of if role_of[name] in roles.FLAGS
    ]
    ended = np.any([each.reshape(shape) for each in flags], axis=0)
    for axis in (0, 1) if flags else ():
        if ended.take(-1, axis).all() and not ended.take(0, axis).all():
            return axis
    corner = np.nan_to_num(load(obs, slice(0, _ROWS_COMPARED))[:, :_ROWS_COMPARED].astype(float))
    moves = [np.abs(np.diff(corner, axis=axis)).mean() for axis in (0, 1)]
    return int(np.argmin(moves)) if 2 * min(moves) < max(moves) else None


def _question(place: str, shape: tuple[int, ...]) -> Question:
    answers = (
        Answer(f"they are {shape[0]} episodes of {shape[1]} steps", {"time_axis": 1}),
        Answer(f"they are {shape[0]} steps of {shape[1]} environments", {"time_axis": 0}),
    )
    problem = f"the arrays start with the axes {list(shape)}, and nothing shows which one is time"
    return Question("order", place, problem, answers, topic="axes")
