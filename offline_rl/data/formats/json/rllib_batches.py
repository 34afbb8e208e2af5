"""Writes episodes as RLlib's SampleBatches. `tables/records.py` reads them, as any record."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import UserError
from offline_rl.data.formats.base import check_text_can_be_dropped
from offline_rl.data.tables import packed

# Far below the reader's limit for a line.
_BATCH_BYTES = 2**25


def sample_batches(block: Episodes, first_id: int) -> Iterator[dict[str, Any]]:
    """One batch for each episode, or several for a large one. Text columns are left out."""
    if not block.ordered:
        raise UserError(
            "RLlib JSON would give these single transitions a time order that they lack. "
            "Write them as parquet or tfrecord."
        )
    text = [name for name, spec in block.specs.items() if spec.encoding in ("text", "bytes")]
    check_text_can_be_dropped(block, "RLlib JSON")
    columns = {name: column for name, column in block.columns.items() if name not in text}
    numbers = block.replace(columns=columns)
    step_bytes = sum(spec.nbytes for spec in numbers.specs.values())
    steps_in_batch = max(1, _BATCH_BYTES // step_bytes)
    for id_, episode in enumerate(numbers, first_id):
        for start in range(0, len(episode), steps_in_batch):
            stop = min(len(episode), start + steps_in_batch)
            if _observations_in(episode) == stop and stop - start > 1:
                # The last step has no next observation, so it takes a line of its own without one.
                yield _batch(episode, id_, start, stop - 1)
                start = stop - 1
            yield _batch(episode, id_, start, stop)


def _batch(episode: Episode, id_: int, start: int, stop: int) -> dict[str, Any]:
    steps = np.arange(start, stop)
    is_last = steps == len(episode) - 1
    columns = {
        name: column[start:stop]
        for name, column in episode.extras.items()
        if "/" not in name and name != "agent"
    }
    columns["actions"] = _rows(episode.actions, start, stop)
    if episode.rewards is not None:
        columns["rewards"] = episode.rewards[start:stop]
    columns["terminateds"] = is_last & episode.terminated
    columns["truncateds"] = is_last & episode.truncated
    columns["eps_id"] = np.full(len(steps), id_)
    columns["t"] = steps + episode.first_step

    batch: dict[str, Any] = {"type": "SampleBatch"}
    batch["obs"] = packed.pack(_rows(episode.obs, start, stop))
    if _observations_in(episode) > stop:
        batch["new_obs"] = packed.pack(_rows(episode.obs, start + 1, stop + 1))
    for name, column in columns.items():
        batch[name] = column.tolist() if isinstance(column, np.ndarray) else packed.pack(column)
    return batch


def _rows(value: Any, start: int, stop: int) -> Any:
    """These rows of an array, or of each array in a dict or tuple."""
    leaves = column_names.flatten("value", value)
    return column_names.nest("value", {name: leaf[start:stop] for name, leaf in leaves.items()})


def _observations_in(episode: Episode) -> int:
    return len(next(iter(column_names.flatten("obs", episode.obs).values())))
