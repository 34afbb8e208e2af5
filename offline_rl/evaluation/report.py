"""Shows a comparison, or one run, as a self-contained HTML page."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from offline_rl.checkpoints.folder import RunFolder
from offline_rl.core import page
from offline_rl.core.errors import UserError, muted
from offline_rl.core.page import Html, tag
from offline_rl.core.terminal import lines
from offline_rl.data.reading import Reading
from offline_rl.data.source import Source
from offline_rl.data.storage.store import PathLike
from offline_rl.envs.making import EnvLike
from offline_rl.evaluation.online import evaluate
from offline_rl.evaluation.ranking import LOGGED, interval, number
from offline_rl.inference.policy import Policy

Result = Mapping[str, Any]
_CURVES = {
    "return_mean": "Return in the environment",
    "loss": "Training loss (each algorithm's own)",
    "val_accuracy": "Held-out accuracy",
    "val_mse": "Held-out squared error",
    "val_nll": "Held-out negative log-likelihood",
}
# Okabe and Ito's, which people who are colour-blind can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_GREY = "#777777"
_CLIP_STEPS = 600
_MOST_POLICIES_IN_PAIRS = 6
_STYLE = """
.verdict{font-size:1.25em;background:#f2f6fa;border-left:5px solid #0072b2;padding:.7em 1em}
.note{color:#555}
.cards{display:grid;gap:1em 2em;grid-template-columns:repeat(auto-fill,minmax(17em,1fr))}
.key{display:inline-block;width:.8em;height:.8em;border-radius:50%;margin-right:.4em}
.legend>span{margin-right:1.4em}.row{display:grid;grid-template-columns:3fr 4fr;gap:0 2em;
align-items:center;padding:.35em 0;border-bottom:1px solid #eee;overflow-wrap:anywhere}
.track{position:relative;height:1.6em;margin:0 .5em}.track span{position:absolute}
.bar{top:.65em;height:.3em;opacity:.5}.dot{top:.35em;width:.9em;height:.9em;margin-left:-.45em;
border-radius:50%}.mark{top:-.35em;bottom:-.35em;border-left:1px dashed #777}
@media(max-width:40em){.row{grid-template-columns:1fr}.mark{top:0;bottom:0}}"""


def write_report(
    path: PathLike,
    result: Result,
    policies: Sequence[Policy],
    source: Source | None,
    env: EnvLike | None,
) -> None:
    """Writes the page for a result of `compare`. `policies` are in its order, best first."""
    names = [entry["name"] for entry in result["policies"]]
    title = names[0] if len(names) == 1 else f"{len(names)} policies compared"
    body = [tag("h1", title), tag("p", result["verdict"], class_="verdict")]
    if result["warnings"]:
        body.append(page.warnings(result["warnings"]))
    body += _curves(names, policies)
    body += _estimates(result)
    body += _departures(result)
    body += _data(source, policies[0])
    if env is not None:
        body += _clip(names[0], policies[0], env)
    page.write(path, title, body, _STYLE)


def _colour(rank: int) -> str:
    return _COLOURS[rank % len(_COLOURS)]


def _keyed(name: str, colour: str) -> Html:
    return tag("span", tag("span", class_="key", style=f"background:{colour}"), name)


def _curves(names: Sequence[str], policies: Sequence[Policy]) -> Iterator[Html]:
    """Each run up to the checkpoint that was judged, which has a dot."""
    by_rank = {}
    for rank, policy in enumerate(policies):
        origin = policy._provenance
        records = RunFolder(origin.run).read_metrics() if origin.run else []
        by_rank[rank] = [record for record in records if record["step"] <= origin.step]
    logged = {name for records in by_rank.values() for record in records for name in record}
    charts = [_chart(by_rank, metric) for metric in _CURVES if metric in logged]
    if charts:
        yield tag("h2", "Training")
        keys = [Html(_keyed(name, _colour(rank)) + " ") for rank, name in enumerate(names)]
        yield tag("p", *keys, class_="legend")
        yield tag("div", *charts, class_="cards")


def _chart(by_rank: Mapping[int, list[dict[str, float]]], metric: str) -> Html:
    figure = Figure(figsize=(3.8, 2.6), layout="constrained")
    axes = figure.subplots()
    for rank, records in by_rank.items():
        points = sorted((record["step"], record[metric]) for record in records if metric in record)
        if points:
            steps, values = zip(*points, strict=True)
            axes.plot(steps, values, "o-", color=_colour(rank), markevery=[-1], zorder=9 - rank)
    axes.set_title(_CURVES[metric], fontsize=11)
    axes.set(xlabel="updates", xlim=(0, 1.05 * axes.dataLim.x1))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    return page.figure(figure, _CURVES[metric], dpi=180)


def _estimates(result: Result) -> Iterator[Html]:
    policies, logged = result["policies"], result["logged"]
    yield tag("h2", "Estimates")
    yield tag("p", result["measure"], class_="note")
    rows = [(each["name"], each, _colour(rank)) for rank, each in enumerate(policies)]
    baseline = [(LOGGED.capitalize(), logged, _GREY)] if logged else []
    yield from _bars([*rows, *baseline], mark=logged and logged["value"])

    rank_of = {each["name"]: rank for rank, each in enumerate(policies)}
    pairs = result["differences"]
    if len(policies) > _MOST_POLICIES_IN_PAIRS:
        pairs = pairs[: len(policies) - 1]
    rows = [
        (f"{each['first']} against {each['second']}", each, _colour(rank_of[each["first"]]))
        for each in pairs
    ]
    if logged:
        for rank, each in enumerate(policies):
            rows.append((f"{each['name']} against {LOGGED}", each["over_logged"], _colour(rank)))
    if rows:
        yield tag("h3", "Differences")
        yield tag(
            "p", "Where an interval crosses the dashed line at 0, we cannot tell.", class_="note"
        )
        yield from _bars(rows, mark=0.0)


def _bars(rows: Sequence[tuple[str, Result, str]], mark: float | None) -> Iterator[Html]:
    """Each label with its estimate, in words and as a bar, all on one scale."""
    ends = [estimate[end] for _, estimate, _ in rows for end in ("low", "value", "high")]
    finite = [each for each in [*ends, mark] if each is not None and math.isfinite(each)] or [0]
    low, high = min(finite), max(finite)

    def percent(value: float) -> float:
        return min(100, max(0, 100 * (value - low) / (high - low))) if high > low else 50

    for label, estimate, colour in rows:
        start, middle, stop = (percent(estimate[end]) for end in ("low", "value", "high"))
        paint = f"background:{colour}"
        marks = [
            tag("span", class_="bar", style=f"left:{start:.1f}%;width:{stop - start:.1f}%;{paint}"),
            tag("span", class_="dot", style=f"left:{middle:.1f}%;{paint}"),
        ]
        if mark is not None:
            marks.insert(0, tag("span", class_="mark", style=f"left:{percent(mark):.1f}%"))
        verdict = tag("b", f"{estimate['verdict']}: " if "verdict" in estimate else "")
        words = tag("div", label, tag("div", verdict, interval(estimate), class_="note"))
        yield tag("div", words, tag("div", *marks, class_="track"), class_="row")


def _departures(result: Result) -> Iterator[Html]:
    cards = []
    for rank, policy in enumerate(result["policies"]):
        if "departures" in policy:
            heading = tag("h3", _keyed(policy["name"], _colour(rank)))
            cards.append(tag("div", heading, *_departure(policy["departures"])))
    if cards:
        yield tag("h2", "Departures from the log")
        yield tag("div", *cards, class_="cards")


def _departure(found: Result) -> Iterator[Html]:
    rare = (
        f"In {found['rare_share']:.0%} of the steps, its action is one that the log seldom shows."
    )
    same = f"It acts as logged in {found['same_share']:.0%}." if "same_share" in found else ""
    yield tag("p", f"{rare} {same}")
    rows = []
    for switch in found["switches"]:
        part = "" if switch["action"] == "action" else f"{switch['action']}: "
        logged = "another" if switch["logged"] is None else switch["logged"]
        rows.append((f"{part}{logged}", switch["policy"], f"{switch['share']:.1%}"))
    if rows:
        yield page.table(["Logged", "Instead", "Steps"], rows)
    if found["shifts"]:
        shifts = [
            (each["action"], f"{each['mean']:+.1%}", f"{each['size']:.1%}")
            for each in found["shifts"]
        ]
        yield page.table(["Of the range of", "Mean shift", "Typical gap"], shifts)


def _data(source: Source | None, best: Policy) -> Iterator[Html]:
    trained = best._provenance.data
    texts = {}
    if source is not None:
        texts["Judged on"] = f"{source.description} ({source.format})"
        texts["Reading"] = lines(source.reading.lines()) or "as the format defines"
    if trained:
        counts = f"{trained['episodes']:,} episodes, {trained['steps']:,} steps"
        mean = number(trained["reward_sum"] / trained["episodes"])
        texts["The first trained on"] = f"{trained['description']}: {counts}, mean return {mean}"
        reading = Reading.from_json(trained.get("reading", {})).lines()
        texts.setdefault("Reading", lines(reading) or "as the format defines")
    yield tag("h2", "Data")
    yield page.facts(texts)
    if source is not None:
        messages = source.warnings.messages
        yield page.warnings(messages) if messages else tag("p", "Reading it gave no warnings.")


def _clip(name: str, policy: Policy, env: EnvLike) -> Iterator[Html]:
    yield tag("h2", "Playing")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "clip.gif")
        try:
            with muted():
                evaluate(policy, env, episodes=1, video=file, max_steps=_CLIP_STEPS)
        except (UserError, TypeError, NotImplementedError) as error:
            yield tag("p", f"There is no clip: {error}", class_="note")
            return
        yield tag("p", f"{name}, for up to {_CLIP_STEPS} steps of one episode.", class_="note")
        yield page.image(file.read_bytes(), f"{name} playing", "gif")
