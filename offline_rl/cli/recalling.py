"""Reads new data as a run read its own, so that its flags need not be given again."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import offline_rl as orl
from offline_rl.cli.options import Reader
from offline_rl.core.terminal import say


def read_as_run_did(paths: Sequence[str], read: Reader, saved: Mapping[str, Any]) -> "orl.Dataset":
    """`saved` is what the run says of its data. Flags that are given now win."""
    from offline_rl.data.dataset import source_of
    from offline_rl.data.tables.roles import MissingColumnError
    from offline_rl.inference.provenance import OF_COLUMNS, Provenance

    recalled = Provenance(saved).read_options()
    given = read.keywords
    options = recalled | given
    for name in recalled.keys() & given.keys() & {"columns", "kinds"}:
        options[name] = recalled[name] | given[name]
    try:
        data = orl.read(paths, **options)
        source_of(data).partitions  # noqa: B018  (this reads the data)
    except orl.UserError as error:
        is_damage = isinstance(error, orl.DataError) and not isinstance(error, MissingColumnError)
        if is_damage or not recalled.keys() & OF_COLUMNS:
            raise
        recalled = {name: value for name, value in recalled.items() if name not in OF_COLUMNS}
        try:
            data = orl.read(paths, **(recalled | given))
            source_of(data).partitions  # noqa: B018
        except orl.UserError:
            raise error from None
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
