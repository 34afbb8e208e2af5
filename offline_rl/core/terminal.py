"""Writes to the terminal: safely for text from files, and without failing on a closed pipe."""

import os
import sys
from collections.abc import Sequence

from tqdm import tqdm


def printable(message: object) -> str:
    """Escapes control characters, so that text from files cannot act on the terminal."""
    text = str(message)
    return text if text.isprintable() else "".join(map(_escaped, text))


def say(message: object, *, to_stderr: bool = False, essential: bool = True) -> None:
    """Prints a line, above any progress bar.

    A closed pipe, as after `| head`, is ignored. So is any other failure to write a line that is
    not `essential`: a progress line must not end a run.
    """
    stream = sys.stderr if to_stderr else sys.stdout
    if stream is None:
        return
    try:
        tqdm.write(printable(message), file=stream)
        stream.flush()
    except OSError as error:
        if essential and not isinstance(error, BrokenPipeError):
            raise
        # Python flushes the stream again at exit, which would fail too.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table whose columns are padded to their widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _escaped(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return repr(character)[1:-1]
