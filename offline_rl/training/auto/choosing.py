"""`train_best`: tries the candidates, judges them, and trains the winner on all the data."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from offline_rl.algorithms.auto import Auto
from offline_rl.checkpoints import shapes
from offline_rl.checkpoints.folder import RECORD, REPORT, RunFolder
from offline_rl.core import serialization
from offline_rl.core.addresses import joined
from offline_rl.core.errors import UserError
from offline_rl.core.memory import Budget, budget_bytes
from offline_rl.core.terminal import say
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.questions import EVERY_DOUBT
from offline_rl.envs.making import saved_id
from offline_rl.training.auto import candidates, trials
from offline_rl.training.auto.candidates import CLONE
from offline_rl.training.auto.searching import Search
from offline_rl.training.auto.trials import Train
from offline_rl.training.request import read_again, saved_arguments
from offline_rl.training.settings import SETTING_NAMES, Settings

# Arguments that are not saved until the final run starts.
_UNSAVED = ("connectors", "model", "warm_start")


def train_best(
    train: Train,
    auto: Auto | None,
    data: Dataset | None,
    folder: RunFolder,
    given: dict[str, Any],
    replaces: bool,
) -> Any:
    """`given` has the other arguments of `train`. What is None is taken from a stopped attempt."""
    began = time.monotonic()
    record = None if replaces else folder.read_json(RECORD, shapes.AutoRecord)
    if record is not None:
        auto, data, given = _as_recorded(record, auto, data, given)
    if auto is None or data is None:
        raise UserError("There is no data to train on. Give it with --data (data=).")
    settings = Settings.of({name: given[name] for name in SETTING_NAMES if name in given})
    tell: Callable[[str], None] = functools.partial(_tell, given["progress"])

    source = source_of(data)
    source.limit_to(Budget(budget_bytes(settings.memory_budget)), may_use_disk=True)
    # Otherwise only cloning could be trained, and would win unopposed.
    uses_rewards = "reward" in source.schema.specs and not settings.goals
    source.stop_if_in_doubt(EVERY_DOUBT if uses_rewards else ["steps"])

    with folder.owned():
        if replaces and given.get("warm_start") is not None:
            raise UserError("With Auto, a warm start needs a new --out, and no --overwrite.")
        if replaces:
            folder.remove_run()
        record = record or _new_record(auto, data, given, settings)
        folder.write_json(RECORD, record)
        search = Search(train, data, folder, given, settings, tell)
        usual = candidates.for_data(auto, search.facts, settings)
        if "updates" not in record:
            record["updates"] = search.updates(usual, began)
            folder.write_json(RECORD, record)
        found = {name: usual[name]._replace(updates=n) for name, n in record["updates"].items()}
        judgement = search.judged(found)
        folder.write_json(RECORD, record | judgement._asdict())
        search.clean_up()

    tell(f"Auto chose {judgement.chosen}. {judgement.why} See {joined(folder.name, REPORT)}")
    name = judgement.chosen
    updates = search.final_updates(name, usual[name], found[name].updates, began)
    winner = usual[name]._replace(updates=updates)
    arguments = trials.arguments_for(winner, given)
    if settings.max_seconds and settings.online_steps:
        arguments["max_seconds"] = max(1, settings.max_seconds - (time.monotonic() - began))
    elif settings.max_seconds:
        # The budget has set its length. Cut short, it would not be the policy that was judged.
        arguments["max_seconds"] = None
    elif name == CLONE and not settings.steps:
        # Nothing has shown that this length does not overfit, so the run watches for that.
        arguments |= {"algorithm": winner.algorithm, "steps": None}
    return train(data=data, out=folder.address, resume=True, **arguments)


def has_begun(folder: RunFolder) -> bool:
    return folder.storage.exists(f"{folder.path}/{RECORD}")


def _tell(progress: bool, message: str) -> None:
    if progress:
        say(message, essential=False)


def _new_record(
    auto: Auto, data: Dataset, given: Mapping[str, Any], settings: Settings
) -> dict[str, Any]:
    unsaved = [name for name in _UNSAVED if given.get(name) is not None]
    return {
        "algorithm": serialization.describe(auto),
        "read": saved_arguments(source_of(data).arguments),
        "settings": {name: each for name, each in settings.to_json().items() if name in given},
        "unsaved": unsaved + ["env"] * callable(settings.env),
    }


def _as_recorded(
    record: Mapping[str, Any], auto: Auto | None, data: Dataset | None, given: dict[str, Any]
) -> tuple[Auto, Dataset, dict[str, Any]]:
    if missing := [name for name in record["unsaved"] if given.get(name) is None]:
        raise UserError(f"This run stopped while choosing. Give its {' and '.join(missing)} again.")
    settings = Settings.from_file(record["settings"])
    if "env" in settings and "env" not in given:
        settings["env"] = saved_id(settings["env"])
    if auto in (None, Auto()):
        auto = serialization.restore(Auto, record["algorithm"], "algorithm")
    return auto, read_again(record["read"]) if data is None else data, settings | given
