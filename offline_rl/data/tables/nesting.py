"""Finds the steps in nested JSON: under a key, in a list of episodes, or both, at any depth."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import batches, parts, roles
from offline_rl.data.tables.batches import Record

# The roles that an episode's record may give once, for all the steps inside it.
_INHERITED_ROLES = (*roles.IDS, *roles.FLAGS)


class Group(NamedTuple):
    """Neighbouring records that hold steps, and the values that their parents give them all."""

    path: str
    records: list[Record]
    inherited: Record


def holds_steps(record: Any, options: ReadOptions) -> bool:
    """Whether the record itself is a step or a batch of them."""
    if not isinstance(record, Mapping):
        return False
    if record.get("type") in batches.RLLIB_TYPES:
        return True
    return roles.holds_steps(parts.with_named_parts(record, options, is_record=True), options)


def groups(
    value: Any,
    options: ReadOptions,
    path: str = "",
    inherited: Record | None = None,
    depth: int = 0,
) -> Iterator[Group]:
    """The groups inside a value that does not hold steps itself."""
    if not isinstance(value, Mapping | list) or depth > limits.NESTING:
        return
    inherited = dict(inherited or {})
    if isinstance(value, list):
        yield from _groups_in_list(value, options, path, inherited, depth)
        return
    inherited |= _for_all_steps(value, options)
    children: dict[str, Any] = {
        key: child for key, child in value.items() if isinstance(child, Mapping | list)
    }
    records = [child for child in children.values() if holds_steps(child, options)]
    if records and (len(records) == len(children) or all(map(str.isdigit, children))):
        yield Group(path, list(children.values()), inherited)
        return
    for key, child in children.items():
        child_path = f"{path}.{key}" if path else key
        if holds_steps(child, options):
            yield Group(child_path, [child], inherited)
        else:
            yield from groups(child, options, child_path, inherited, depth + 1)


def _groups_in_list(
    items: list[Any], options: ReadOptions, path: str, inherited: Record, depth: int
) -> Iterator[Group]:
    if not any(isinstance(item, Mapping | list) for item in items[:2]):
        return
    if any(holds_steps(item, options) for item in items):
        for index, item in enumerate(items):
            if not isinstance(item, Mapping):
                raise MalformedError(f"expected a step at {path}[{index}], but found {item!r:.40}")
        yield Group(path, items, inherited)
        return
    by_item = [
        list(groups(item, options, f"{path}[{index}]", inherited, depth + 1))
        for index, item in enumerate(items)
    ]
    if not any(by_item):
        return
    for index, found in enumerate(by_item):
        if not found and not is_empty_episode(items[index]):
            raise MalformedError(f"expected steps in {path}[{index}], as in its neighbours")
        yield from found


def is_empty_episode(value: Any) -> bool:
    return value == [] or (isinstance(value, Mapping) and [] in value.values())


def _for_all_steps(parent: Record, options: ReadOptions) -> dict[str, Any]:
    """The parent's ids and end flags, and those of its values that the user named."""
    found = {}
    for name, value in parent.items():
        if isinstance(value, Mapping | list) or value is None:
            continue
        role = roles.role_named(name)
        is_usual = role in _INHERITED_ROLES and roles.plain(name) != "episodes"
        if is_usual or roles.is_chosen(name, options):
            found[name] = value
    has_id = any(roles.role_named(name) == "episode_id" for name in found)
    has_own_steps = any(_starts_with_step(child, options) for child in parent.values())
    if not has_id and has_own_steps and isinstance(parent.get("id"), int | str):
        found["episode_id"] = parent["id"]
    return found


def _starts_with_step(value: Any, options: ReadOptions) -> bool:
    """Whether this is a list of single steps, and not of episodes."""
    if not isinstance(value, list) or not value or not holds_steps(value[0], options):
        return False
    rewards = [item for name, item in value[0].items() if roles.role_named(name) == "reward"]
    return bool(rewards) and not isinstance(rewards[0], list)
