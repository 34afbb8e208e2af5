"""Fits a chain's statistics, such as a normaliser's, where the data is read."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import safetensors.torch

from offline_rl.connectors.base import Fitted, Stats
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage
from offline_rl.core.columns import Columns
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Spec
from offline_rl.data.mixing import by_part
from offline_rl.data.prepared import cache
from offline_rl.data.prepared.manifest import key_of
from offline_rl.data.source import Source
from offline_rl.data.storage.store import LOCAL
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.sample_spec import SampleSpec

# By stage name.
Summaries = dict[str, Stats]
# One pass over the data, which gives the statistics of these stages.
Fitter = Callable[[BatchPlan, list[Stage]], dict[str, Stats]]

_PIECE_BYTES, _MIN_PIECE_ROWS = 2**23, 8
# In a mix, the part with the least weight for each step is counted this many times. Rounding the
# other parts' counts is then off by at most 3%.
_LEAST_COPIES = 16


def fitted(chain: Chain, source: Source) -> Chain:
    """The chain, with each stage that has no statistics yet fitted on the source.

    The statistics of built-in stages on prepared data are cached for the next run.
    """

    def fit_on_source(plan: BatchPlan, stages: list[Stage]) -> dict[str, Stats]:
        known = {stage.name: _recall(source, plan.chain, stage) for stage in stages}
        if all(known.values()):
            return {name: stats for name, stats in known.items() if stats}
        summarise = _by_weight if source.shares else _by_size
        stats = _finished(stages, summarise(plan, stages, source))
        for stage in stages:
            _remember(source, plan.chain, stage, stats[stage.name])
        return stats

    return _fit(chain, source.schema.specs, source.example.columns, fit_on_source)


def fitted_on_arrays(chain: Chain, get_arrays: Callable[[], EpisodeArrays]) -> Chain:
    """As `fitted`, for episodes in memory. `get_arrays` is called only to fit a stage."""

    def fit_on_arrays(plan: BatchPlan, stages: list[Stage]) -> dict[str, Stats]:
        return _finished(stages, [_summarise_arrays(plan, stages, plan.add_targets(get_arrays()))])

    return _fit(chain, chain.inputs, None, fit_on_arrays)


def _fit(chain: Chain, specs: Mapping[str, Spec], samples: Columns | None, fit: Fitter) -> Chain:
    """Fits all stages in one pass, and in more where one reads another fitted stage's output."""
    stats = chain.stats
    while stages := _ready_to_fit(chain):
        stats |= fit(_plan_of_inputs(chain, stages), stages)
        # Statistics may change a stage's shape, as for one-hot vectors.
        chain = build(chain.connectors, specs, stats, samples, chunk=chain.chunk)
    return chain


def _finished(stages: list[Stage], summaries: Iterable[Summaries]) -> dict[str, Stats]:
    """Merges the blocks' summaries, and turns them into each stage's statistics."""
    total = functools.reduce(functools.partial(_merge, stages), summaries)
    stats = {}
    for stage in stages:
        assert isinstance(stage.connector, Fitted)
        with stage.blamed():
            stats[stage.name] = stage.connector.finish(total[stage.name])
    return stats


def _ready_to_fit(chain: Chain) -> list[Stage]:
    """The unfitted stages whose inputs depend on no other unfitted one."""
    ready = []
    for stage in chain.stages.values():
        upstream = chain.stages_for(stage.input_keys)
        if not stage.fitted and all(earlier.fitted for earlier in upstream):
            ready.append(stage)
    return ready


def _plan_of_inputs(chain: Chain, stages: list[Stage]) -> BatchPlan:
    """A plan whose batch is what these stages read."""
    outputs = {f"fit/{key}": key for stage in stages for key in stage.input_keys}
    partial_chain = dataclasses.replace(chain, outputs=outputs)
    return BatchPlan(partial_chain, ["fit"], SampleSpec())


