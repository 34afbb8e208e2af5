"""`TrainingData`: what a run finds out about its data, and checks, before it plans its batches."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from offline_rl.algorithms import discounting
from offline_rl.algorithms.base import Algorithm
from offline_rl.connectors.base import as_connector
from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, UserError
from offline_rl.core.specs import Spaces, Spec
from offline_rl.data import labels
from offline_rl.data.labels import LabelCoder, Labels
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import Holdout
from offline_rl.loader.opening import Survey, labelled_specs
from offline_rl.loader.preparing import baked
from offline_rl.training import batch_planning, spaces
from offline_rl.training.request import RunRequest
from offline_rl.training.start import Start


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The `Consumer` that `train` opens its data with. Nothing here decodes an image."""

    request: RunRequest
    start: Start
    # The environment's spaces, or else those that the data stores.
    declared: Spaces

    def glance(self, source: Source) -> Survey:
        coder = self.start.fixed_coder(source)
        if coder is None:
            self._refuse_text_for_env(source)
            coder = labels.draft_coder(source, self._labelled_specs(source))
        return Survey(
            labels.coded(source, dataclasses.replace(coder, checks_actions=False)), coder.labels
        )

    def survey(self, source: Source, draft: BatchPlan) -> Survey:
        settings = self.request.settings
        stats = _stats_of(source, draft, self._expected_actions({}))
        _check_values(stats, source, draft)

        # Find the labels, and hold out episodes that leave each of them in training.
        coder = self.start.fixed_coder(source)
        if coder is None:
            specs = self._labelled_specs(source)
            names = labels.labelled_columns(stats, specs, self.declared, settings.action_space)
            coder = LabelCoder(self.start.labels(labels.fit(names, stats, specs)))
        _check_something_is_observed(coder.labels, source)
        notes = _label_notes(coder.labels, stats)
        holdout = Holdout.choose(source, stats, coder.labels, settings.holdout)

        # Replace the labels with their codes.
        coded = labels.coded(source, dataclasses.replace(coder, may_drop=holdout.is_held_out))
        if coded is not source:
            coded_stats = _stats_of(coded, draft, self._expected_actions(coder.labels))
            # The counts stay those of all that was read, though a held-out episode may be dropped.
            stats = dataclasses.replace(coded_stats, table=stats.table)

        if "reward" in draft.wanted and _rewards_are_outcomes(stats):
            coded = coded.transformed(_with_terminal_ends)
            notes.append(
                "Rewards come only at an episode's last step, so each is taken as its final outcome"
            )
        return Survey(coded, coder.labels, stats, holdout, tuple(notes))

    def plan(self, survey: Survey) -> BatchPlan:
        request = dataclasses.replace(self.request, algorithm=self.algorithm(survey))
        return batch_planning.plan(request, survey, self.start)

    def horizon(self, survey: Survey) -> int:
        """How many steps the default discount looks ahead."""
        if survey.stats is None or self.request.settings.goals:
            return discounting.USUAL_HORIZON
        return self.start.horizon(discounting.horizon_for(survey.stats))

    def algorithm(self, survey: Survey) -> Algorithm:
        """The user's algorithm, with the discount that suits the data unless it has its own."""
        has_sequences = bool(self.request.model.memory or self.request.settings.seq_len)
        usual = discounting.Discounting.of(self.horizon(survey), has_sequences)
        return self.request.algorithm._discounted(usual)

    def _labelled_specs(self, source: Source) -> dict[str, Spec]:
        given = self.request.connectors or baked.later_connectors(source) or ()
        if isinstance(given, Sequence):
            given = baked.with_baked(list(map(as_connector, given)), source)
        return labelled_specs(given, source)

    def _expected_actions(self, found: Labels) -> Spaces:
        """The spaces that the logged actions must lie in. Empty if only the data can tell."""
        normalized = self.request.settings.action_scale == "normalized"
        return spaces.expected_in_data(self.declared, normalized) | labels.action_spaces(found)

    def _refuse_text_for_env(self, source: Source) -> None:
        names = labels.text_columns(source.schema.specs)
        if self.request.settings.env is not None and column_names.under("action", names):
            raise UserError(
                "The data's actions are text, which an environment does not take. Leave out --env "
                "(env=). If they stand for numbers, read them with --kind action=number (kinds=)."
            )


def _stats_of(source: Source, plan: BatchPlan, expected: Spaces) -> DatasetStats:
    """One pass over the plan's columns."""
    request = source.request(plan.wanted | {"reward"})
    of_block = functools.partial(DatasetStats.of, spaces=expected, fills=source.fill is not None)
    return DatasetStats.merge(source.map(of_block, request), request.budget)


def _check_values(stats: DatasetStats, source: Source, plan: BatchPlan) -> None:
    """Refuses values that are not finite."""
    for name, finding in stats.not_finite.items():
        if column_names.root(name) in plan.wanted:
            fill = ""
            if column_names.root(name) == "obs" and source.fill is None:
                fill = "fill in missing values with --fill mean (fill='mean'), "
            raise DataError(
                f"{finding} Repair the data, {fill}or leave such episodes out with --skip-bad "
                "(skip_bad=True)."
            )


def _check_something_is_observed(found: Labels, source: Source) -> None:
    names = column_names.under("obs", source.schema.specs)
    if all(name in found and not found[name].labels for name in names):
        raise DataError(
            f"{source.description}: the observation is text that never repeats, so no label can be "
            "learned from it. Name columns of numbers or categories, with --column obs=A,B,C."
        )


def _label_notes(found: Labels, stats: DatasetStats) -> list[str]:
    notes = []
    for name, vocabulary in found.items():
        if vocabulary.has_others and 1 in stats.counts.get(name, {}).values():
            notes.append(f"{name}: text that only one row has is not learned from, or saved")
        if vocabulary.has_others and len(vocabulary.labels) == labels.MOST_LABELS:
            notes.append(f"{name}: only its {labels.MOST_LABELS:,} commonest labels are told apart")
    return notes


def _rewards_are_outcomes(stats: DatasetStats) -> bool:
    """Whether cut episodes are paid only at their end, as with success labels or one-step logs.

    Bootstrapping from the last observation would then pay that reward again and again.
    """
    table = stats.table
    is_open = ~table["terminated"].astype(bool) & table["lacks_final_obs"].astype(bool)
    is_paid_at_end = np.array_equal(table["return"], table["last_reward"])
    return bool(stats.ordered and is_paid_at_end and table["last_reward"][is_open].any())


def _with_terminal_ends(block: Episodes) -> Episodes:
    """Marks each episode that has no final observation as terminated."""
    terminated = block.terminated | ~block.has_final_obs
    return block.replace(terminated=terminated, truncated=block.truncated & ~terminated)
