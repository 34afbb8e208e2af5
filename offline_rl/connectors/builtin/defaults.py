"""The connectors that are used when the user names none."""

from collections.abc import Container, Mapping, Sequence

from offline_rl.connectors.base import Connector
from offline_rl.connectors.builtin.actions import ActionMask
from offline_rl.connectors.builtin.observations import (
    MOST_CATEGORIES,
    DecodePNG,
    FrameStack,
    NormalizeObs,
    OneHot,
    OneHotAndNumber,
    Resize,
)
from offline_rl.connectors.builtin.tails import NormalizeLongTails
from offline_rl.core import column_names
from offline_rl.core.specs import Array, Spec

# Pictures whose longer side is 192 or more are resized so that it is 128. An hour of two cameras at
# 96x128 is 8 GB, and a CNN that is trained from scratch needs no higher resolution.
_LARGE_SIDE, _SMALL_SIDE = 192, 128


def usual_chain(
    specs: Mapping[str, Spec],
    ranges: Mapping[str, tuple[Array, Array, bool]],
    raw: Container[str] = (),
    plain: Container[str] = (),
) -> list[Connector]:
    """The default connectors for these columns.

    Large pictures are made small, grey frames are stacked, a Discrete observation is one-hot, and
    the rest is normalised. `ranges` has the lowest and highest values of the columns that may be
    one-hot. The `raw` columns are neither resized nor normalised. The `plain` ones get `OneHot` or
    `NormalizeObs`, and not the variants of those that append extra features.
    """
    chain: list[Connector] = []
    for name in column_names.under("obs", specs):
        spec = specs[name]
        if spec.encoding in ("text", "bytes") or name.endswith("/action_mask"):
            continue
        if spec.encoding:
            chain.append(DecodePNG(column=name))
        if name not in raw:
            chain += shrinking(name, spec)
        if _is_grey_frame(spec):
            chain.append(FrameStack(4, column=name))
        if name in raw:
            continue
        has_few_values = False
        if name in ranges:
            low, high, _ = ranges[name]
            has_few_values = high[0] - low[0] < MOST_CATEGORIES
        if name in plain or len(spec.shape) > 1 or spec.encoding:
            kind = OneHot if has_few_values else NormalizeObs
        else:
            kind = OneHotAndNumber if has_few_values else NormalizeLongTails
        chain.append(kind(column=name))
    return chain


def shrinking(name: str, spec: Spec) -> list[Connector]:
    """A `Resize` that shrinks large pictures at the same aspect ratio, or an empty list."""
    # Floats with many channels may be feature maps, which must stay whole.
    is_float_picture = spec.is_float and spec.is_channels_last_image
    if not (is_float_picture or (spec.dtype == "uint8" and spec.is_picture)):
        return []
    sides = spec.shape[:2] if spec.is_channels_last_image else spec.shape[1:]
    if max(sides) < _LARGE_SIDE:
        return []
    height, width = (max(8, round(side * _SMALL_SIDE / max(sides))) for side in sides)
    return [Resize(height, width, column=name)]


def _is_grey_frame(spec: Spec) -> bool:
    if spec.is_channels_last_image:
        return spec.shape[2:] in ((), (1,))
    return spec.is_image and spec.shape[0] == 1


def with_action_mask(chain: Sequence[Connector], specs: Mapping[str, Spec]) -> list[Connector]:
    """Puts `ActionMask()` first if the data has `obs/action_mask` and the chain has no mask."""
    has_mask = any(isinstance(connector, ActionMask) for connector in chain)
    if "obs/action_mask" in specs and not has_mask:
        return [ActionMask(), *chain]
    return list(chain)
