"""Opens the data for each player, with the columns that it observes."""

from typing import Any

from offline_rl.core import memory
from offline_rl.core.column_names import root
from offline_rl.core.errors import UserError
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.opening import read
from offline_rl.data.reading import check_same_order
from offline_rl.data.source import Source
from offline_rl.inference.policy import Policy
from offline_rl.loader.preparing import baked


def within_budget(data: Dataset, memory_budget: int | str | None) -> Source:
    """The data's source with this memory budget. Prepared data gets its original schema."""
    source = source_of(data)
    source.budget = memory.Budget(memory.budget_bytes(memory_budget))
    return baked.as_logged(source)


def with_columns_of(policy: Policy, source: Source) -> Source:
    """The data, read again if the policy observes other columns of it than it was read with."""
    wanted = policy._features.reading.roles
    reading = source.reading
    has = {*reading.extras, *(column for columns in reading.roles.values() for column in columns)}
    has_all = all(has.issuperset(columns) for columns in wanted.values())
    if not wanted or not has_all or wanted == reading.of_observations().roles:
        return source
    if source.arguments is None or "path" not in source.arguments:
        check_same_order(policy._features.reading, reading)
        raise UserError(
            f"The policy observes {dict(wanted)}, and this data was read with other columns. To "
            "have it read for each policy, give a Dataset that comes straight from files."
        )
    own = policy._provenance.read_options()
    columns = {
        ours: theirs for ours, theirs in source.arguments["columns"].items() if root(ours) != "obs"
    }
    for ours, theirs in wanted.items():
        columns[ours] = list(theirs) if len(theirs) > 1 else theirs[0]
    observed = {column for theirs in wanted.values() for column in theirs}
    dropped = {each for theirs in reading.of_observations().roles.values() for each in theirs}
    kinds = {column: kind for column, kind in source.kinds.items() if column not in dropped}
    kinds |= {column: kind for column, kind in own.get("kinds", {}).items() if column in observed}
    changes: dict[str, Any] = {"columns": columns, "kinds": kinds, "fill": own.get("fill")}
    return within_budget(read(**source.arguments | changes), source.budget.nbytes)
