"""`RunRequest`: the arguments of `train`, with those of a resumed run filled in."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.connectors import base
from offline_rl.connectors.builtin.observations import Resize
from offline_rl.core import documents, serialization
from offline_rl.core.addresses import without_secrets
from offline_rl.core.errors import UserError
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.mixing import mix
from offline_rl.data.opening import read
from offline_rl.data.source import Source
from offline_rl.envs.making import saved_id
from offline_rl.loader.preparing.prepare import prepare
from offline_rl.models import saving
from offline_rl.models.config import Model, as_model
from offline_rl.training.settings import Settings

ModelLike = Model | str | nn.Module


@dataclasses.dataclass(frozen=True)
class RunRequest:
    """What to train, on what, and how. Nothing has been read or built yet."""

    algorithm: Algorithm
    source: Source
    # None is the usual chain for the data.
    connectors: Sequence[Any] | None
    model: Model
    settings: Settings

    @staticmethod
    def of(
        algorithm: Algorithm | None,
        data: Dataset | None,
        connectors: Sequence[Any] | None,
        model: ModelLike | None,
        settings: dict[str, Any],
        saved: Mapping[str, Any] | None = None,
    ) -> "RunRequest":
        """What the user does not give is taken from `saved`, a resumed run's configuration."""
        if saved is not None:
            algorithm = _resumed_algorithm(algorithm, saved["algorithm"])
            connectors, model, settings = as_saved(saved, connectors, model, settings)
            if data is None:
                data = read_again(saved["data"]["read"])
        if not isinstance(algorithm, Algorithm):
            raise UserError(f"Expected an algorithm, such as BC(), but found {algorithm!r}.")
        if data is None:
            raise UserError("There is no data to train on. Give it with --data (data=).")
        model = as_model("auto" if model is None else model)
        return RunRequest(algorithm, source_of(data), connectors, model, Settings.of(settings))


def as_saved(
    saved: Mapping[str, Any],
    connectors: Sequence[Any] | None,
    model: ModelLike | None,
    settings: dict[str, Any],
) -> tuple[Sequence[Any], ModelLike, dict[str, Any]]:
    """The connectors, the model and the settings, with a run's own where none are given."""
    if connectors is None:
        connectors = [base.restore(described) for described in saved["connectors"]]
    elif isinstance(connectors, Sequence):
        connectors = [_resizing_as_saved(each, saved["connectors"]) for each in connectors]
    model = _resumed_model(model, saved["policy"]["model"])
    return connectors, model, _resumed_settings(settings, saved["settings"])


def _resumed_algorithm(given: Algorithm | None, saved: Mapping[str, Any]) -> Algorithm:
    """The saved algorithm, or `given` with the saved values for its data-dependent defaults."""
    if given is None:
        return serialization.restore(Algorithm, saved, "algorithm")
    if not isinstance(given, Algorithm) or serialization.name_of(type(given)) != saved["name"]:
        return given
    left = [name for name in given._from_data if getattr(given, name) is None]
    with serialization.restoring("algorithm", saved["name"]):
        fields = {name: saved["fields"].get(name) for name in left}
        return dataclasses.replace(given, **documents.fields_of(type(given), fields))


def _resumed_model(given: ModelLike | None, saved: Mapping[str, Any]) -> ModelLike:
    """The saved model, also where the user names its kind again, as in `--model lstm`."""
    saved_kind = saved["memory"] or saved["encoder"]
    return saving.restore(saved) if given is None or given == saved_kind else given


def _resumed_settings(given: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    settings = Settings.from_file(saved)
    settings["env"] = given["env"] if "env" in given else saved_id(saved["env"])
    if not settings["env"]:
        # An environment's factory is not saved, and these cannot do without it.
        settings |= {"stop_return": None, "eval_every": None}
    return settings | given


def saved_arguments(arguments: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """What a run keeps in order to read its data again. It has no credentials."""
    if arguments is None:
        return None
    if "mix" in arguments:
        return {**arguments, "mix": list(map(saved_arguments, arguments["mix"]))}
    return {**arguments, "path": list(map(without_secrets, arguments["path"]))}


def read_again(arguments: Mapping[str, Any] | None) -> Dataset:
    if arguments is None:
        raise UserError(
            "This run's data did not come straight from files. Give it again, with --data (data=)."
        )
    if "mix" in arguments:
        return mix([read_again(each) for each in arguments["mix"]], arguments["weights"])
    return read(**arguments)


def prepared_once(data: Dataset, out: str, memory_budget: Any) -> Mapping[str, Any]:
    """The arguments with which each of several runs opens the prepared data."""
    source = source_of(data)
    if source.prepared and source.arguments:
        return source.arguments
    is_files = source.key is not None
    # Data from memory cannot be told from what an earlier attempt prepared.
    prepare(data, out, memory_budget=memory_budget, overwrite=not is_files)
    return {"path": out, "engine": "local"}


def _resizing_as_saved(connector: Any, saved: Sequence[Mapping[str, Any]]) -> Any:
    """A run that began without antialiasing goes on without it."""
    if type(connector) is not Resize:
        return connector
    plain = dataclasses.replace(connector, antialias=False)
    return plain if base.describe(plain) in saved else connector
