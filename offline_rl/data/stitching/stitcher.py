"""`stitch`: from the slices of step tables to a plan of their episodes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.specs import Array
from offline_rl.data.blocks import FileSlice, ReadWarning
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.stitching import suspect_rows
from offline_rl.data.stitching.evidence import Evidence
from offline_rl.data.stitching.gathering import EpisodeGatherer, TaggedSlice
from offline_rl.data.stitching.indexing import TableIndex, index_tables
from offline_rl.data.stitching.keeping import BlockKeeper
from offline_rl.data.stitching.linking import Linker, Links
from offline_rl.data.stitching.ordering import RepeatedStepsError, order_of
from offline_rl.data.stitching.shaping import EPISODE, Shaper
from offline_rl.data.tables import roles
from offline_rl.execution.engines import Engine


@dataclasses.dataclass
class Stitched:
    index: TableIndex
    reading: Reading
    # For all the episodes. None if the tables have no rows.
    gatherer: EpisodeGatherer | None = None


def stitch(
    slices: Sequence[FileSlice], options: ReadOptions, engine: Engine, keeper: BlockKeeper
) -> Stitched:
    """Indexes the slices and links their rows. If step indices repeat, it indexes every row."""
    try:
        return _stitch(slices, options, engine, keeper, row_by_row=False)
    except RepeatedStepsError:
        return _stitch(slices, options, engine, keeper, row_by_row=True)


def _stitch(
    slices: Sequence[FileSlice],
    options: ReadOptions,
    engine: Engine,
    keeper: BlockKeeper,
    row_by_row: bool,
) -> Stitched:
    index = index_tables(slices, options, engine, keeper, row_by_row)
    if not len(index.evidence.segments):
        return Stitched(index, index.reading)
    choice = options.suspect_rows
    is_filled = ~suspect_rows.unfilled(index.evidence, choice)
    evidence = index.evidence
    if not is_filled.all():
        evidence = dataclasses.replace(evidence, segments=evidence.segments[is_filled])
    links = Linker(evidence, order_of(evidence, row_by_row), options).link()

    unfilled_rows = index.evidence.rows - evidence.rows
    zero_rewards = sum(each.zero_rewards for each in index.indices) - unfilled_rows
    zero_actions = sum(each.zero_actions for each in index.indices) - unfilled_rows
    episodes = np.zeros(len(links.lengths), EPISODE)
    episodes["rows"] = links.lengths
    episodes["first_step"] = links.first_step
    episodes["drops_first_row"] = suspect_rows.across_resets(evidence, links, zero_rewards, choice)
    is_vector = getattr(index.schema.get("action"), "ndim", 1) > 1
    placeholder = suspect_rows.placeholder(evidence, links, zero_actions, is_vector, choice)
    has_other_rows = placeholder is not None or episodes["drops_first_row"].any()
    cut_at = None if has_other_rows else _unmarked_limit(evidence, links, options.time_limit)
    pieces = -(-links.lengths // cut_at) if cut_at else np.ones_like(links.lengths)
    episodes["number"] = cols.offsets_of(pieces)[:-1]

    _check_agents(evidence, links, index.reading, options)
    if options.episode_ids == "auto" and not cut_at and slices[0].format != "arrays":
        _check_marked(evidence, slices[0].name)
    tagged = _tagged_slices(slices, index, links, is_filled)
    gatherer = EpisodeGatherer(tagged, 0, episodes, Shaper(links.ordered, placeholder, cut_at))
    ends = _ends(index.reading, evidence, links, cut_at)
    return Stitched(index, dataclasses.replace(index.reading, ends=ends), gatherer)


def _unmarked_limit(evidence: Evidence, links: Links, time_limit: int | None) -> int | None:
    """The time limit, if episodes go past it and nothing in the data says that they do."""
    if time_limit is None or not links.ordered:
        return None
    has_final_row = evidence.segments["is_final"][links.last_segment]
    too_long = links.lengths - has_final_row > time_limit
    if not too_long.any():
        return None
    first = evidence.segments[links.first_segment]
    index_restarts = evidence.has_t and len(np.unique(first["t"])) < len(first)
    if evidence.has_ids or index_restarts or has_final_row.any():
        finding = f"this episode is longer than the time limit of {time_limit}. Check --time-limit."
        evidence.warn(first, too_long, finding)
        return None
    return time_limit


def _check_agents(evidence: Evidence, links: Links, reading: Reading, options: ReadOptions) -> None:
    """Warns where a column named `agent` splits episodes: it may only say who served a customer."""
    source = reading.roles.get("agent", ("",))[0]
    if roles.plain(source) != "agent" or roles.is_chosen(source, options) or not evidence.has_ids:
        return
    last = evidence.segments[links.last_segment]
    _, id_number, counts = np.unique(last["id"], return_inverse=True, return_counts=True)
    evidence.warn(
        evidence.segments[links.first_segment],
        (counts[id_number] > 1) & ~last["ended"],
        f"each '{source}' of an episode id is read as having an episode of its own. Confirm that "
        f"with --column agent={source}, or else rename it with --column agent_name={source}.",
    )


def _check_marked(evidence: Evidence, file_name: str) -> None:
    segments = evidence.segments
    marks = segments["ended"] | segments["starts"] | segments["has_next"] | segments["is_final"]
    if not (evidence.has_ids or evidence.has_t or marks.any()):
        message = (
            f"{file_name}: no id, step index or end flag marks the episodes, so a file is read as "
            "one. If a column does, name it with --column episode_id=SOURCE or done=SOURCE. If "
            "they all have one length, give it with --time-limit. If a file is an episode, say "
            "--episode-ids per_file."
        )
        evidence.warnings.append(ReadWarning(message))


def _tagged_slices(
    slices: Sequence[FileSlice], index: TableIndex, links: Links, is_filled: Array
) -> list[TaggedSlice]:
    episode = np.full(len(is_filled), -1)
    episode[is_filled] = links.episode
    position = np.zeros(len(is_filled), np.int64)
    position[is_filled] = links.position
    tagged = []
    start = 0
    for file_slice, reader, own in zip(slices, index.readers, index.indices, strict=True):
        rows = slice(start, start + len(own.segments))
        tagged.append(
            TaggedSlice(
                file_slice.name, reader, own.stretches, episode[rows], position[rows], index.schema
            )
        )
        start = rows.stop
    return tagged


def _ends(
    reading: Reading, evidence: Evidence, links: Links, cut_at: int | None
) -> tuple[str, ...]:
    """The rules by which an episode ends, in words."""
    if not links.ordered:
        return ("after each step, since the rows have no time order",)

    def named(*names: str) -> str:
        return " or ".join(f"'{reading.roles[name][0]}'" for name in names if name in reading.roles)

    has_chain = evidence.segments["has_next"].any() and not evidence.has_ids
    # Each rule, and whether it applies.
    rules = {
        f"where {named(*roles.FLAGS)} is set": named(*roles.FLAGS),
        f"where {named('discount')} is 0": named("discount"),
        f"before {named('episode_start')} is set": named("episode_start"),
        f"where {named('episode_id')} changes": evidence.has_ids,
        f"where {named('t')} restarts or has a gap": evidence.has_t,
        "where next_obs is not the next obs": has_chain and not evidence.has_t,
        "at a row with no action": evidence.segments["is_final"].any(),
        f"after {cut_at} steps": cut_at,
    }
    found = (*(rule for rule, applies in rules.items() if applies), *reading.ends)
    return found or ("with its file or record",)
