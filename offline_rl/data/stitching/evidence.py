"""`Evidence`: the segments of all slices, and where in the files each one is."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.data.blocks import ReadWarning


@dataclasses.dataclass
class Evidence:
    """What is known of where episodes start and end. Findings are collected in `warnings`."""

    # Of `SEGMENT`, in the order of the files.
    segments: Array
    labels: Sequence[str]
    has_ids: bool
    has_t: bool
    # The user's `episode_ids`.
    id_scope: str
    # The source column of `t`, and its kind.
    t_source: str = "t"
    t_kind: str = "number"
    flag_sources: Sequence[str] = ()
    warnings: list[ReadWarning] = dataclasses.field(default_factory=list)

    @property
    def rows(self) -> int:
        return int(self.segments["length"].sum(dtype=np.int64))

    @property
    def links_within_segments(self) -> int:
        """How many rows are followed by another of their own segment."""
        return self.rows - len(self.segments)

    def place(self, segment: np.void) -> str:
        return f"{self.labels[segment['label']]} {segment['row']}"

    def warn(self, segments: Array, where: Array, finding: str) -> None:
        """Reports a finding at the first of the segments that `where` marks, if there is one."""
        count = int(where.sum())
        if count:
            more = f" (and at {count - 1} more places)" if count > 1 else ""
            place = self.place(segments[where.argmax()])
            self.warnings.append(ReadWarning(f"{place}{more}: {finding}"))

    def trajectories(self, per_file: bool = False) -> Array:
        """For each segment, a number for its id and agent. The numbers sort as the ids do."""
        names = ["agent", "id", "file"] if per_file else ["agent", "id"]
        keys = [self.segments[name] for name in names]
        order = np.lexsort(keys)
        changes = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
        numbers = np.empty(len(order), np.int64)
        numbers[order] = np.append(0, np.cumsum(changes))
        return numbers
