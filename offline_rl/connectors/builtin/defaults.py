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
)
from offline_rl.core import column_names
from offline_rl.core.specs import Array, Spec


def usual_chain(
    specs: Mapping[str, Spec],
    ranges: Mapping[str, tuple[Array, Array, bool]],
    raw: Container[str] = (),
) -> list[Connector]:
    """The default connectors for these columns.

    Grey frames are stacked, a Discrete observation is one-hot, and the rest is normalised.
    `ranges` has the lowest and highest values of the columns that may be one-hot. The
    `raw` columns are not normalised.
    """
    chain: list[Connector] = []
    for name in column_names.under("obs", specs):
        spec = specs[name]
        if spec.encoding in ("text", "bytes") or name.endswith("/action_mask"):
            continue
        if spec.encoding:
            chain.append(DecodePNG(column=name))
        is_grey_frame = spec.is_channels_last_image and spec.shape[2:] in ((), (1,))
        if is_grey_frame:
            chain.append(FrameStack(4, column=name))
        if name in raw:
            continue
        has_few_values = False
        if name in ranges:
            low, high, _ = ranges[name]
            has_few_values = high[0] - low[0] < MOST_CATEGORIES
        chain.append(OneHot(column=name) if has_few_values else NormalizeObs(column=name))
    return chain


def with_action_mask(chain: Sequence[Connector], specs: Mapping[str, Spec]) -> list[Connector]:
    """Puts `ActionMask()` first if the data has `obs/action_mask` and the chain has no mask."""
    has_mask = any(isinstance(connector, ActionMask) for connector in chain)
    if "obs/action_mask" in specs and not has_mask:
        return [ActionMask(), *chain]
    return list(chain)
