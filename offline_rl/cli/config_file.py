"""`--config FILE`: a run's own `config.json`, or a file of flags and their values."""

import dataclasses
import itertools
import json
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

import click

import offline_rl as orl
from offline_rl.core import addresses, limits
from offline_rl.core.errors import MalformedError

# Flags that take NAME=VALUE, by the key under which a file gives them as a table.
_TABLES = {"columns": "column", "kinds": "kind", "set": "fields", "sweep": "sweep"}
_MOST_VALUES = 100_000


@dataclasses.dataclass(frozen=True)
class Config:
    """What a file holds besides flags."""

    # The whole file, if it is a run's `config.json`.
    run: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Fields of the algorithm, and settings of `train` that have no flag.
    others: dict[str, Any] = dataclasses.field(default_factory=dict)


def load(context: click.Context, parameter: Any, path: str | None) -> Config:
    """Makes the file's flags the command's defaults, so that those on the command line win."""
    if path is None:
        return Config()
    from offline_rl.checkpoints.folder import checked_config

    try:
        content = _parsed(path)
        if "versions" in content and "policy" in content:
            return Config(run=checked_config(content))
    except MalformedError as error:
        raise orl.UserError(f"{path}: {error}. Repair the file.") from error
    flags = {each.name: each for each in context.command.params if each.name != "config"}
    defaults = {}
    others = {}
    for key, value in content.items():
        name = str(key).replace("-", "_")
        name = _TABLES.get(name, name)
        if name in flags:
            defaults[name] = _as_typed(value, flags[name])
        else:
            others[name] = value
    context.default_map = defaults
    return Config(others=others)


def _parsed(path: str) -> dict[str, Any]:
    import yaml

    from offline_rl.data.storage.store import locate

    parsers: dict[str, Callable[[str], Any]] = {
        "json": json.loads,
        "toml": tomllib.loads,
        "yaml": _load_yaml,
    }
    storage, file = locate(path)
    if not storage.is_file(file):
        raise orl.UserError(f"{path} is no file. Give a run's config.json, or your own.")
    ending = addresses.bare(path).rpartition(".")[2].lower().replace("yml", "yaml")
    if ending not in parsers:
        raise orl.UserError(f"{path} must end in .json, .toml or .yaml, to say what it is.")
    stored = storage.read(file)
    limits.check_metadata(len(stored))
    try:
        content = parsers[ending](stored.decode("utf-8-sig"))
    except MalformedError:
        raise
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise orl.UserError(f"{path} is not valid {ending.upper()}: {cause}") from error
    if not isinstance(content, dict):
        raise orl.UserError(f"{path} must hold names with their values, such as steps and lr.")
    return content


def _load_yaml(text: str) -> Any:
    """Parses YAML, after counting its values, since a few aliases can expand to billions."""
    import yaml

    nodes = [yaml.compose(text, yaml.SafeLoader)]
    # The list grows as it is walked.
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += itertools.chain(*node.value)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > _MOST_VALUES:
            raise MalformedError(f"it is past the limit of {_MOST_VALUES:,} values")
    return yaml.safe_load(text)


def _as_typed(value: Any, flag: click.Parameter) -> Any:
    """The value as it would stand on the command line."""
    if isinstance(value, Mapping) and flag.multiple:
        return [f"{name}={_table_entry(each, flag)}" for name, each in value.items()]
    if flag.multiple:
        return list(map(str, value)) if isinstance(value, list) else [str(value)]
    if isinstance(value, list):
        return ",".join(map(str, value))
    # Click refuses the text "2.5" for an integer flag, but would truncate the float 2.5.
    return value if value is None or isinstance(value, bool) else str(value)


def _table_entry(value: Any, flag: click.Parameter) -> str:
    is_names = flag.name == "column" and isinstance(value, list)
    return ",".join(map(str, value)) if is_names else str(value)
