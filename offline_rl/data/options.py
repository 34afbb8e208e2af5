"""`ReadOptions`: how to read the files."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from offline_rl.core import column_names, memory

# Our name for a column, and the table's column, or its columns that make up one value.
ColumnChoices = Mapping[str, str | Sequence[str]]
# In `columns`, this names those that have no role, whatever their names suggest.
UNUSED = "unused"
StepsHook = Callable[[pa.Table], Any]
# A record is held as it is stored, as it is parsed, and as columns.
_RECORD_COPIES = 3
_SAVED = (
    "columns", "kinds", "fill", "decimal", "suspect_rows", "episode_ids", "time_limit",
    "ends", "newest_first", "time_axis", "shift", "pictures", "policy", "split", "skip_bad",
)  # fmt: skip


class Packing(NamedTuple):
    """Asks for prepared columns as they are stored: frames compressed, and channels first."""

    # Leaves every wide column in its file, to be read a batch at a time.
    mapped: bool = False
    # Copies remote shards to this node's cache, for data that is read more than once.
    copies: bool = False
    # Gets the bytes of a file that only the node which prepared it has.
    fetch: Callable[[str], bytes] | None = None


class Acting(NamedTuple):
    """Asks for rows that a policy is to act on."""

    # The top-level columns that the policy reads.
    reads: frozenset[str]
    # Whether the policy uses earlier steps. If not, the order of the rows does not matter.
    has_history: bool
    # For each action or reward column that it reads: a placeholder row, for blocks that lack it.
    stand_ins: Mapping[str, Any]
    # Gives the columns that may identify each row, as they are stored, instead of steps.
    gives_keys: bool = False


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The user's options, as `read` documents them, and the settings of the current pass."""

    columns: ColumnChoices = dataclasses.field(default_factory=dict)
    kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fill: str | None = None
    decimal: str | None = None
    suspect_rows: str = "auto"
    episode_ids: str = "auto"
    time_limit: int | None = None
    ends: str = "auto"
    newest_first: bool = False
    time_axis: int | None = None
    shift: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pictures: str | None = None
    policy: str | None = None
    split: str | None = None
    skip_bad: bool = False
    to_steps: StepsHook | None = None

    # The top-level columns that will be used, `next_obs` among them. None is all.
    wanted: frozenset[str] | None = None
    # About how much of a file to parse at a time.
    block_bytes: int = 8 * 2**20
    # A record or an episode that would not fit in this much memory is refused.
    budget: int | None = None
    # How prepared shards are read. None unpacks them, as users see them.
    packing: Packing | None = None
    acting: Acting | None = None
    # The options, and the columns in `kinds`, that were restored from a saved run and not given by
    # the user. They may be meant for another format, so it is no error if they do not apply.
    recalled: frozenset[str] = frozenset()
    recalled_kinds: frozenset[str] = frozenset()
    # Whether this is the first pass, which gathers evidence on the reading.
    is_indexing: bool = False
    # Whether that pass indexes every row on its own, so that repeated rows can be compared.
    row_by_row: bool = False
    # Whether a record of several steps is an arbitrary cut of a log, and not a whole episode.
    records_are_chunks: bool = False
    # Columns whose name suggests a role that their values do not fit.
    roleless: frozenset[str] = frozenset()
    # The `key=value` folders that the file is in, which are columns of its table.
    folder_keys: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def saved(self) -> dict[str, Any]:
        """The user's options, as a run saves them. `to_steps` is code, and is not among them."""
        return {name: getattr(self, name) for name in _SAVED}

    def wants(self, name: str) -> bool:
        return self.wanted is None or column_names.root(name) in self.wanted

    def require_room(self, nbytes: int, place: str) -> None:
        """Refuses a record that the budget could not hold. Call it before that is read."""
        what = f"{place}: a record that has to be read whole"
        memory.require(_RECORD_COPIES * nbytes, self.budget, what)

    def with_added(self, added: Mapping[str, Any]) -> "ReadOptions":
        """With more keywords of `read`, as when flags are added to a command."""
        changes = dict(added)
        for name in changes.keys() & {"kinds", "shift"}:
            changes[name] = {**getattr(self, name), **added[name]}
        if "columns" in added:
            changes["columns"] = with_columns_added(self.columns, added["columns"])
        return self.replace(**changes)

    def replace(self, **changes: Any) -> "ReadOptions":
        return dataclasses.replace(self, **changes)


def with_columns_added(columns: ColumnChoices, added: ColumnChoices) -> ColumnChoices:
    """A later choice for a name replaces an earlier one, but unused columns add up."""
    joined = {**columns, **added}
    if UNUSED in columns and UNUSED in added:
        joined[UNUSED] = [*names_of(columns[UNUSED]), *names_of(added[UNUSED])]
    return joined


def names_of(source: str | Sequence[str]) -> list[str]:
    return [source] if isinstance(source, str) else list(source)
