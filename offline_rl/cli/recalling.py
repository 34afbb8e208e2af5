"""Reads new data as a run read its own, so that its flags need not be given again."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import offline_rl as orl
from offline_rl.cli.options import Reader
from offline_rl.core.terminal import say

# These describe a table's own columns, and are dropped for data that lacks those.
_OF_COLUMNS = ("columns", "kinds", "decimal", "policy")
_RECALLED = (*_OF_COLUMNS, "fill", "suspect_rows", "episode_ids", "time_limit", "shift_rewards")


def read_as_run_did(paths: Sequence[str], read: Reader, saved: Mapping[str, Any]) -> "orl.Dataset":
    """`saved` is what the run says of its data. Flags that are given now win."""
    from offline_rl.data.dataset import source_of
    from offline_rl.data.tables.roles import MissingColumnError

    recalled = _recalled(saved)
    given = read.keywords
    options = recalled | given
    for name in recalled.keys() & given.keys() & {"columns", "kinds"}:
        options[name] = recalled[name] | given[name]
    try:
        data = orl.read(paths, **options)
        source_of(data).partitions  # noqa: B018  (this reads the data)
    except orl.UserError as error:
        is_damage = isinstance(error, orl.DataError) and not isinstance(error, MissingColumnError)
        if is_damage or not recalled.keys() & _OF_COLUMNS:
            raise
        recalled = {name: value for name, value in recalled.items() if name not in _OF_COLUMNS}
        try:
            data = orl.read(paths, **(recalled | given))
            source_of(data).partitions  # noqa: B018
        except orl.UserError:
            raise error from None
    flags = _as_flags({name: value for name, value in recalled.items() if name not in given})
    if flags:
        say(f"Reading as the run did: {flags}", to_stderr=True, essential=False)
    return data


def _recalled(saved: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(saved.get("options") or saved.get("read") or {})
    # In less data, a column of labels may hold only digits, and a date may be ambiguous.
    reading = saved.get("reading", {})
    with_role = {source for sources in reading.get("roles", {}).values() for source in sources}
    found = {
        name: kind
        for name, kind in reading.get("kinds", {}).items()
        if name in with_role and (kind == "category" or "%" in kind)
    }
    options["kinds"] = found | options.get("kinds", {})
    return {
        name: options[name]
        for name in _RECALLED
        if options.get(name) not in (None, False, {}, "auto")
    }


def _as_flags(options: Mapping[str, Any]) -> str:
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            for key, item in value.items():
                text = item if isinstance(item, str) else ",".join(item)
                words += [flag.removesuffix("s"), f"{key}={text}"]
        else:
            words += [flag] if value is True else [flag, str(value)]
    return shlex.join(words)
