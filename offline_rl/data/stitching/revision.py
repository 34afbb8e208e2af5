"""Settles, from all the data, what single blocks could only guess."""

import collections
import dataclasses
import shlex
from collections.abc import Mapping, Sequence

import numpy as np

from offline_rl.core.errors import DataError, UserError
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.options import ColumnChoices, ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.stitching.evidence import Evidence
from offline_rl.data.stitching.segments import SliceIndex
from offline_rl.data.tables import clocks, kinds, roles


@dataclasses.dataclass(frozen=True)
class Revision:
    """What every later pass is told, so that it reads each block alike, whatever its size."""

    columns: ColumnChoices
    kinds: Mapping[str, str]
    roleless: frozenset[str]

    @staticmethod
    def of(options: ReadOptions) -> "Revision":
        return Revision(options.columns, options.kinds, options.roleless)

    def applied(self, options: ReadOptions) -> ReadOptions:
        return options.replace(columns=self.columns, kinds=self.kinds, roleless=self.roleless)


def agree(revision: Revision, indices: Sequence[SliceIndex]) -> tuple[Revision, bool]:
    """One kind and one role for each column, and whether some block was read otherwise."""
    # For each column, each kind that it was found to have, and where first.
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    roleless = set(revision.roleless)
    with_role = set()
    for index in indices:
        for reading in index.readings:
            roleless.update(reading.roleless)
            sources = {source for sources in reading.roles.values() for source in sources}
            with_role |= sources
            for source in sources & reading.kinds.keys():
                place = index.labels[0].partition(", ")[0] if index.labels else "a file"
                found[source].setdefault(reading.kinds[source], place)
    settled = {source: _agreed_kind(source, places) for source, places in found.items()}
    differs = any(len(places) > 1 for places in found.values()) or bool(roleless & with_role)
    return Revision(revision.columns, {**revision.kinds, **settled}, frozenset(roleless)), differs


def _agreed_kind(source: str, places: dict[str, str]) -> str:
    kind = kinds.agreed(places)
    if kind is None:
        seen = " and as ".join(f"{kind} in {place}" for kind, place in places.items())
        flags = " or ".join(
            f"--kind {shlex.quote(f'{source}={kind}')}" for kind in places if kinds.is_decided(kind)
        )
        raise DataError(
            f"The column '{source}' reads as {seen}. Say which it is, with {flags} (kinds=)."
        )
    return kind


def ordered_by_clock(revision: Revision, reading: Reading, evidence: Evidence) -> Revision | None:
    """If the rows are not in the order of their dates: the revision that puts them in it."""
    if not reading.clock or evidence.has_t:
        return None
    trajectory = evidence.trajectories(per_file=evidence.id_scope == "per_file")
    order = np.argsort(trajectory, kind="stable")
    before = evidence.segments[order[:-1]]
    after = evidence.segments[order[1:]]
    same_trajectory = np.diff(trajectory[order]) == 0
    goes_back = same_trajectory & (after["first_clock"] < before["last_clock"])
    # Next observations that follow are stronger evidence than a date.
    goes_back &= ~before["has_next"] | (before["next_obs"] != after["first_obs"])
    if not evidence.has_ids:
        goes_back &= ~(before["ended"] | before["is_final"] | after["starts"])
        goes_back &= before["file"] == after["file"]
    if not goes_back.any():
        return None
    source = ",".join(reading.clock)
    if not clocks.gives_order(reading.clock, reading.kinds):
        evidence.warn(
            after,
            goes_back,
            f"the unused column '{source}' goes back in time here, and the rows are read in the "
            "file's order. If it gives the steps' order, add "
            f"--column {shlex.quote(f't={source}')}.",
        )
        return None
    # A file that is newest first, or in no order, is plainly not meant to be read in its order.
    links = evidence.links_within_segments + int(same_trajectory.sum())
    if goes_back.sum() < 0.4 * links:
        evidence.warn(
            after,
            goes_back,
            f"'{source}' goes back in time here, and the rows are sorted by it. If the file's "
            "order is right, as where clocks are put back, rename it with "
            f"--column {shlex.quote(f'label={reading.clock[0]}')}.",
        )
    return dataclasses.replace(
        revision,
        columns={**revision.columns, "t": list(reading.clock)},
        kinds={**revision.kinds, **{name: reading.kinds[name] for name in reading.clock}},
    )


def check_chosen_kinds(options: ReadOptions, reading: Reading) -> None:
    """Refuses a kind for a column that is not read, since the user would think that it worked."""
    known = {roles.plain(name) for name in [*reading.kinds, *reading.roles]}
    for name in options.kinds:
        if roles.plain(name) not in known and name not in options.recalled_kinds:
            raise UserError(
                f"--kind (kinds=) names '{name}', which is no column of the observation, the "
                f"action or the step index. Those are: {roles.listing(list(reading.kinds))}."
            )


def roleless_warnings(indices: Sequence[SliceIndex]) -> list[ReadWarning]:
    found = Reading.merge(reading for index in indices for reading in index.readings).roleless
    return [ReadWarning(message) for message in found.values() if message]
