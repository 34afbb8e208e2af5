"""`Provenance`: what a policy knows of the run and the data that it came from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from offline_rl.core import column_names
from offline_rl.data.reading import CATEGORY, PICTURE, is_time_format
from offline_rl.data.sketch import EpisodeSketch

# The keywords of `read` that carry over from a run's data to new data.
_RECALLED = (
    "columns", "kinds", "decimal", "policy", "fill", "suspect_rows", "episode_ids", "time_limit",
    "ends", "newest_first", "shift", "shift_rewards",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Provenance:
    """The run and the data that a policy came from. Acting needs none of it."""

    # What the run's configuration says under `data`.
    data: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    trained_on: EpisodeSketch | None = None
    # The run's folder, and the checkpoint's step in it.
    run: str | None = None
    step: int = 0

    @staticmethod
    def of(manifest: Mapping[str, Any], run: str | None) -> "Provenance":
        sketch = manifest.get("trained_on")
        trained_on = EpisodeSketch.from_json(sketch) if sketch else None
        return Provenance(manifest["data"], trained_on, run, manifest["step"])

    def read_options(self) -> dict[str, Any]:
        """The keywords of `read` with which new data is read as the run's own was."""
        options = dict(self.data.get("options", {}))
        # In less data, a column of labels may hold only digits, and a date may be ambiguous.
        reading = self.data.get("reading", {})
        with_role = {source for sources in reading.get("roles", {}).values() for source in sources}
        found = {
            name: kind
            for name, kind in reading.get("kinds", {}).items()
            if name in with_role and (kind in (CATEGORY, PICTURE) or is_time_format(kind))
        }
        options["kinds"] = found | options.get("kinds", {})
        return {
            name: options[name]
            for name in _RECALLED
            if options.get(name) not in (None, False, {}, "auto")
        }


def overruled(options: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two sets of keywords of `read`, of which `newer` wins.

    A newer choice for `obs` also replaces older ones for `obs/arm`, and the other way round.
    """
    columns = newer.get("columns") or {}
    roles = set(map(column_names.root, columns))
    older = options.get("columns", {})
    kept = {ours: older[ours] for ours in older if column_names.root(ours) not in roles}
    kinds = options.get("kinds", {}) | (newer.get("kinds") or {})
    return {**options, **newer, "columns": kept | columns, "kinds": kinds}
