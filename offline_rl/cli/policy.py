"""The `evaluate` and `export` commands."""

from typing import Any

import click

import offline_rl as orl
from offline_rl.cli import options, players, recalling
from offline_rl.core import documents, user_code
from offline_rl.core.errors import MalformedError
from offline_rl.core.terminal import lines

_ESTIMATORS = {
    "is": "Importance sampling",
    "wis": "Weighted IS",
    "dr": "Doubly robust",
    "fqe": "Fitted Q",
}


def _parse_options(context: Any, parameter: Any, texts: tuple[str, ...]) -> list[Any] | None:
    try:
        return [documents.from_json(dict[str, Any], text.encode()) for text in texts] or None
    except MalformedError as error:
        raise click.BadParameter("""write a JSON object, such as '{"task_id": 2}'""") from error


@click.command()
@click.argument("named", metavar="POLICY")
@click.option("--env", metavar="ID", help="Play here. The default is the run's own environment.")
@click.option("--episodes", type=int, help="[default: 10]")
@click.option("--seed", type=int)
@click.option("--video", metavar="FILE", help="Film the first episode as .gif or .mp4.")
@click.option(
    "--options",
    "reset_options",
    multiple=True,
    callback=_parse_options,
    metavar="JSON",
    help="""For the environment's reset, such as '{"task_id": 2}'. Several are taken in turn.""",
)
@options.data("Evaluate the policy on this data instead.")
@click.option("--gamma", type=float, help="With --data: the discount.  [default: 1]")
@click.option(
    "--fqe-updates", type=int, help="With --data: the length of the networks' fit, or 0 for none."
)
@options.ignore
@click.option(
    "--fit-behaviour", is_flag=True, help="With --data: learn action probabilities that it lacks."
)
@click.option("--memory-budget", metavar="SIZE", help="With --data: such as 2GB.")
@click.option(
    "--greedy/--sampled",
    default=None,
    help="The default is greedy, but for continuous actions on --data.",
)
@options.best
@options.code
@options.as_json
@options.reading
def evaluate(
    named: str,
    data: tuple[str, ...],
    read: options.Reader,
    greedy: bool | None,
    best: bool,
    code: tuple[str, ...],
    as_json: bool,
    **arguments: Any,
) -> None:
    """Evaluate a policy in an environment, or on logged data.

    POLICY is a run's folder, random, always:ACTION, or FILE.py:FUNCTION.
    """
    arguments["options"] = arguments.pop("reset_options")
    online_options = options.given(arguments)
    offline_options = options.take(
        online_options, "gamma", "fqe_updates", "fit_behaviour", "ignore", "memory_budget"
    )
    if data and online_options:
        raise orl.UserError(f"{_first_flag(online_options)} does not go with --data.")
    if not data and offline_options:
        raise orl.UserError(f"{_first_flag(offline_options)} needs --data.")

    if players.is_rule(named):
        user_code.load_all(code)
        player = players.of(named)
    else:
        player = orl.load_policy(named, best=best, code=code)
    if data:
        saved = player._provenance.data if isinstance(player, orl.Policy) else {}
        dataset = recalling.read_as_run_did(data, read, saved)
        result = orl.evaluate_offline(player, dataset, greedy=greedy, **offline_options)
    else:
        result = orl.evaluate(player, greedy=greedy is not False, **online_options)

    if as_json:
        options.show_json(result)
    elif data:
        options.show_table(_offline_table(result))
    else:
        options.show_table(_online_table(result))


def _first_flag(arguments: dict[str, Any]) -> str:
    return options.flag_of(next(iter(arguments)))


def _online_table(result: dict[str, Any]) -> dict[str, str]:
    returns = result["returns"]
    mean = f"{result['return_mean']:.2f} ± {result['return_std']:.2f}"
    kind = "greedy" if result["greedy"] else "sampled"
    table = {"Return": f"{mean}, from {min(returns):g} to {max(returns):g}"}
    if "success_rate" in result:
        table["Success"] = f"{result['success_rate']:.0%}"
    return table | {"Episodes": f"{len(returns)}, with {kind} actions"}


def _offline_table(result: dict[str, Any]) -> dict[str, str]:
    from offline_rl.evaluation.verdicts import interval

    table = {}
    if metrics := [name for name in ("nll", "accuracy", "mse") if name in result]:
        fit = ", ".join(f"{name} {result[name]:.4g}" for name in metrics)
        table["Fit"] = f"{fit}, over {result['steps']:,} steps"
    summed = "total reward" if result["gamma"] == 1 else f"return at gamma {result['gamma']:g}"
    table["Estimates of"] = f"the {result['policy']} policy's {summed}, with 95% intervals"
    if "data_return" in result:
        table["The data's own"] = interval(result["data_return"])
    if result["value"] is None:
        table["The policy's"] = f"no estimate: {result['reason']}"
    else:
        gain = result["over_logged"]
        table["The policy's"] = f"{interval(result)}, by {result['method']}"
        table["Against the log"] = f"{gain['verdict']}: {interval(gain, signed=True)}"
    for key, label in _ESTIMATORS.items():
        if key in result["estimates"]:
            table[label] = interval(result["estimates"][key])
        elif result["left_out"][key] != result["reason"]:
            table[label] = f"left out: {result['left_out'][key]}"
    if "effective_sample_size" in result:
        table["Effective samples"] = (
            f"{result['effective_sample_size']:.1f} of {result['episodes']} episodes"
        )
    if result["notes"]:
        table["Note"] = lines(result["notes"])
    return table


@click.command()
@click.argument("run")
@click.option("--out", required=True, metavar="FILE")
@click.option(
    "--format", type=click.Choice(["onnx", "pt2"]), help="The default follows the file's ending."
)
@click.option("--probabilities", is_flag=True, help="Also give each discrete choice's probability.")
@options.best
@options.overwrite
@options.code
def export(run: str, out: str, best: bool, code: tuple[str, ...], **arguments: Any) -> None:
    """Write a policy, with its connectors inside, for another runtime."""
    policy = orl.load_policy(run, best=best, code=code)
    signature = orl.export(policy, out, **arguments)
    inputs = []
    for name, spec in signature["inputs"].items():
        shape = ["N", *spec["shape"]]
        text = f"{name}: {spec['dtype']}{shape}".replace("'", "")
        columns = signature.get("columns", {}).get(name)
        inputs.append(f"{text}, of {', '.join(columns)}" if columns else text)
    options.show_table(
        {"Wrote": out, "Inputs": lines(inputs), "Outputs": lines(signature["outputs"])}
    )
