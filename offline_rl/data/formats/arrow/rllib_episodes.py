"""RLlib's recorded episodes: one msgpack map a row, which may be a chunk of an episode."""

from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np

from offline_rl.core import column_names
from offline_rl.core.errors import MalformedError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import Block
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import packed, steps, values


def read(items: list[bytes], label: str, rows: Array, options: ReadOptions) -> Iterator[Block]:
    for item, row in zip(items, rows, strict=True):
        yield from skipping(_read_chunk(item, label, row, options), options)


def _read_chunk(item: bytes, label: str, row: int, options: ReadOptions) -> Iterator[Block]:
    with parsing(f"{label} {row}", "an episode that RLlib recorded"):
        state = msgpack.unpackb(item, object_hook=_array, strict_map_key=False)
        if "agent_episodes" in state:
            raise MalformedError(
                "RLlib's MultiAgentEpisode is not read; record rows or batches instead"
            )
        table = _series("action", state["actions"])
        count = len(next(iter(table.values())))
        if not count:
            return
        table |= _series("reward", state["rewards"])
        for name, column in _series("obs", state["observations"]).items():
            table |= {name: column[:-1], f"next_{name}": column[1:]}
        for name, series in (state.get("extra_model_outputs") or {}).items():
            table |= _series(name, series)
        last = np.arange(count) == count - 1
        table |= {
            "terminated": last & bool(state["is_terminated"]),
            "truncated": last & bool(state["is_truncated"]),
            "episode_id": [state["id_"]] * count,
            "t": state["t_started"] + np.arange(count),
            "module_id": [state.get("module_id")] * count,
        }
        yield from list(steps.to_steps(table, label, np.full(count, row), options))


def _series(name: str, series: dict[str, Any]) -> dict[str, Any]:
    """A series without its lookback, which repeats the end of the chunk before."""
    if column_names.root(name) != name:
        return {}
    columns = values.to_columns(name, series["data"])
    return {path: column[series["lookback"] :] for path, column in columns.items()}


def _array(fields: dict[Any, Any]) -> Any:
    """Decodes the maps in which msgpack-numpy stores arrays and scalars."""
    if b"nd" not in fields:
        return fields
    flat = np.frombuffer(fields[b"data"], packed.plain_dtype(fields[b"type"]))
    return flat.reshape(fields[b"shape"]) if fields[b"nd"] else flat[0]
