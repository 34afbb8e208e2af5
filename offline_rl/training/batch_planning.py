"""The chain and the kind of sample that an algorithm and a model call for."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.q_learning import QLearning
from offline_rl.connectors import base
from offline_rl.connectors.base import Connector
from offline_rl.connectors.builtin import defaults, tabular
from offline_rl.connectors.builtin.history import StateColumns
from offline_rl.connectors.builtin.observations import FourierFeatures
from offline_rl.connectors.builtin.returns import (
    DiscountToLastObs,
    EpisodeMeanReturn,
    ReturnsToGo,
    ShareBeyondHorizon,
)
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import as_tuple, model_inputs
from offline_rl.core import column_names
from offline_rl.core.errors import UserError, warn
from offline_rl.data.reading import NUMBER
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats, ValueRange
from offline_rl.inference.actor import acting_stages, undoing_stages
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.opening import Survey
from offline_rl.loader.preparing import baked
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.views import Last, NextAction, View
from offline_rl.training.request import RunRequest
from offline_rl.training.settings import Settings
from offline_rl.training.start import Start

_USUAL_SEQ_LEN = 32
# Fourier features make a critic overfit, unless the column is small and the data is large.
_MOST_COORDINATES, _STEPS_FOR_DETAIL = 3, 200_000
_PLAY_N_STEP = 5
_MOST_CHUNKS_A_BACKUP = 3
_RETURN_STAGES = (ReturnsToGo, DiscountToLastObs, EpisodeMeanReturn, ShareBeyondHorizon)
# A batch has those of these that the chain gives, whatever the algorithm.
_USUAL_COLUMNS = ("obs", "action", "prev_action", "prev_reward", "state_in", "action_mask")


@dataclasses.dataclass(frozen=True)
class _Needs:
    """What `Algorithm.needs` gives, with the defaults filled in."""

    columns: Sequence[str] = ()
    n_step: int | tuple[int, int] | Literal["chunk"] | None = None
    gamma: float = 0.99
    returns: bool = False
    next_action: bool = False
    views: Sequence[View] = ()

    @staticmethod
    def of(algorithm: Algorithm, goals: bool) -> "_Needs":
        given = algorithm.needs()
        known = [field.name for field in dataclasses.fields(_Needs)]
        for key in given.keys() - known:
            warn(f"{type(algorithm).__name__}.needs gives {key!r}, which is none of {known}.")
        needs = _Needs(**{key: given[key] for key in known if key in given})
        return needs._with_goals(type(algorithm).__name__) if goals else needs

    def _with_goals(self, name: str) -> "_Needs":
        """The rewards of transitions follow from the goals, so the data's own are not read."""
        if self.returns or ("reward" in self.columns and self.n_step is None):
            raise UserError(
                f"{name} learns from the logged returns, so it takes no goals. Train IQL, FlowQ, "
                "Flow or BC with --goals (goals=)."
            )
        return dataclasses.replace(self, columns=[n for n in self.columns if n != "reward"])


def plan(request: RunRequest, survey: Survey, start: Start) -> BatchPlan:
    """Plans the batches. The chain is not yet fitted, but for statistics kept from `start`."""
    needs = _Needs.of(request.algorithm, request.settings.goals)
    source = survey.source
    connectors = _connectors(request, survey)
    kept_stats = start.stats(connectors, source, survey.stats) if survey.stats else {}
    connectors += _return_stages(request, needs, source, connectors)
    chunk = request.settings.chunk
    chain = build(connectors, source.schema.specs, kept_stats, source.example.columns, chunk=chunk)

    present = {column_names.root(name) for name in chain.outputs}
    columns = [name for name in _USUAL_COLUMNS if name in present]
    columns += needs.columns
    if needs.returns:
        columns += ["returns", "last_discount", "mean_return", "beyond_horizon"]
    batch_plan = BatchPlan(chain, columns, _sample_spec(request, needs, survey.stats))

    batch_plan.check(source.schema)
    # This refuses a stage on the actions that a policy could not undo.
    acting_stages(chain, model_inputs(chain.output_specs))
    _check_inverses(chain)
    _check_recorded_state(chain, request.model._state_size)
    if chain.chunk:
        _check_chunks(request, needs, chain)
    if request.settings.online_steps:
        _check_online(request, batch_plan)
    return batch_plan


