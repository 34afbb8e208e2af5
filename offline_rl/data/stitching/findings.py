"""`Findings`: the questions and decisions that the checks collect while tables are stitched."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from offline_rl.core import column_names
from offline_rl.core.errors import abridged
from offline_rl.data.options import UNUSED, ReadOptions
from offline_rl.data.questions import Answer, Doubt, Question
from offline_rl.data.reading import is_time_format
from offline_rl.data.stitching.indexing import TableIndex
from offline_rl.data.tables import hints
from offline_rl.data.tables.hints import Hint

NEWEST_FIRST = Answer("the newest row comes first", {"newest_first": True})
ONE_STEP_EACH = Answer("each row is an episode of its own", {"time_limit": 1})
# With fewer steps or episodes, a pattern may well be chance.
FEWEST = 10
AS_LOGGED = {"ends": "as_logged"}


@dataclasses.dataclass
class Findings:
    index: TableIndex
    options: ReadOptions
    questions: list[Question] = dataclasses.field(default_factory=list)
    # What was decided, as lines of the reading.
    decisions: list[str] = dataclasses.field(default_factory=list)

    def ask(
        self,
        topic: str,
        doubt: Doubt,
        place: str,
        problem: str,
        answers: Sequence[Answer],
        is_settled: bool = False,
    ) -> None:
        """Adds a question. Its answers need only be likely, since each is tried before it is used.

        `is_settled` says that the first answer can be taken without asking the user.
        """
        self.questions.append(Question(doubt, place, problem, tuple(answers), topic, is_settled))

    def is_chosen(self, role: str) -> bool:
        return role in self.options.columns

    def hints(self, *roles: str) -> list[Hint]:
        """The hints whose names suggest one of these roles, those with clear names first."""
        found = [hint for hint in hints.among(self.index.segments) if hint.role in roles]
        return sorted(found, key=lambda hint: not hint.is_plain)

    def as_ids(self) -> list[Answer]:
        """An answer for each hint that may be an episode or environment id, which reads it so."""
        return [self.as_id(hint) for hint in self.hints("env_id", "episode_id")]

    def as_id(self, hint: Hint) -> Answer:
        if hint.role == "env_id":
            return named(f"each '{hint.name}' plays episodes of its own", "env_id", hint.name)
        others = self.index.reading.roles.get("episode_id", ())
        meaning = f"'{hint.name}' is part of" if others else f"'{hint.name}' is"
        return named(f"{meaning} the episode's id", "episode_id", *others, hint.name)

    def without_next_obs(self) -> Answer:
        by_role = self.index.reading.roles
        sources = [
            each for name in column_names.under("next_obs", by_role) for each in by_role[name]
        ]
        ignoring = unused(*dict.fromkeys(source.partition("/")[0] for source in sources))
        return Answer("the next row's obs is the right one", ignoring.options)

    def as_orders(self) -> list[Answer]:
        """An answer for each hint that may be a step counter or a clock, which sorts by it."""
        return [as_order(hint) for hint in self.hints("t", "clock")]


def named(meaning: str, role: str, *sources: str) -> Answer:
    """An answer that gives these source columns the role."""
    return Answer(meaning, {"columns": {role: sources[0] if len(sources) == 1 else list(sources)}})


def unused(*sources: str) -> Answer:
    """An answer that takes any role away from these source columns."""
    names = [name.removeprefix("-") for name in sources]
    return named(f"{abridged(list(map(repr, names)), 3)} means something else", UNUSED, *names)


def as_order(hint: Hint) -> Answer:
    answer = named(f"'{hint.name}' gives the order of the steps", "order_by", *hint.sources)
    options: dict[str, Any] = dict(answer.options)
    if is_time_format(hint.kind):
        options["kinds"] = {hint.sources[0]: hint.kind}
    return Answer(answer.meaning, options)
