"""Reconciles the connectors baked into prepared data with those given to a run or a loader."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from offline_rl.connectors import base
from offline_rl.connectors.base import Connector, Decoder
from offline_rl.connectors.builtin.observations import Resize
from offline_rl.connectors.graph import probing
from offline_rl.connectors.graph.building import build
from offline_rl.core import column_names, serialization
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.options import Packing
from offline_rl.data.source import Partition, ReadRequest, Source


def as_logged(source: Source) -> Source:
    """Presents prepared data with the schema that it had before baking, as an environment has.

    A policy needs the baked connectors to act, so its chain has them, and its batches skip them.
    """
    if not source.prepared:
        return source
    folder = source.prepared[0]
    baked = folder.example().baked
    wrap = functools.partial(_marked_as_baked, baked)
    return source.wrapped(wrap, known_example=folder.source_example(), baked=baked)


def _marked_as_baked(
    baked: Mapping[str, tuple[str, ...]], partition: Partition, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    for block in partition(dataclasses.replace(request, packing=request.packing or Packing())):
        yield block.replace(baked=baked) if isinstance(block, Episodes) else block


def later_connectors(source: Source) -> list[Connector] | None:
    """The connectors that `prepare` was given but could not bake. They are the default chain."""
    described = source.prepared[0].manifest.later_connectors if source.prepared else []
    return [base.restore(each) for each in described] or None


def with_baked(connectors: Sequence[Connector], source: Source) -> list[Connector]:
    """The chain for `as_logged` data: `connectors`, with the baked ones first if it lacks any."""
    described = _baked_descriptions(source)
    positions = _positions(connectors, described)
    first = [
        base.restore(each) if position is None or _is_resize(each) else connectors[position]
        for each, position in zip(described, positions, strict=True)
    ]
    _require_unchanged(first, source)
    others = [each for index, each in enumerate(connectors) if index not in positions]
    _check_not_enlarged(others, source)
    if None in positions:
        return first + others
    at_position = dict(zip(positions, first, strict=True))
    return [at_position.get(index, each) for index, each in enumerate(connectors)]


def without_baked(connectors: Sequence[Any], source: Source) -> list[Any]:
    """The list with None for each baked connector, so that the others keep their numbers.

    Decoders stay, since they skip a column that is already decoded.
    """
    positions = _positions(connectors, _baked_descriptions(source))
    _check_order(connectors, [position for position in positions if position is not None])
    given = [None if position is None else connectors[position] for position in positions]
    _require_unchanged(given, source)
    _check_not_enlarged([c for index, c in enumerate(connectors) if index not in positions], source)
    return [
        None if index in positions and not isinstance(each, Decoder) else each
        for index, each in enumerate(connectors)
    ]


def _require_unchanged(baked: Sequence[Any], source: Source) -> None:
    """Raises if the code of a baked connector has changed since the shards were made.

    `baked` has an item for each baked connector: the user's instance, or None if none was given.
    """
    described = _baked_descriptions(source)
    pairs = list(zip(baked, described, strict=True))
    if not any(given is not None and "origin" in each for given, each in pairs):
        return
    connectors = []
    # Stop at a connector whose code is not imported: those after it cannot be run either.
    with contextlib.suppress(UserError):
        for given, each in pairs:
            connectors.append(base.restore(each) if given is None else given)
    example = source.prepared[0].source_example()
    now = probing.described(build(connectors, example.specs, samples=example.columns))
    since = f"{source.prepared[0].name} was prepared"
    probing.require_unchanged(described, now, since, "prepare the data again")


def _check_order(connectors: Sequence[Any], positions: list[int]) -> None:
    """Raises if the list changes a column before a baked stage, which has already run on it."""
    for number, position in enumerate(positions):
        baked = base.as_connector(connectors[position])
        for index, item in enumerate(connectors[:position]):
            if item is None or index in positions[:number]:
                continue
            earlier = base.as_connector(item)
            roots = {column_names.root(each.writes) for each in (earlier, baked)}
            if len(roots) == 1 and not isinstance(earlier, Decoder):
                raise UserError(
                    f"The data was prepared with {baked._label()}, but this chain has "
                    f"{earlier._label()} before it. Put the prepared connectors first, or use the "
                    "data that it was prepared from."
                )


def _baked_descriptions(source: Source) -> list[dict[str, Any]]:
    described = source.prepared[0].manifest.connectors if source.prepared else []
    # A Resize that was saved with no `antialias` field did not antialias.
    return [
        each | {"fields": {"antialias": False} | each["fields"]} if _is_resize(each) else each
        for each in described
    ]


def _is_resize(description: Mapping[str, Any]) -> bool:
    return description.get("name") == serialization.name_of(Resize)


def _check_not_enlarged(others: Sequence[Any], source: Source) -> None:
    """Raises if a connector that is not baked wants more pixels than the shards have kept."""
    if not any(map(_is_resize, _baked_descriptions(source))):
        return
    specs = source.prepared[0].example().specs
    for resize in (each for each in others if isinstance(each, Resize)):
        for name in column_names.under(resize.column, specs):
            if not specs[name].is_image:
                continue
            height, width = specs[name].shape[1:]
            if resize.height > height or (resize.width or resize.height) > width:
                raise UserError(
                    f"'{name}' was prepared at {height}x{width}, so {resize._label()} would only "
                    "blur it. Prepare the data again with that connector (--resize)."
                )


def _positions(connectors: Sequence[Any], described: list[dict[str, Any]]) -> list[int | None]:
    """The index in `connectors` of each described connector, or None if it is not there."""
    given = [_identity(_described(each)) for each in connectors] if described else []
    positions: list[int | None] = []
    for wanted in map(_identity, described):
        free = (
            index for index, each in enumerate(given) if each == wanted and index not in positions
        )
        positions.append(next(free, None))
    return positions


def _described(item: Any) -> dict[str, Any]:
    try:
        return base.describe(base.as_connector(item))
    except UserError:
        # What cannot be saved was not baked.
        return {}


def _identity(description: Mapping[str, Any]) -> dict[str, Any]:
    """The description without its `origin`, since the same code may be in another file by now."""
    if _is_resize(description):
        # Ignore `antialias` when matching: the shards' setting is used, whatever the user gave.
        return {**description, "fields": {**description["fields"], "antialias": None}}
    return {key: value for key, value in description.items() if key != "origin"}