def saved_connectors(algorithm: Algorithm, chain: Chain) -> list[Any]:
    """The chain's connectors without the stages for returns, which `plan` adds each time."""
    added = len(_RETURN_STAGES) if algorithm.needs().get("returns") else 0
    return chain.connectors[: len(chain.connectors) - added]


def _connectors(request: RunRequest, survey: Survey) -> list[Connector]:
    """The user's connectors or the usual ones, with those that this data calls for."""
    source = survey.source
    specs = source.schema.specs
    if request.connectors is None:
        connectors = baked.later_connectors(source) or _usual_chain(request, survey)
    else:
        connectors = list(map(base.as_connector, base.require_list(request.connectors)))
    connectors = baked.with_baked(connectors, source)
    connectors = defaults.with_action_mask(connectors, specs)
    labelled = column_names.under("obs", survey.labels)
    # A column with no label left is one feature that is always zero.
    counts = {name: max(1, len(survey.labels[name].labels)) for name in labelled}
    connectors = tabular.with_one_hot_labels(connectors, counts)
    connectors = tabular.with_fills(connectors, specs, source.fill)
    for index, connector in enumerate(connectors):
        if isinstance(connector, StateColumns):
            size = request.model._state_size or None
            connectors[index] = dataclasses.replace(connector, size=size)
        # This refuses one that cannot be saved.
        base.describe(connector)
    return connectors


def _usual_chain(request: RunRequest, survey: Survey) -> list[Connector]:
    source = survey.source
    specs = dict(source.schema.specs)
    if source.baked:
        folder = source.prepared[0]
        presented = folder.presented(folder.example()).specs
        specs |= {name: presented[name] for name in source.baked}
    unlabelled = {name: spec for name, spec in specs.items() if name not in survey.labels}
    # A user's encoder may be pretrained, and is promised pixels from 0 to 1.
    has_own_encoder = isinstance(request.model.encoder, nn.Module)
    pixels = [name for name in unlabelled if has_own_encoder and _holds_pixels(source, name)]
    ids = [name for name, space in source.spaces.items() if space.discrete]
    # A user's encoder is built for the data's own width.
    plain = list(unlabelled) if has_own_encoder else ids
    ranges = _discrete_ranges(source, survey.stats)
    chain = defaults.usual_chain(unlabelled, ranges, raw=pixels, plain=plain)
    is_large = survey.stats is not None and survey.stats.steps >= _STEPS_FOR_DETAIL
    if request.settings.goals and is_large and not has_own_encoder:
        # Values can differ sharply between nearby positions, as on the two sides of a wall.
        for name in column_names.of_condition(unlabelled):
            if specs[name].is_float and math.prod(specs[name].shape) <= _MOST_COORDINATES:
                chain.append(FourierFeatures(column=name))
    return chain


def _holds_pixels(source: Source, name: str) -> bool:
    """Whether the column is pictures of uint8, or of floats from 0 to 1."""
    spec = source.schema.specs[name]
    if not spec.is_picture:
        return False
    if not spec.is_float:
        return spec.dtype == "uint8"
    first_rows = source.example.columns[name]
    return bool(first_rows.min() >= 0 and first_rows.max() <= 1)


def _discrete_ranges(source: Source, stats: DatasetStats | None) -> dict[str, ValueRange]:
    """The value ranges of the columns that may be one-hot encoded, unless declared as numbers."""
    if stats is None:
        return {}
    numbers = {name for name, kind in source.kinds.items() if kind == NUMBER}
    return {
        name: values
        for name, values in stats.ranges.items()
        if numbers.isdisjoint([name, *source.reading.roles.get(name, ())])
    }


def _return_stages(
    request: RunRequest, needs: _Needs, source: Source, connectors: list[Connector]
) -> list[Connector]:
    """The stages that compute returns, if the algorithm needs them. The data must allow them."""
    name = type(request.algorithm).__name__
    schema = source.schema
    available = {*schema.specs, *(connector.writes for connector in connectors)}
    if "reward" in needs.columns and "reward" not in available:
        raise UserError(
            f"{name} needs rewards, and this data has none. Name their column with "
            "--column reward=SOURCE, or train BC, which needs none."
        )
    if not needs.returns:
        return []
    if not schema.ordered:
        raise UserError(
            f"{name} computes returns over whole episodes, but this data is single transitions "
            "with no time order. Train on one-step advantages with --advantage td "
            "(advantage='td')."
        )
    return [stage(needs.gamma) for stage in _RETURN_STAGES]


