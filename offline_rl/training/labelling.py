"""Gives a run's text, ids and one-hot actions their codes."""

import dataclasses
import functools

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.core import column_names
from offline_rl.core.errors import UserError, warn
from offline_rl.core.specs import Spaces
from offline_rl.data import labels
from offline_rl.data.labels import LabelCoder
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


def fitted(
    request: RunRequest,
    resumed: Checkpoint | None,
    stats: DatasetStats,
    holdout: Holdout,
    declared: Spaces,
) -> RunRequest:
    """The request with the labels of the training episodes. A resumed run keeps its own."""
    source = request.source
    if resumed:
        coder = _saved_coder(resumed, source)
        return _with_coder(request, dataclasses.replace(coder, may_drop=holdout.is_held_out))
    specs = source.schema.specs
    names = labels.labelled_columns(stats, specs, declared, request.settings.action_space)
    if not names:
        return request
    if holdout.episodes:
        of_block = functools.partial(DatasetStats.of, spaces={}, fills=True)
        read = source.request(frozenset(["obs", "action"]))
        stats = DatasetStats.merge(source.transformed(holdout.training_side).map(of_block, read))
    return _with_coder(
        request, LabelCoder(labels.fit(names, stats, specs), may_drop=holdout.is_held_out)
    )


def features_of(request: RunRequest, resumed: Checkpoint | None) -> Features:
    source = request.source
    reading = source.reading.of_observations()
    if resumed and "features" in resumed.manifest["policy"]:
        saved = Features.from_json(resumed.manifest["policy"]["features"])
        check_same_order(saved.reading, reading)
        return saved
    return Features(reading, request.labels, fills=source.fill is not None)


def check_warm_start(earlier: Checkpoint, features: Features) -> None:
    """Weights are matched by shape, which does not show that a code now means another label."""
    saved = Features.from_json(earlier.manifest["policy"].get("features", {})).labels
    for name in saved.keys() & features.labels.keys():
        if saved[name] != features.labels[name]:
            warn(
                f"'{name}' was {saved[name]} in the warm start's run, and is now "
                f"{features.labels[name]}. Its weights for those have to be learned again."
            )


def _saved_coder(resumed: Checkpoint, source: Source) -> LabelCoder:
    policy = resumed.manifest["policy"]
    saved = Features.from_json(policy.get("features", {}))
    return LabelCoder.for_policy(saved.labels, policy["inputs"], source.schema.specs)


def _with_coder(request: RunRequest, coder: LabelCoder) -> RunRequest:
    source = labels.coded(request.source, coder)
    return dataclasses.replace(request, source=source, labels=coder.labels)
