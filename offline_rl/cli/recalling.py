"""Reads new data as a run read its own, so that its flags need not be given again."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import offline_rl as orl
from offline_rl.cli.options import Reader
from offline_rl.core.terminal import say

# These describe a table's own columns, and are dropped for data that lacks those.
_OF_COLUMNS = ("columns", "kinds", "decimal", "policy")


def read_as_run_did(paths: Sequence[str], read: Reader, saved: Mapping[str, Any]) -> "orl.Dataset":
    """`saved` is what the run says of its data. Flags that are given now win."""
    from offline_rl.data.dataset import source_of
    from offline_rl.data.tables.roles import MissingColumnError
    from offline_rl.inference.provenance import Provenance

    all_recalled = Provenance(saved).read_options()
    given = read.keywords
    errors: list[Exception] = []
    attempts = [(), ("decimal",), _OF_COLUMNS] if "decimal" in all_recalled else [(), _OF_COLUMNS]
    for dropped in attempts:
        recalled = {name: value for name, value in all_recalled.items() if name not in dropped}
        options = recalled | given
        for name in recalled.keys() & given.keys() & {"columns", "kinds"}:
            options[name] = recalled[name] | given[name]
        try:
            data = orl.read(paths, **options)
            source_of(data).partitions  # noqa: B018  (this reads the data)
            break
        except orl.UserError as error:
            is_damage = isinstance(error, orl.DataError) and not isinstance(
                error, MissingColumnError
            )
            if not errors and (is_damage or not recalled.keys() & _OF_COLUMNS):
                raise
            errors.append(error)
    else:
        raise errors[0]
    flags = _as_flags({name: value for name, value in recalled.items() if name not in given})
    if flags:
        say(f"Reading as the run did: {flags}", to_stderr=True, essential=False)
    return data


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
