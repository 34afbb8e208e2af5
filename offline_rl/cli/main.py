"""The entry point, and how warnings and errors reach the terminal."""

import sys
import warnings
from typing import Any

import click

import offline_rl
from offline_rl.cli import cache, data, deciding, policy, train
from offline_rl.core.errors import OfflineRLWarning, TrainingError, UserError, safe_to_show
from offline_rl.core.signals import exit_on_termination
from offline_rl.core.terminal import Lines, say


@click.group(
    commands=[
        data.inspect,
        data.convert,
        data.prepare,
        data.record,
        train.train,
        policy.evaluate,
        deciding.compare,
        deciding.predict,
        policy.export,
        cache.cache,
    ]
)
@click.version_option(offline_rl.__version__)
def command() -> None:
    """Logged trajectories in, a trained policy out."""


def main(arguments: list[str] | None = None) -> None:
    """Runs the command line.

    An error that the user can mend prints one message and exits with 2. Any other keeps its
    traceback.
    """
    default_show_warning = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, OfflineRLWarning):
            say(f"Warning: {message}", to_stderr=True, essential=False)
        else:
            default_show_warning(message, category, *rest)

    with warnings.catch_warnings(), exit_on_termination():
        warnings.showwarning = show_warning  # type: ignore[assignment]
        try:
            command.main(arguments, "offline-rl", standalone_mode=False)
        except click.ClickException as error:
            error.message = safe_to_show(error.message)  # type: ignore[misc]
            error.show()
            sys.exit(2)
        except (UserError, TrainingError) as error:
            # Our errors escape their own text.
            say(Lines(f"Error: {error}"), to_stderr=True)
            sys.exit(2)
        except click.Abort:
            sys.exit(130)
