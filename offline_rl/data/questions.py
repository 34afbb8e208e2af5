"""What the data leaves open about how to read it. A question stops the jobs that it affects."""

import dataclasses
import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from typing_extensions import TypedDict

from offline_rl.core.errors import DataError

# What a question puts in doubt: which rows are steps and what their actions are; which step follows
# which; which step a reward is for; or whether an episode's end is a termination.
Doubt = Literal["steps", "order", "rewards", "ends"]
EVERY_DOUBT: tuple[Doubt, ...] = ("steps", "order", "rewards", "ends")
# With one of these open, it is not known what the episodes are.
OF_EPISODES: tuple[Doubt, ...] = ("steps", "order")
_JOBS_STOPPED = {
    "steps": "all training",
    "order": "training that uses earlier or later steps",
    "rewards": "training that uses rewards",
    "ends": "training that uses returns",
}
# The command has a singular flag for each item of these keywords of `read`.
_FLAG_OF_ITEMS = {"columns": "--column", "kinds": "--kind", "shift": "--shift"}


class AnswerJson(TypedDict):
    meaning: str
    options: dict[str, Any]
    outcome: str


class QuestionJson(TypedDict):
    doubt: Doubt
    place: str
    problem: str
    answers: list[AnswerJson]


@dataclasses.dataclass(frozen=True)
class Answer:
    """One way to read the data."""

    # Completes "If ...".
    meaning: str
    # Keywords of `read`, to add to those that were given.
    options: Mapping[str, Any]
    # What reading with them gave, such as `30 episodes and 689 steps`.
    outcome: str = ""


@dataclasses.dataclass(frozen=True)
class Question:
    """An ambiguity in the data, and the options of `read` that would resolve it."""

    doubt: Doubt
    place: str
    problem: str
    answers: tuple[Answer, ...]
    # Identifies the question, to tell whether it comes up again under other options.
    topic: str = ""
    # Whether the data shows that the first answer is the right one.
    is_settled: bool = False

    def lines(self) -> list[str]:
        """The problem, and then a line for each answer that ends in its flags."""
        lines = [f"{self.place}: {self.problem}."]
        for answer in self.answers:
            outcome = f" (this gives {answer.outcome})" if answer.outcome else ""
            lines.append(f"  If {answer.meaning}{outcome}, add {as_flags(answer.options)}")
        return lines

    def as_warning(self) -> list[str]:
        """The lines that `inspect` shows."""
        first, *answers = self.lines()
        return [f"{first} This stops {_JOBS_STOPPED[self.doubt]}.", *answers]

    def to_json(self) -> dict[str, Any]:
        answers = [dataclasses.asdict(answer) for answer in self.answers]
        return {
            "doubt": self.doubt,
            "place": self.place,
            "problem": self.problem,
            "answers": answers,
        }

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Question":
        answers = tuple(Answer(**answer) for answer in fields["answers"])
        return Question(fields["doubt"], fields["place"], fields["problem"], answers)


def stop_at_first(questions: Iterable[Question], doubts: Collection[Doubt]) -> None:
    """Raises for the first question that has one of these doubts."""
    for question in questions:
        if question.doubt not in doubts:
            continue
        keywords = [
            ", ".join(f"{name}={value!r}" for name, value in answer.options.items())
            for answer in question.answers
        ]
        in_python = [f"In Python, give the reader {'; or '.join(keywords)}."] if keywords else []
        raise DataError(*question.lines(), *in_python)


def as_flags(options: Mapping[str, Any]) -> str:
    """Keywords of `read`, as the command takes them."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name in _FLAG_OF_ITEMS:
            for key, item in value.items():
                text = item if isinstance(item, str) else ",".join(item)
                words += [_FLAG_OF_ITEMS[name], f"{key}={text}"]
        else:
            words += [flag] if value is True else [flag, str(value)]
    return shlex.join(words)
