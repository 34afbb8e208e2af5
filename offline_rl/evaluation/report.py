"""Shows a comparison, or one run, as a self-contained HTML page."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from offline_rl.checkpoints.folder import RunFolder
from offline_rl.core import page
from offline_rl.core.errors import UserError, muted
from offline_rl.core.page import Html, tag
from offline_rl.core.terminal import lines
from offline_rl.data.reading import Reading
from offline_rl.data.source import Source
from offline_rl.data.storage.store import PathLike
from offline_rl.envs.making import EnvLike
from offline_rl.evaluation import curves, interval_plot
from offline_rl.evaluation.interval_plot import Axis, Row
from offline_rl.evaluation.online import evaluate
from offline_rl.evaluation.players import Player
from offline_rl.evaluation.verdicts import LOGGED, Result, interval, number
from offline_rl.inference.policy import Policy

_CLIP_STEPS = 600
_MOST_POLICIES_IN_PAIRS = 6
_STYLE = """
.verdict{font-size:1.25em;background:#f2f6fa;border-left:5px solid #0072b2;padding:.7em 1em}
.note{color:#555}summary{cursor:pointer;margin:1em 0 .5em}h3{margin-bottom:.3em}
.cards{display:grid;gap:1em 2em;grid-template-columns:repeat(auto-fill,minmax(17em,1fr))}
.key{display:inline-block;width:.8em;height:.8em;border-radius:50%;margin-right:.4em}
.legend>span{margin-right:1.4em}"""


def write_report(
    path: PathLike,
    result: Result,
    players: Sequence[Player],
    source: Source | None,
    env: EnvLike | None,
) -> None:
    """Writes the page for a result of `compare`. `players` are in its order, best first."""
    count = len(result["policies"])
    title = result["policies"][0]["name"] if count == 1 else f"{count} policies compared"
    write_page(path, title, result["verdict"], sections(result, players, source, env))


def write_page(path: PathLike, title: str, verdict: str, body: Iterable[Html]) -> None:
    head = [tag("h1", title), tag("p", verdict, class_="verdict")]
    page.write(path, title, [*head, *body], _STYLE + interval_plot.STYLE)


def sections(
    result: Result, players: Sequence[Player], source: Source | None, env: EnvLike | None
) -> Iterator[Html]:
    names = [entry["name"] for entry in result["policies"]]
    pairs = zip(names, players, strict=True)
    trained = [(name, player) for name, player in pairs if isinstance(player, Policy)]
    if result["warnings"]:
        yield page.warnings(result["warnings"])
    yield from _estimates(result)
    yield from _segments(result)
    yield from _departures(result)
    if env is not None:
        yield from _clip(names[0], players[0], env)
    yield from _data(source, trained)
    yield from _curves(trained)


def _estimates(result: Result) -> Iterator[Html]:
    has_log = result["logged"] is not None
    rows = _rows(result)
    yield tag("h2", "Against the log" if has_log else "Returns")
    if has_log:
        yield tag(
            "p",
            f"{LOGGED.capitalize()} gets {interval(result['logged'])} in {result['outcome']}. "
            "Where a bar crosses the dashed line, we cannot tell the policy from it.",
        )
    yield interval_plot.plot(rows, Axis([row.estimate for row in rows], has_log), _title(result))
    method = f"Method: {result['method']}." if result["method"] not in (None, "played") else ""
    yield tag("p", " ".join([result["measure"], method, *result["notes"]]), class_="note")
    yield from _pairs(result)


def _title(result: Result) -> str:
    if result["logged"] is None:
        return str(result["outcome"])
    return f"gain over the log, in {result['outcome']}"


def _rows(ranking: Result) -> list[Row]:
    """A row for each policy, which draws its gain over the log, or without a log its value."""
    rows = []
    for each in ranking["policies"]:
        gain = each.get("over_logged")
        if gain is None or each["value"] is None:
            words = tag("span", interval(each))
        else:
            paint = f"color:{interval_plot.colour(gain)}"
            verdict = tag("b", gain["verdict"].capitalize(), style=paint)
            gets = tag("div", f"It gets {interval(each)}")
            words = tag("span", verdict, f": {interval(gain, signed=True)}", gets)
        reason = each.get("reason")
        sentence = reason and f"{reason[0].upper()}{reason[1:]}."
        rows.append(Row(each["name"], words, gain or each, sentence))
    return rows


def _pairs(result: Result) -> Iterator[Html]:
    pairs, count = result["differences"], len(result["policies"])
    if count > _MOST_POLICIES_IN_PAIRS:
        pairs = pairs[: count - 1]
    rows = [
        (each["first"], each["second"], f"{each['verdict']}: {interval(each, signed=True)}")
        for each in pairs
        if each["value"] is not None
    ]
    if rows:
        table = page.table(["Policy", "Against", "Difference"], rows)
        yield tag("details", tag("summary", "The policies against each other"), table)


def _segments(result: Result) -> Iterator[Html]:
    if "segments" not in result:
        return
    # A reason that holds for all the data has been given above.
    said = {(row.label, row.reason) for row in _rows(result) if row.reason}
    by_segment = [
        [row for row in _rows(segment) if (row.label, row.reason) not in said]
        for segment in result["segments"]
    ]
    axis = Axis([row.estimate for rows in by_segment for row in rows], are_differences=True)
    yield tag("h2", f"By {result['by']}")
    for segment, rows in zip(result["segments"], by_segment, strict=True):
        yield tag("h3", f"{result['by']}: {segment['segment']}")
        share = segment["episodes"] / result["episodes"]
        logged = interval(segment["logged"])
        yield tag(
            "p", f"This is {share:.0%} of the data. Here {LOGGED} gets {logged}.", class_="note"
        )
        yield interval_plot.plot(rows, axis, _title(result))


def _departures(result: Result) -> Iterator[Html]:
    cards = [
        tag("div", tag("h3", each["name"]), *_departure(each["departures"]))
        for each in result["policies"]
        if "departures" in each
    ]
    if cards:
        yield tag("h2", "What each policy would change")
        yield tag("div", *cards, class_="cards")


def _departure(found: Result) -> Iterator[Html]:
    sentences = []
    if "same_share" in found:
        sentences.append(f"It acts as logged at {found['same_share']:.0%} of the steps.")
    if found["untried_share"]:
        share = f"{found['untried_share']:.1%}"
        sentences.append(f"At {share} of the steps, the log never tries its action.")
    if sentences:
        yield tag("p", " ".join(sentences))
    switches = [
        (
            each["logged"],
            "(never logged)" if each["policy"] is None else each["policy"],
            f"{each['share']:.1%}",
        )
        for each in found["switches"]
    ]
    if switches:
        yield page.table(["Logged", "Instead", "Steps"], switches)
    shifts = [
        (each["action"], number(each["mean"]), number(each["size"])) for each in found["shifts"]
    ]
    if shifts:
        yield page.table(["Action", "Mean change", "Typical gap"], shifts)


def _clip(name: str, player: Player, env: EnvLike) -> Iterator[Html]:
    yield tag("h2", "Playing")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "clip.gif")
        try:
            with muted():
                evaluate(player, env, episodes=1, video=file, max_steps=_CLIP_STEPS)
        except (UserError, TypeError, NotImplementedError) as error:
            yield tag("p", f"There is no clip: {error}", class_="note")
            return
        yield tag("p", f"{name}, for up to {_CLIP_STEPS} steps of one episode.", class_="note")
        yield page.image(file.read_bytes(), f"{name} playing", "gif")


def _data(source: Source | None, trained: Sequence[tuple[str, Policy]]) -> Iterator[Html]:
    texts = {}
    if source is not None:
        texts["Judged on"] = f"{source.description} ({source.format})"
        texts["Reading"] = lines(source.reading.lines()) or "as the format defines"
    if trained and (data := trained[0][1]._provenance.data):
        counts = f"{data['episodes']:,} episodes, {data['steps']:,} steps"
        mean = number(data["reward_sum"] / data["episodes"])
        texts["Training"] = (
            f"{trained[0][0]} learned from {data['description']}: {counts}, mean return {mean}"
        )
        reading = Reading.from_json(data.get("reading", {})).lines()
        texts.setdefault("Reading", lines(reading) or "as the format defines")
    if texts:
        yield tag("h2", "Data")
        yield page.facts(texts)
    if source is not None and source.warnings.messages:
        yield page.warnings(source.warnings.messages)


def _curves(trained: Sequence[tuple[str, Policy]]) -> Iterator[Html]:
    """The learning curves of each run, up to the checkpoint that was judged."""
    keys = []
    runs: list[curves.Records] = []
    for name, policy in trained:
        origin = policy._provenance
        if origin.run:
            dot = tag("span", class_="key", style=f"background:{curves.colour(len(runs))}")
            keys.append(Html(tag("span", dot, name) + " "))
            records = RunFolder(origin.run).read_metrics()
            runs.append([record for record in records if record["step"] <= origin.step])
    charts = [
        page.figure(curves.figure(runs, [metric]), curves.TITLES[metric], dpi=180)
        for metric in curves.logged_metrics(runs)
        if metric != "samples_per_s"
    ]
    if charts:
        yield tag("h2", "Training")
        yield tag("p", *keys, class_="legend")
        yield tag("div", *charts, class_="cards")
