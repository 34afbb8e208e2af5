"""From samples of each policy's return to a ranking, its differences, and a verdict in words."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from offline_rl.evaluation.intervals import Sample

LOGGED = "the logged behaviour"
BETTER, WORSE, CANNOT_TELL = "better", "worse", "cannot tell"


@dataclasses.dataclass
class Comparison:
    """The outcome of judging several policies on the same episodes or seeds."""

    # `doubly robust`, `fitted Q` or `played`.
    method: str
    # What the values are, and how they were found, for the user.
    measure: str
    episodes: int
    # For each policy. They pair up with each other.
    samples: list[Sample]
    # The logged behaviour's. It pairs up with them unless they were played.
    logged: Sample | None = None
    # For each policy: where it departs from the log.
    departures: list[dict[str, Any]] | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    # False where there is too little data for any interval to mean much.
    can_tell: bool = True

    @property
    def order(self) -> list[int]:
        """The policies' indices, best first."""
        return sorted(range(len(self.samples)), key=lambda index: -self.samples[index].mean)


def ranked(comparison: Comparison, names: list[str]) -> dict[str, Any]:
    """Ranks the policies, and builds the result that `compare` gives."""
    policies = []
    for index in comparison.order:
        sample = comparison.samples[index]
        entry: dict[str, Any] = {"name": names[index], **sample.estimate()}
        if comparison.logged:
            gain = sample.minus(comparison.logged, paired=comparison.method != "played")
            entry["over_logged"] = _judged(gain, comparison)
        if comparison.departures:
            entry["departures"] = comparison.departures[index]
        policies.append(entry)
    differences = [
        {"first": names[first], "second": names[second]}
        | _judged(comparison.samples[first].minus(comparison.samples[second]), comparison)
        for first, second in itertools.combinations(comparison.order, 2)
    ]
    return {
        "verdict": _verdict(policies, differences[: len(policies) - 1]),
        "policies": policies,
        "logged": comparison.logged and comparison.logged.estimate(),
        "differences": differences,
        "method": comparison.method,
        "measure": comparison.measure,
        "episodes": comparison.episodes,
        "warnings": comparison.warnings,
    }


def _judged(difference: dict[str, float], comparison: Comparison) -> dict[str, Any]:
    verdict = CANNOT_TELL
    if comparison.can_tell and difference["low"] > 0:
        verdict = BETTER
    elif comparison.can_tell and difference["high"] < 0:
        verdict = WORSE
    return {**difference, "verdict": verdict}


def _verdict(policies: list[dict[str, Any]], leads: list[dict[str, Any]]) -> str:
    """`leads` are the first policy's differences from each of the others."""
    first = policies[0]["name"]
    close = [lead["second"] for lead in leads if lead["verdict"] == CANNOT_TELL]
    sentences = []
    if close:
        sentences.append(f"{first} ranks first, but we cannot tell it from {' or '.join(close)}.")
    elif leads:
        sentences.append(f"{first} is the best.")
    gain = policies[0].get("over_logged")
    subject = "it" if leads else first
    if gain and gain["verdict"] == CANNOT_TELL:
        sentences.append(f"We cannot tell whether {subject} is better than {LOGGED}.")
    elif gain:
        by = number(abs(gain["value"]))
        opening = "It" if leads else first
        sentences.append(f"{opening} is {gain['verdict']} than {LOGGED}, by {by}.")
    return " ".join(sentences) or f"{first} scores {number(policies[0]['value'])}."


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def interval(estimate: Mapping[str, Any]) -> str:
    return f"{number(estimate['value'])} ({number(estimate['low'])} to {number(estimate['high'])})"
