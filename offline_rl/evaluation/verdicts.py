"""From each policy's estimate to a ranking, the differences, and a verdict in words."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from offline_rl.evaluation.intervals import Estimate
from offline_rl.evaluation.on_logs import Judged

LOGGED = "the logged behaviour"
BETTER, WORSE, CANNOT_TELL = "better", "worse", "cannot tell"
NO_ESTIMATE: dict[str, Any] = {"value": None, "low": None, "high": None}
Result = Mapping[str, Any]


@dataclasses.dataclass
class Comparison:
    """Estimates from the same episodes or seeds, so that their differences are paired."""

    # For each policy: its estimate or None, and the other keys of its entry in the result.
    estimates: list[Estimate | None]
    entries: list[dict[str, Any]]
    logged: Estimate | None = None
    # The least and the most that an episode could earn.
    bounds: tuple[float, float] = (-math.inf, math.inf)
    # For each policy, the distance of its actions from the logged ones. None in an environment.
    distances: list[float] | None = None

    @staticmethod
    def on_log(judged: Judged) -> "Comparison":
        entries = []
        for own, departures in zip(judged.estimates, judged.departures, strict=True):
            support = {"untried_share": own.untried, "leaving_share": own.leaving}
            entry = {"method": own.method, "reason": own.reason, "departures": departures | support}
            entries.append(entry)
        estimates = [own.best for own in judged.estimates]
        return Comparison(estimates, entries, judged.logged, judged.bounds, judged.distances)

    @property
    def order(self) -> list[int]:
        """The policies' indices, best first.

        In an environment they are ranked by mean return, and on a log by the low end of the
        interval. Those with no estimate come last, the one most like the log first.
        """

        def key(index: int) -> tuple[bool, float, float]:
            own = self.estimates[index]
            if own is None:
                return True, (self.distances or [0.0] * (index + 1))[index], 0
            sure = own.value if self.distances is None else own.within(*self.bounds)["low"]
            return False, -sure, -own.value

        return sorted(range(len(self.estimates)), key=key)

    def difference(self, first: Estimate | None, second: Estimate | None) -> dict[str, Any]:
        if first is None or second is None:
            return NO_ESTIMATE | {"verdict": CANNOT_TELL}
        low, high = self.bounds
        # The reported values are clipped to the bounds, so their difference uses the clipped ones.
        first, second = (
            each.replace(value=each.within(low, high)["value"]) for each in (first, second)
        )
        gap = (first - second).within(low - min(high, second.high), high - max(low, second.low))
        # A policy that acts just as the log does differs from it by rounding.
        rounding = 1e-9 * max(abs(first.value), abs(second.value))
        verdict = CANNOT_TELL
        if gap["low"] > rounding:
            verdict = BETTER
        elif gap["high"] < -rounding:
            verdict = WORSE
        return gap | {"verdict": verdict}


def ranked(names: Sequence[str], comparison: Comparison) -> dict[str, Any]:
    """The `policies`, best first, the `logged` behaviour, and the `differences` of all pairs."""
    estimates, logged = comparison.estimates, comparison.logged
    policies = []
    for index in comparison.order:
        own = estimates[index]
        value = NO_ESTIMATE if own is None else own.within(*comparison.bounds)
        entry = {"name": names[index], **value, **comparison.entries[index]}
        if logged is not None:
            entry["over_logged"] = comparison.difference(own, logged)
        policies.append(entry)
    differences = [
        {"first": names[first], "second": names[second]}
        | comparison.difference(estimates[first], estimates[second])
        for first, second in itertools.combinations(comparison.order, 2)
    ]
    return {
        "policies": policies,
        "logged": logged and logged.within(*comparison.bounds),
        "differences": differences,
    }


def verdict(ranking: Result, outcome: str) -> str:
    """A few sentences on the first policy. `outcome` names what the values are."""
    first, *others = ranking["policies"]
    name = first["name"]
    if first["value"] is None:
        reasons = {each["reason"] for each in ranking["policies"]}
        if len(reasons) > 1:
            return f"The data supports no estimate of {outcome} for any of these policies."
        return f"There is no estimate of {outcome}: {first['reason']}."

    leads = [each for each in ranking["differences"][: len(others)] if each["value"] is not None]
    close = [lead["second"] for lead in leads if lead["verdict"] != BETTER]
    unjudged = [each["name"] for each in others if each["value"] is None]
    sentences = []
    if close:
        sentences.append(f"{name} ranks first, but we cannot tell it from {' or '.join(close)}.")
    elif leads:
        sentences.append(f"{name} is the best{' that can be judged' if unjudged else ''}.")

    gain = first.get("over_logged")
    subject = "It" if sentences else name
    if gain is None:
        sentences.append(f"{subject} gets {interval(first)} in {outcome}.")
    elif gain["verdict"] == CANNOT_TELL:
        subject = "it" if sentences else name
        sentences.append(f"We cannot tell whether {subject} is better than {LOGGED} in {outcome}.")
    else:
        digits = _digits(gain)
        by, own, logged = (
            number(each, digits)
            for each in (abs(gain["value"]), first["value"], ranking["logged"]["value"])
        )
        sentences.append(
            f"{subject} is {gain['verdict']} than {LOGGED}, by {by} in {outcome}: {own} against "
            f"{logged}."
        )
    if unjudged:
        sentences.append(f"The data cannot judge {' or '.join(unjudged)}.")
    return " ".join(sentences)


def number(value: float, digits: int | None = None) -> str:
    """With this many decimals, or else with three significant digits."""
    if digits is None:
        digits = 2 - math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
    if not -9 < digits < 9:
        return f"{value:.3g}"
    return f"{round(value, digits) + 0:,.{max(0, digits)}f}"


def interval(estimate: Result, signed: bool = False) -> str:
    if estimate["value"] is None:
        return "no estimate"
    texts = [number(estimate[end], _digits(estimate)) for end in NO_ESTIMATE]
    value, low, high = (f"+{text}" if signed and text[0] != "-" else text for text in texts)
    return f"{value} ({low} to {high})"


def _digits(estimate: Result) -> int | None:
    """As many decimals as show two digits of the interval's width."""
    width = estimate["high"] - estimate["low"]
    if not 1e-6 * abs(estimate["value"]) < width < math.inf:
        return None
    return max(0, 1 - math.floor(math.log10(width)))
