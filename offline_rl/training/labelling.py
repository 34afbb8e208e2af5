"""Gives a run's text, ids and one-hot actions their codes."""

import dataclasses

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces
from offline_rl.data import labels
from offline_rl.data.labels import LabelCoder, Labels
from offline_rl.data.reading import check_same_order
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.inference.features import Features
from offline_rl.loader.holdout import Holdout
from offline_rl.training.request import RunRequest


def draft(request: RunRequest, resumed: Checkpoint | None) -> RunRequest:
    """The request with labels from the first episodes alone, to try the chain on."""
    source = request.source
    if resumed:
        coder = _saved_coder(resumed, source)
        return _with_coder(request, dataclasses.replace(coder, checks_actions=False))
    names = labels.text_columns(source.schema.specs)
    if request.settings.env is not None and column_names.under("action", names):
        raise UserError(
            "The data's actions are text, which an environment does not take. Leave out --env "
            "(env=). If they stand for numbers, read them with --kind action=number (kinds=)."
        )
    return _with_coder(request, labels.draft_coder(source))


def vocabularies(
    request: RunRequest, resumed: Checkpoint | None, stats: DatasetStats, declared: Spaces
) -> Labels:
    """The data's labels. A resumed run keeps its own."""
    source = request.source
    if resumed:
        return _saved_coder(resumed, source).labels
    specs = source.schema.specs
    names = labels.labelled_columns(stats, specs, declared, request.settings.action_space)
    return labels.fit(names, stats, specs)


def coded(
    request: RunRequest, resumed: Checkpoint | None, found: Labels, holdout: Holdout
) -> RunRequest:
    """The request with codes in the place of the labels that were `found`."""
    if resumed:
        coder = _saved_coder(resumed, request.source)
        return _with_coder(request, dataclasses.replace(coder, may_drop=holdout.is_held_out))
    return _with_coder(request, LabelCoder(found))


def notes(found: Labels, stats: DatasetStats) -> list[str]:
    """A line for each column that had text which is no label."""
    lines = []
    for name, vocabulary in found.items():
        if vocabulary.has_others and 1 in stats.counts[name].values():
            lines.append(f"{name}: text that only one row has is not learned from, or saved")
    return lines


def features_of(request: RunRequest, resumed: Checkpoint | None) -> Features:
    source = request.source
    reading = source.reading.of_observations()
    if resumed:
        saved = Features.from_json(resumed.manifest["policy"]["features"])
        check_same_order(saved.reading, reading)
        return saved
    return Features(reading, request.labels, fills=source.fill is not None)


def _saved_coder(resumed: Checkpoint, source: Source) -> LabelCoder:
    policy = resumed.manifest["policy"]
    saved = Features.from_json(policy["features"])
    return LabelCoder.for_policy(saved.labels, policy["inputs"], source.schema.specs)


def _with_coder(request: RunRequest, coder: LabelCoder) -> RunRequest:
    source = labels.coded(request.source, coder)
    return dataclasses.replace(request, source=source, labels=coder.labels)
