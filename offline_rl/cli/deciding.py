"""The `compare` and `predict` commands."""

import collections
import itertools
import os
from typing import Any

import click

import offline_rl as orl
from offline_rl.cli import options, players, recalling
from offline_rl.core.addresses import without_secrets
from offline_rl.core.terminal import aligned, lines, say

_memory_budget = click.option("--memory-budget", metavar="SIZE", help="Such as 2GB.")


@click.command()
@click.argument("policies", nargs=-1, required=True, metavar="POLICY...")
@click.option("--data", multiple=True, metavar="PATH...", help="Logged episodes to judge on.")
@click.option(
    "--env", metavar="ID", help="Play here. With no --data, the default is the runs' own."
)
@click.option("--episodes", type=int, help="To play.  [default: 30]")
@click.option("--seed", type=int, help="Of the episodes to play.")
@click.option("--gamma", type=float, help="On data: the discount.  [default: 1]")
@click.option("--by", metavar="COLUMN", help="On data: also give the result for each segment.")
@options.ignore
@click.option("--fqe-updates", type=int, help="On data: the length of the networks' fit.")
@click.option("--sampled", is_flag=True, help="Judge sampled actions, not greedy ones.")
@click.option("--checkpoints", is_flag=True, help="Rank every checkpoint that a run has kept.")
@click.option("--report", metavar="FILE.html", help="Also write a page, for one run or several.")
@_memory_budget
@options.code
@options.as_json
@options.reading
def compare(
    policies: tuple[str, ...],
    data: tuple[str, ...],
    read: options.Reader,
    sampled: bool,
    code: tuple[str, ...],
    as_json: bool,
    **arguments: Any,
) -> None:
    """Rank policies on held-out data or in an environment, beside the logged behaviour.

    A POLICY is a run's folder, random, always:ACTION, or FILE.py:FUNCTION.
    """
    from offline_rl.core import user_code

    user_code.load_all(code)
    given = options.given(arguments)
    if data and "env" not in given:
        _refuse_options(given, ("episodes", "seed"), "in an environment")
    else:
        _refuse_options(given, ("gamma", "by", "ignore", "fqe_updates"), "on --data, with no --env")
    dataset = None
    if data:
        # Further paths after `--data` arrive among the policies.
        further = tuple(filter(_is_data, policies))
        policies = tuple(text for text in policies if text not in further)
        if not policies:
            raise orl.UserError(f"{further[0]} holds no checkpoint. Name a policy to compare.")
        runs = [text for text in policies if not players.is_rule(text)]
        runs = [run for text in runs for run in _runs_in(text)]
        saved = orl.load_policy(runs[0])._provenance.data if runs else {}
        dataset = recalling.read_as_run_did(data + further, read, saved)
    named = {without_secrets(text): players.of(text) for text in policies}
    result = orl.compare(named, dataset, greedy=not sampled, **given)
    if as_json:
        options.show_json(result)
        return
    say(lines(_lines(result)))
    if "report" in given:
        say(f"Wrote {given['report']}")


def _refuse_options(given: dict[str, Any], names: tuple[str, ...], where: str) -> None:
    for name in names:
        if name in given:
            raise orl.UserError(f"{options.flag_of(name)} is for comparing {where}.")


def _is_data(text: str) -> bool:
    from offline_rl.inference.loading import holds_policy

    if players.is_rule(text):
        return False
    return os.path.isfile(text) or not any(map(holds_policy, _runs_in(text)))


def _runs_in(folder: str) -> list[str]:
    """The runs of a sweep, or else the folder itself."""
    from offline_rl.evaluation.comparing import runs_of_sweep

    return [str(run) for _, run in runs_of_sweep(folder, folder)]


def _lines(result: dict[str, Any]) -> list[str]:
    printed = [result["verdict"], "", *_ranking(result)]
    for segment in result.get("segments", ()):
        share = segment["episodes"] / result["episodes"]
        heading = f"{result['by']}: {segment['segment']} ({share:.0%} of the data)"
        printed += ["", heading, *_ranking(segment)]
    method = [f"Method: {result['method']}."] if result["method"] not in (None, "played") else []
    return [*printed, "", result["measure"], *method, *result["notes"]]


def _ranking(ranking: dict[str, Any]) -> list[str]:
    """A table of the policies, and the reason for each that has no estimate."""
    from offline_rl.evaluation.verdicts import LOGGED, interval

    def judged(difference: dict[str, Any] | None) -> str:
        if difference is None or difference["value"] is None:
            return ""
        return f"{difference['verdict']}: {interval(difference, signed=True)}"

    policies = ranking["policies"]
    pairs_of_ranks = itertools.combinations(range(len(policies)), 2)
    differences = dict(zip(pairs_of_ranks, ranking["differences"], strict=True))
    rows = [["", "Value", "Against the log", "Against the next"]]
    by_reason = collections.defaultdict(list)
    for rank, policy in enumerate(policies):
        gain, lead = policy.get("over_logged"), differences.get((rank, rank + 1))
        rows.append([policy["name"], interval(policy), judged(gain), judged(lead)])
        if policy["value"] is None:
            by_reason[policy["reason"]].append(policy["name"])
    if ranking["logged"]:
        rows.append([LOGGED, interval(ranking["logged"]), "", ""])
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    reasons = [
        f"No estimate for {' or '.join(names)}: {reason}." for reason, names in by_reason.items()
    ]
    return [aligned(list(zip(*filled, strict=True))), *reasons]


@click.command()
@click.argument("run")
@options.data("The rows to act on. They need no action or reward.")
@click.option("--out", required=True, metavar="FILE", help="A .csv, .parquet or .jsonl file.")
@click.option("--values", is_flag=True, help="Add the critic's value of each action.")
@options.best
@_memory_budget
@options.overwrite
@options.code
@options.reading
def predict(
    run: str,
    data: tuple[str, ...],
    out: str,
    read: options.Reader,
    values: bool,
    best: bool,
    memory_budget: str | None,
    overwrite: bool,
    code: tuple[str, ...],
) -> None:
    """Write each row's action and probabilities, beside the row's own keys."""
    from offline_rl.data import table_files

    if not data:
        raise orl.UserError("There are no rows to act on. Give them with --data.")
    table_files.check_target(out, overwrite)
    policy = orl.load_policy(run, best=best, code=code)
    table = policy.predict(list(data), values=values, memory_budget=memory_budget, **read.keywords)
    table_files.write(table, out)
    options.show_table(
        {
            "Wrote": f"{without_secrets(out)}, {table.num_rows:,} rows",
            "Columns": ", ".join(table.column_names),
        }
    )
