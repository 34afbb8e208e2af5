"""Fits a chain's statistics, where the data is read."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from offline_rl.connectors.base import Fitted, Stats
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.data.source import ReadRequest, Source
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.samplers import SampleSpec

Summaries = dict[str, Stats]
_PIECE_BYTES = 2**23


def fitted_chain(
    connectors: Sequence[Any],
    source: Source,
    stats: Mapping[str, Stats] | None = None,
    block_bytes: int = ReadRequest.block_bytes,
) -> Chain:
    def summaries(batch_plan: BatchPlan, due: list[Stage]) -> Iterable[Summaries]:
        return source.map(
            functools.partial(_summarise_block, batch_plan, due),
            ReadRequest(batch_plan.wanted, block_bytes),
        )

    rebuild = functools.partial(
        build, connectors, source.schema.specs, samples=source.sample.columns
    )
    return fit(rebuild, summaries, stats or {})


def fit(
    rebuild: Callable[[Mapping[str, Stats]], Chain],
    summaries: Callable[[BatchPlan, list[Stage]], Iterable[Summaries]],
    known: Mapping[str, Stats],
) -> Chain:
    """One pass fits every stage, but for those that read what another fitted stage writes."""
    stats = dict(known)
    while True:
        chain = rebuild(stats)
        due = [
            stage
            for stage in chain.stages.values()
            if not stage.fitted
            and all(s.fitted for s in chain.stages_for(k for k, _ in stage.inputs))
        ]
        if not due:
            return chain
        # The recipe's batch is the inputs of the stages that are due.
        sources = [key for stage in due for key, _ in stage.inputs]
        partial = Chain(
            chain.connectors, chain.inputs, chain.stages, {f"fit/{key}": key for key in sources}
        )
        batch_plan = BatchPlan(partial, ["fit"], SampleSpec())
        total = functools.reduce(functools.partial(_merge, due), summaries(batch_plan, due))
        for stage in due:
            assert isinstance(stage.connector, Fitted)
            with stage.blamed():
                stats[stage.name] = stage.connector.finish(total[stage.name])


def _merge(due: list[Stage], left: Summaries, right: Summaries) -> Summaries:
    merged = {**left, **right}
    for stage in due:
        assert isinstance(stage.connector, Fitted)
        if stage.name in left and stage.name in right:
            with stage.blamed():
                merged[stage.name] = stage.connector.merge(left[stage.name], right[stage.name])
    return merged


def _summarise_block(batch_plan: BatchPlan, due: list[Stage], block: Episodes) -> Summaries:
    return summarise(batch_plan, due, batch_plan.start(block))


def summarise(batch_plan: BatchPlan, due: list[Stage], started: EpisodeArrays) -> Summaries:
    total: Summaries = {}
    for piece in started.cut(
        max(64, _PIECE_BYTES // batch_plan.working_row_bytes), batch_plan.context
    ):
        arrays = batch_plan.finish(piece)
        for stage in due:
            for inputs in batch_plan.stage_inputs(stage, arrays):
                total = _merge(due, total, {stage.name: stage.summarise(*inputs)})
    return total