def _check_inverses(chain: Chain) -> None:
    for stage in undoing_stages(chain):
        for key, offsets in stage.inverse_inputs:
            for name, reach in chain.reach([key]).items():
                is_known = reach.latest + max(as_tuple(offsets)) < 0
                if column_names.root(name) in ("action", "reward") and not is_known:
                    raise UserError(
                        f"The inverse of {stage} takes this step's '{name}', which is not yet "
                        "known when acting."
                    )


def _check_chunks(request: RunRequest, needs: _Needs, chain: Chain) -> None:
    if needs.n_step not in (None, "chunk"):
        raise UserError(
            f"{type(request.algorithm).__name__} learns from single transitions, which do not go "
            "with chunks of actions. Leave out --chunk (chunk=), or train BC, Flow or FlowQ. In "
            "your own algorithm, needs() may give n_step='chunk'."
        )
    if "action_mask" in chain.outputs:
        raise UserError(
            "An action mask holds for one step, so it does not go with chunks of actions. Leave "
            "out --chunk (chunk=)."
        )


def _check_online(request: RunRequest, plan: BatchPlan) -> None:
    if "reward" not in plan.wanted and not request.settings.goals:
        raise UserError(
            f"{type(request.algorithm).__name__} uses no rewards, so online it would only copy "
            "itself. Train IQL or FlowQ, or leave out --online-steps (online_steps=)."
        )
    if absent := plan.wanted - {"obs", "next_obs", "action", "reward", "action_mask"}:
        raise UserError(
            f"Training reads '{min(absent)}' from the log, and online play has no such column. "
            "Make it a part of the observation, or leave out --online-steps (online_steps=)."
        )


def for_play(plan: BatchPlan, algorithm: Algorithm) -> BatchPlan:
    """The plan for online play, whose transitions are longer unless the user chose their length.

    The actions within one are nearly the policy's own, so its rewards can be trusted. One step's
    effect alone is often smaller than the critic's errors.
    """
    spec = plan.sample_spec
    is_free = isinstance(algorithm, QLearning) and algorithm._follows_data and not algorithm.n_step
    if not is_free or spec.seq_len or spec.goals or plan.chain.chunk:
        return plan
    longer = dataclasses.replace(spec, n_step=max(_PLAY_N_STEP, spec.max_n_step))
    return dataclasses.replace(plan, sample_spec=longer)


def _sample_spec(request: RunRequest, needs: _Needs, stats: DatasetStats | None) -> SampleSpec:
    seq_len = request.settings.seq_len
    burn_in = request.settings.burn_in
    if request.model.memory:
        longest = int(stats.table["length"].max()) if stats else _USUAL_SEQ_LEN
        seq_len = seq_len or min(longest, _USUAL_SEQ_LEN)
        if burn_in is None and longest > seq_len:
            burn_in = seq_len // 2
    all_terminate = stats is None or bool(stats.table["terminated"].all())
    # Online play may be cut where no logged episode was.
    all_terminate &= not request.settings.online_steps
    n_step = _chunk_span(request.settings) if needs.n_step == "chunk" else needs.n_step
    spec = SampleSpec(n_step, needs.gamma, seq_len, burn_in or 0, keeps_last_step=True)
    views = list(needs.views)
    if needs.next_action:
        views.append(NextAction())
    if needs.returns and not all_terminate:
        views.append(Last(spec.slots))
    return dataclasses.replace(spec, other_views=tuple(views), goals=request.settings.goals)


def _chunk_span(settings: Settings) -> int | tuple[int, int]:
    """With goals, a backup goes on past its chunk. Short ones make far goals look near."""
    if settings.chunk and settings.goals:
        return settings.chunk, _MOST_CHUNKS_A_BACKUP * settings.chunk
    return settings.chunk or 1


def _check_recorded_state(chain: Chain, state_size: int) -> None:
    state = chain.output_specs.get("state_in")
    if state is not None and state.shape != (state_size,):
        raise UserError(
            f"The recorded state has shape {list(state.shape)}, but the model's has {state_size} "
            "numbers. Give the model the recorder's memory and memory_size, or drop recorded=True."
        )
