"""Reads new data as a run read its own, so that its flags need not be given again."""

from collections.abc import Mapping, Sequence
from typing import Any

import offline_rl as orl
from offline_rl.cli.options import Reader
from offline_rl.core.terminal import say

# These describe a table's own columns, and are dropped for data that lacks those.
_OF_COLUMNS = ("columns", "kinds", "decimal", "policy", "newest_first", "shift")


def read_as_run_did(paths: Sequence[str], read: Reader, saved: Mapping[str, Any]) -> "orl.Dataset":
    """Reads `paths` with the options in `saved`, the run's record of its data. New flags win."""
    from offline_rl.data.dataset import source_of
    from offline_rl.data.questions import as_flags
    from offline_rl.data.tables.roles import MissingColumnError
    from offline_rl.inference.provenance import Provenance, overruled

    all_recalled = Provenance(saved).read_options()
    given = read.keywords
    errors: list[Exception] = []
    # Each attempt leaves out more of the run's options.
    attempts: list[tuple[str, ...]] = [()]
    if "decimal" in all_recalled:
        attempts.append(("decimal",))
    attempts.append(_OF_COLUMNS)
    for dropped in attempts:
        recalled = {name: value for name, value in all_recalled.items() if name not in dropped}
        try:
            data = orl.read(paths, **overruled(recalled, given))
            source_of(data).partitions  # noqa: B018  (this reads the data)
            break
        except orl.UserError as error:
            lacks_column = isinstance(error, MissingColumnError)
            is_damage = isinstance(error, orl.DataError) and not lacks_column
            if not errors and (is_damage or not recalled.keys() & _OF_COLUMNS):
                raise
            errors.append(error)
    else:
        raise errors[0]
    flags = as_flags({name: value for name, value in recalled.items() if name not in given})
    if flags:
        say(f"Reading as the run did: {flags}", to_stderr=True, essential=False)
    return data
