"""Writes to the terminal: safely for text from files, and without failing on a closed pipe."""

import os
import sys
from collections.abc import Iterable, Sequence

from tqdm import tqdm


class Lines(str):
    """Escaped text whose line breaks are our own. `printable` leaves it as it is."""

    __slots__ = ()


def printable(message: object) -> str:
    """Escapes control characters, so that text from files cannot act on the terminal.

    That includes line breaks, with which a column's name could pass for a line of ours.
    """
    text = message if isinstance(message, str) else str(message)
    if isinstance(text, Lines) or text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def lines(messages: Iterable[object]) -> Lines:
    """The messages, each on a line of its own."""
    return Lines("\n".join(map(printable, messages)))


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


def aligned(rows: Sequence[Sequence[str]]) -> Lines:
    """A table whose columns are padded to their widest cell."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return lines("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
