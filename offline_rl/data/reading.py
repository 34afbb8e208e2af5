"""`Reading`: how a dataset's own columns became observations, actions and episodes."""

import dataclasses
import shlex
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from annotated_types import MinLen
from typing_extensions import TypedDict

from offline_rl.core import column_names
from offline_rl.core.errors import DataError, abridged
from offline_rl.data.questions import Question, QuestionJson

# The kinds of a column. A `strptime` format, such as `%d/%m/%Y`, is a time too.
NUMBER = "number"
CATEGORY = "category"
TIME = "time"
INDEX = "index"
PICTURE = "picture"
# An id whose spelling may vary.
NAME = "name"
KINDS = (NUMBER, CATEGORY, TIME, INDEX, PICTURE, NAME)
_MOST_NAMES_SHOWN = 12


def is_time_format(kind: str) -> bool:
    return "%" in kind


def is_time(kind: str | None) -> bool:
    return kind is not None and (kind == TIME or is_time_format(kind))


class ReadingJson(TypedDict, total=False):
    roles: dict[str, Annotated[list[str], MinLen(1)]]
    kinds: dict[str, str]
    extras: list[str]
    left_out: dict[str, str]
    ends: list[str]
    decisions: list[str]
    questions: list[QuestionJson]


@dataclasses.dataclass(frozen=True)
class Reading:
    """The role and kind of each source column. A dataset's is merged from those of its blocks."""

    # Our name for a column, such as `obs/arm` or `reward`, and the source columns behind it.
    roles: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # By source column.
    kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Source columns that have no role. They can be read, but no model gets them unasked.
    extras: tuple[str, ...] = ()
    # What was not read, and why.
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The rules that end an episode, as phrases that complete "An episode ends".
    ends: tuple[str, ...] = ()
    # What was inferred from the data, in words for the user, and what is still ambiguous.
    decisions: tuple[str, ...] = ()
    questions: tuple[Question, ...] = ()
    # Columns that are named like a role that their values do not fit.
    roleless: frozenset[str] = frozenset()
    # Our names for the extra columns that the first pass left on the disk.
    unread: frozenset[str] = frozenset()

    @staticmethod
    def merge(readings: Iterable["Reading"]) -> "Reading":
        """Where files name a role differently, the first one's names stand for all."""
        total = Reading()
        for reading in readings:
            total = Reading(
                roles=_union(total.roles, reading.roles),
                kinds=_union(total.kinds, reading.kinds),
                extras=tuple(dict.fromkeys([*total.extras, *reading.extras])),
                left_out=_union(total.left_out, reading.left_out),
                ends=tuple(dict.fromkeys([*total.ends, *reading.ends])),
                decisions=tuple(dict.fromkeys([*total.decisions, *reading.decisions])),
                questions=_first_of_each_doubt([*total.questions, *reading.questions]),
                roleless=total.roleless | reading.roleless,
                unread=total.unread | reading.unread,
            )
        extras = tuple(name for name in total.extras if name not in total.left_out)
        return dataclasses.replace(total, extras=extras)

    def of_observations(self) -> "Reading":
        """The part that a policy needs, to take observations by their source columns' names."""
        roles = {name: self.roles[name] for name in column_names.under("obs", self.roles)}
        sources = [source for sources in roles.values() for source in sources]
        kinds = {
            name: self.kinds[name] for name in sources if self.kinds.get(name, NUMBER) != NUMBER
        }
        return Reading(roles, kinds)

    def lines(self) -> list[str]:
        """A description for the user, with a line for each role."""
        lines = []
        for role, sources in self.roles.items():
            lines.append(f"{role} <- {_listed([self._with_kind(source) for source in sources])}")
        if self.extras:
            lines.append(f"not used: {_listed(self.extras)}")
        lines += [f"left out: {name} ({why})" for name, why in self.left_out.items()]
        if self.ends:
            lines.append(f"an episode ends {'; or '.join(self.ends)}")
        return [*lines, *self.decisions]

    def _with_kind(self, source: str) -> str:
        kind = self.kinds.get(source, NUMBER)
        return source if kind == NUMBER else f"{source} ({kind})"

    def to_json(self) -> dict[str, Any]:
        return {
            "roles": {role: list(sources) for role, sources in self.roles.items()},
            "kinds": dict(self.kinds),
            "extras": list(self.extras),
            "left_out": dict(self.left_out),
            "ends": list(self.ends),
            "decisions": list(self.decisions),
            "questions": [question.to_json() for question in self.questions],
        }

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Reading":
        roles = fields.get("roles", {})
        return Reading(
            roles={role: tuple(map(str, sources)) for role, sources in roles.items()},
            kinds={name: str(kind) for name, kind in fields.get("kinds", {}).items()},
            extras=tuple(fields.get("extras", ())),
            left_out=dict(fields.get("left_out", {})),
            ends=tuple(fields.get("ends", ())),
            decisions=tuple(fields.get("decisions", ())),
            questions=tuple(map(Question.from_json, fields.get("questions", ()))),
        )

    @staticmethod
    def of_episodes(ends: str, **roles: str) -> "Reading":
        """For a format that fixes its own names."""
        return Reading({role: (source,) for role, source in roles.items()}, ends=(ends,))


def check_same_order(expected: Reading, found: Reading) -> None:
    """Refuses a vector that is made of the same columns in another order."""
    for role, sources in expected.roles.items():
        others = found.roles.get(role, sources)
        if others != sources and sorted(others) == sorted(sources):
            raise DataError(
                f"'{role}' is made of {_listed(others)} here, but was of {_listed(sources)}. Read "
                f"it in that order, with --column {shlex.quote(role + '=' + ','.join(sources))}."
            )


def _first_of_each_doubt(questions: Iterable[Question]) -> tuple[Question, ...]:
    """Keeps the first question of each doubt, since later ones may be mere consequences of it."""
    by_doubt: dict[str, Question] = {}
    for question in questions:
        by_doubt.setdefault(question.doubt, question)
    return tuple(by_doubt.values())


def _union(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    return {**first, **{name: value for name, value in second.items() if name not in first}}


def _listed(names: Iterable[str]) -> str:
    return abridged(list(names), _MOST_NAMES_SHOWN)