def _merge(stages: list[Stage], left: Summaries, right: Summaries) -> Summaries:
    merged = {**left, **right}
    for stage in stages:
        assert isinstance(stage.connector, Fitted)
        if stage.name in left and stage.name in right:
            with stage.blamed():
                merged[stage.name] = stage.connector.merge(left[stage.name], right[stage.name])
    return merged


def _by_size(plan: BatchPlan, stages: list[Stage], source: Source) -> Iterable[Summaries]:
    of_block = functools.partial(_summarise_episodes, plan, stages)
    return source.map(of_block, source.request(plan.wanted))


def _by_weight(plan: BatchPlan, stages: list[Stage], source: Source) -> Iterator[Summaries]:
    """Yields summaries whose merge weights each dataset of a mix by its share, not by its size.

    Summaries cannot be scaled, only merged. So an integer weight is built from powers of two, by
    merging a summary with itself.
    """
    totals: dict[int, Summaries] = collections.defaultdict(dict)
    steps: collections.Counter[int] = collections.Counter()
    of_block = functools.partial(_summarise_parts, plan, stages)
    for found in source.map(of_block, source.request(plan.wanted)):
        for part, count, summaries in found:
            totals[part] = _merge(stages, totals[part], summaries)
            steps[part] += count
    weights = {part: source.shares[part] / count for part, count in steps.items()}
    for part, summaries in totals.items():
        copies = round(_LEAST_COPIES * weights[part] / min(weights.values()))
        while copies:
            if copies % 2:
                yield summaries
            summaries, copies = _merge(stages, summaries, summaries), copies // 2


def _summarise_parts(
    plan: BatchPlan, stages: list[Stage], block: Episodes
) -> list[tuple[int, int, Summaries]]:
    """For each part of a mix: its number, its steps and its summaries."""
    return [
        (part, own.steps, _summarise_episodes(plan, stages, own)) for part, own in by_part(block)
    ]


def _summarise_episodes(plan: BatchPlan, stages: list[Stage], block: Episodes) -> Summaries:
    return _summarise_arrays(plan, stages, plan.to_arrays(block))


def _summarise_arrays(plan: BatchPlan, stages: list[Stage], arrays: EpisodeArrays) -> Summaries:
    total: Summaries = {}
    piece_rows = max(_MIN_PIECE_ROWS, _PIECE_BYTES // plan.row_bytes({}))
    for piece in arrays.cut(piece_rows, plan.context):
        decoded = plan.decode(piece)
        for stage in stages:
            for inputs in plan.stage_inputs(stage, decoded):
                total = _merge(stages, total, {stage.name: stage.summarise(*inputs)})
    return total


def _recall(source: Source, chain: Chain, stage: Stage) -> Stats | None:
    """The saved statistics of this stage, or None if they are missing or damaged."""
    with contextlib.suppress(OSError, cache.NoRoomError):
        path = _cache_path(source, chain, stage)
        content = path.read_bytes() if path else b""
        checksum, _, tensors = content.partition(b"\n")
        if checksum == key_of(tensors).encode():
            return safetensors.torch.load(tensors)
    return None


def _remember(source: Source, chain: Chain, stage: Stage, stats: Stats) -> None:
    # It only saves time, so a cache that cannot be written is no fault.
    with contextlib.suppress(OSError, cache.NoRoomError):
        if path := _cache_path(source, chain, stage):
            tensors = safetensors.torch.save({name: stats[name].contiguous() for name in stats})
            LOCAL.put(str(path), key_of(tensors).encode() + b"\n" + tensors, durable=False)


def _cache_path(source: Source, chain: Chain, stage: Stage) -> Path | None:
    """The statistics' file, or None if they cannot be cached, as when a user's code made them."""
    stages = chain.stages_for([stage.output])
    if not (source.key and source.prepared and all(each.is_built_in for each in stages)):
        return None
    name = key_of(source.key, [each.signature for each in stages], chain.chunk, *source.shares)
    return source.prepared[0].node_entry().path / f"fitted-{name}"
