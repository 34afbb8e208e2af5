"""`train`."""

import dataclasses
from typing import Any

import click

import offline_rl as orl
from offline_rl.cli import options
from offline_rl.core.errors import warn


def _sizes(context: Any, parameter: Any, text: str | None) -> tuple[int, ...] | None:
    if text is not None and not all(part.strip().isdecimal() for part in text.split(",")):
        raise click.BadParameter("write whole numbers with commas between, such as 256,256")
    return None if text is None else tuple(map(int, text.split(",")))


@click.command()
@click.argument("algorithm", required=False, metavar="bc|marwil|iql|cql")
@options.data("Files, folders, globs or URIs.")
@click.option("--out", required=True, metavar="DIR", help="The run's folder or URI.")
@click.option("--env", metavar="ID", help="Evaluate in this environment.")
@click.option("--steps", type=int, help="Updates, in total.  [default: 5000]")
@click.option("--max-seconds", type=float, help="Stop after training this long.")
@click.option("--stop-return", type=float, help="Stop once an evaluation reaches this.")
@click.option("--batch-size", type=int, help="Over all learners.  [default: 256]")
@click.option("--lr", type=float, help="[default: 0.001]")
@click.option("--grad-clip", type=float, help="The largest gradient norm.")
@click.option(
    "--advantage",
    type=click.Choice(["returns", "td"]),
    help="MARWIL: td is for data with no time order.",
)
@click.option(
    "--set",
    "fields",
    multiple=True,
    metavar="NAME=VALUE",
    help="Any other field of the algorithm, such as beta=1.",
)
@click.option("--seed", type=int)
@click.option(
    "--action-scale",
    type=click.Choice(["raw", "normalized"]),
    help="normalized: the data's ±1 means the environment's bounds.",
)
@click.option("--model", type=click.Choice(["auto", "mlp", "cnn", "lstm", "gru"]))
@click.option("--hidden", callback=_sizes, metavar="N,N", help="The sizes of the dense layers.")
@click.option("--seq-len", type=int, help="Steps to train on in each sequence.")
@click.option("--burn-in", type=int, help="Earlier steps that only warm the memory up.")
@click.option("--holdout", type=float, help="The share of episodes held out.  [default: 0.05]")
@click.option("--device", help="auto, cpu, cuda or cuda:N.")
@click.option("--precision", type=click.Choice(["auto", "fp32", "bf16"]))
@click.option(
    "--memory-budget", metavar="SIZE", help="For data on one node, such as 500MB. More is streamed."
)
@click.option("--stream", is_flag=True, help="Stream even data that would fit.")
@click.option("--num-learners", type=int)
@click.option("--gpus-per-learner", type=float)
@click.option("--cpus-per-learner", type=float)
@click.option("--placement", type=click.Choice(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]))
@click.option("--wait-for-resources", is_flag=True, help="Wait for an autoscaler.")
@click.option(
    "--lr-scaling",
    type=click.Choice(["sqrt", "linear"]),
    help="Take --lr as that for a batch of 256.",
)
@click.option("--checkpoint-every", type=int, help="[default: 1000]")
@click.option("--eval-every", type=int, help="The default is to evaluate at the end.")
@click.option("--eval-episodes", type=int, help="[default: 10]")
@click.option(
    "--eval-parallel", is_flag=True, help="Evaluate in another process while training goes on."
)
@click.option("--resume", is_flag=True, help="Go on with the run in --out, and its settings.")
@click.option("--warm-start", metavar="RUN", help="Start from this run's weights, where they fit.")
@options.code
@options.reading
def train(
    algorithm: str | None,
    data: tuple[str, ...],
    read: Any,
    code: tuple[str, ...],
    fields: tuple[str, ...],
    **arguments: Any,
) -> None:
    """Train a policy on logged data.

    A --code file may set CONNECTORS (a list) and MODEL, and may define an algorithm to name here.
    """
    from offline_rl.checkpoints.folder import RunFolder
    from offline_rl.core import user_code
    from offline_rl.training.run import CONFIG

    supplied = {
        n.lower(): v
        for m in user_code.load_all(code)
        for n, v in vars(m).items()
        if n in ("CONNECTORS", "MODEL")
    }
    arguments = supplied | options.given(arguments)
    before = (
        RunFolder(arguments["out"]).read_json(CONFIG) if "resume" in arguments else None
    ) or {}

    if "resume" in arguments and not before and not (algorithm and data):
        raise orl.UserError(f"{arguments['out']} holds no run to resume. Check the path.")

    def take(*names: str) -> dict[str, Any]:
        return {name: arguments.pop(name) for name in names if name in arguments}

    chosen = _algorithm(
        algorithm, before, take("batch_size", "lr", "grad_clip", "advantage") | _parsed(fields)
    )
    if code and not (supplied or before) and type(chosen).__module__.startswith("offline_rl."):
        warn(f"{code[0]} sets neither CONNECTORS nor MODEL, so the defaults are used.")
    if scaling := take("gpus_per_learner", "cpus_per_learner", "placement", "wait_for_resources"):
        arguments["scaling"] = orl.Scaling(
            **(before.get("settings", {}).get("scaling") or {}) | scaling
        )
    if sizes := take("hidden"):
        arguments["model"] = dataclasses.replace(_model(arguments.get("model"), before), **sizes)
    dataset: orl.Dataset | None
    if not data and read.keywords and before.get("data", {}).get("read"):
        dataset = orl.read(**before["data"]["read"] | read.keywords)
    else:
        dataset = read(data) if data else None
    metrics = orl.train(chosen, dataset, **arguments).metrics
    if "return_mean" in metrics:
        click.echo(f"Return: {metrics['return_mean']:.1f} ± {metrics['return_std']:.1f}")
    if held_out := [
        f"{name[4:]} {value:.4g}" for name, value in metrics.items() if name.startswith("val_")
    ]:
        click.echo(f"Held out: {', '.join(held_out)}")


def _parsed(pairs: tuple[str, ...]) -> dict[str, Any]:
    import ast

    fields = {}
    for name, _, text in (pair.partition("=") for pair in pairs):
        try:
            fields[name.replace("-", "_")] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            fields[name.replace("-", "_")] = text
    return fields


def _algorithm(
    name: str | None, before: dict[str, Any], changes: dict[str, Any]
) -> "orl.Algorithm":
    from offline_rl.core import serialization

    known = {cls.__name__.lower(): cls for cls in serialization.family(orl.Algorithm)[1:]}
    described = before.get("algorithm")
    if described and (name is None or described["name"].rpartition(".")[2].lower() == name.lower()):
        base = serialization.restore(orl.Algorithm, described, "algorithm")
    elif name is not None and name.lower() in known:
        base = known[name.lower()]()
    else:
        unknown = f"There is no algorithm {name!r}. " if name else ""
        raise orl.UserError(f"{unknown}Name one after 'train': {', '.join(known)}.")
    names = [field.name for field in dataclasses.fields(base)]
    try:
        return dataclasses.replace(base, **changes)
    except TypeError as error:
        raise orl.UserError(
            f"{type(base).__name__} cannot take {changes}. Its fields are: {', '.join(names)}."
        ) from error


def _model(given: Any, before: dict[str, Any]) -> "orl.Model":
    from offline_rl.models import config, saving

    if given is None and before:
        return saving.restore(before["policy"]["model"])
    return config.as_model("auto" if given is None else given)
