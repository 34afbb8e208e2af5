"""The usual chain for some data."""

from collections.abc import Mapping, Sequence

from offline_rl.connectors.base import Connector
from offline_rl.connectors.builtin.actions import ActionMask
from offline_rl.connectors.builtin.observations import (
    MOST_CATEGORIES,
    ChannelsFirst,
    DecodePNG,
    FrameStack,
    NormalizeObs,
    OneHot,
)
from offline_rl.core import column_names
from offline_rl.core.specs import Array, Spec


def usual_chain(
    specs: Mapping[str, Spec], ranges: Mapping[str, tuple[Array, Array, bool]]
) -> list[Connector]:
    """Grey frames are stacked, a Discrete observation is one-hot, and the rest is normalised."""
    chain: list[Connector] = []
    for name in column_names.under("obs", specs):
        spec = specs[name]
        if spec.encoding in ("text", "bytes") or name.endswith("/action_mask"):
            continue
        if spec.encoding:
            chain.append(DecodePNG(column=name))
        if ChannelsFirst.is_needed(spec) and spec.shape[2:] in ((), (1,)):
            chain.append(FrameStack(4, column=name))
        few_values = name in ranges and ranges[name][1][0] - ranges[name][0][0] < MOST_CATEGORIES
        chain.append(OneHot(column=name) if few_values else NormalizeObs(column=name))
    return chain


def with_action_mask(chain: Sequence[Connector], specs: Mapping[str, Spec]) -> list[Connector]:
    """An observation key named `action_mask` is used as one without being asked for."""
    unused = "obs/action_mask" in specs and not any(isinstance(c, ActionMask) for c in chain)
    return [ActionMask(), *chain] if unused else list(chain)
