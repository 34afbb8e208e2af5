"""Fits a chain's statistics, where the data is read."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from offline_rl.connectors.base import Fitted, Stats
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage
from offline_rl.core.episode_arrays import Store
from offline_rl.core.episodes import Episodes
from offline_rl.data.source import Demand, Source
from offline_rl.loader.batch_plan import Recipe
from offline_rl.loader.samplers import Sampling

Summaries = dict[str, Stats]
_PIECE_BYTES = 2**23


def fitted_chain(
    connectors: Sequence[Any],
    source: Source,
    stats: Mapping[str, Stats] | None = None,
    block_bytes: int = Demand.block_bytes,
) -> Chain:
    def summaries(recipe: Recipe, due: list[Stage]) -> Iterable[Summaries]:
        return source.map(
            functools.partial(_summarise_block, recipe, due), Demand(recipe.wanted, block_bytes)
        )

    rebuild = functools.partial(build, connectors, source.form.specs, samples=source.sample.columns)
    return fit(rebuild, summaries, stats or {})


def fit(
    rebuild: Callable[[Mapping[str, Stats]], Chain],
    summaries: Callable[[Recipe, list[Stage]], Iterable[Summaries]],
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
        recipe = Recipe(partial, ["fit"], Sampling())
        total = functools.reduce(functools.partial(_merge, due), summaries(recipe, due))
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


def _summarise_block(recipe: Recipe, due: list[Stage], block: Episodes) -> Summaries:
    return summarise(recipe, due, recipe.start(block))


def summarise(recipe: Recipe, due: list[Stage], started: Store) -> Summaries:
    total: Summaries = {}
    for piece in started.cut(max(64, _PIECE_BYTES // recipe.working_row_bytes), recipe.context):
        store = recipe.finish(piece)
        for stage in due:
            for inputs in recipe.stage_inputs(stage, store):
                total = _merge(due, total, {stage.name: stage.summarise(*inputs)})
    return total
