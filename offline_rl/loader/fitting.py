"""Fits a chain's statistics, such as a normaliser's, where the data is read."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from offline_rl.connectors.base import Fitted, Stats
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Spec
from offline_rl.data.source import Source
from offline_rl.loader import fit_memo
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.sample_spec import SampleSpec

# By stage name.
Summaries = dict[str, Stats]
# One pass over the data, which gives the statistics of these stages.
Fitter = Callable[[BatchPlan, list[Stage]], dict[str, Stats]]

_CHUNK_BYTES, _MIN_CHUNK_ROWS = 2**23, 8


def fitted_chain(
    connectors: Sequence[Any],
    source: Source,
    known_stats: Mapping[str, Stats] | None = None,
    chunk: int | None = None,
) -> Chain:
    """The chain, with every stage fitted on the source but those in `known_stats`."""

    def fit_on_source(plan: BatchPlan, stages: list[Stage]) -> dict[str, Stats]:
        known = {stage.name: fit_memo.recall(source, plan.chain, stage) for stage in stages}
        if all(known.values()):
            return {name: stats for name, stats in known.items() if stats}
        summarise_block = functools.partial(_summarise_episodes, plan, stages)
        stats = _finished(stages, source.map(summarise_block, source.request(plan.wanted)))
        for stage in stages:
            fit_memo.remember(source, plan.chain, stage, stats[stage.name])
        return stats

    specs = source.schema.specs
    samples = source.example.columns
    rebuild = functools.partial(build, connectors, specs, samples=samples, chunk=chunk)
    return _fit(rebuild, fit_on_source, known_stats or {})


def fitted_chain_on_arrays(
    connectors: Sequence[Any],
    specs: Mapping[str, Spec],
    get_arrays: Callable[[], EpisodeArrays],
    chunk: int | None = None,
) -> Chain:
    """`fitted_chain` for episodes in memory. `get_arrays` is called only to fit a stage."""

    def fit_on_arrays(plan: BatchPlan, stages: list[Stage]) -> dict[str, Stats]:
        return _finished(stages, [_summarise_arrays(plan, stages, plan.add_targets(get_arrays()))])

    return _fit(functools.partial(build, connectors, specs, chunk=chunk), fit_on_arrays, {})


def _fit(
    rebuild: Callable[[Mapping[str, Stats]], Chain],
    fit: Fitter,
    known_stats: Mapping[str, Stats],
) -> Chain:
    """Fits all stages in one pass, and in more where one reads another fitted stage's output."""
    stats = dict(known_stats)
    chain = rebuild(stats)
    while stages := _ready_to_fit(chain):
        stats |= fit(_plan_of_inputs(chain, stages), stages)
        chain = rebuild(stats)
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


def _summarise_episodes(plan: BatchPlan, stages: list[Stage], block: Episodes) -> Summaries:
    return _summarise_arrays(plan, stages, plan.to_arrays(block))


def _summarise_arrays(plan: BatchPlan, stages: list[Stage], arrays: EpisodeArrays) -> Summaries:
    total: Summaries = {}
    chunk_rows = max(_MIN_CHUNK_ROWS, _CHUNK_BYTES // plan.row_bytes({}))
    for chunk in arrays.cut(chunk_rows, plan.context):
        decoded = plan.decode(chunk)
        for stage in stages:
            for inputs in plan.stage_inputs(stage, decoded):
                total = _merge(stages, total, {stage.name: stage.summarise(*inputs)})
    return total
