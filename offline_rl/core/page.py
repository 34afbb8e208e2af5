"""HTML pages that are one file, need no network, and run no script.

Functions that take text escape it. Those that take `Html` put it in as it is.
"""

import base64
import html
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offline_rl.core.errors import UserError, require_local
from offline_rl.core.terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;max-width:62em;margin:2em auto;padding:0 1em;color:#222}
h1{font-size:1.4em}h2{margin-top:1.6em}h1,h3,p,li,td{overflow-wrap:anywhere}img{max-width:100%}
table{border-collapse:collapse}td{white-space:pre-line}
th,td{text-align:left;vertical-align:top;padding:.2em 1.2em .2em 0}th{font-weight:600}
.warnings li{color:#8a4b00}"""


class Html(str):
    """Markup, as opposed to text."""

    __slots__ = ()


def tag(name: str, *children: object, **attributes: str) -> Html:
    """An element. `class_` gives the attribute `class`."""
    written = "".join(f' {key.rstrip("_")}="{_escaped(text)}"' for key, text in attributes.items())
    if name == "img":
        return Html(f"<img{written}>")
    content = "".join(each if isinstance(each, Html) else _escaped(each) for each in children)
    return Html(f"<{name}{written}>{content}</{name}>")


def facts(texts: Mapping[str, str]) -> Html:
    """A table with a label and a text in each row."""
    rows = [tag("tr", tag("th", label), tag("td", text)) for label, text in texts.items()]
    return tag("table", *rows)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("tr", *(tag("th", text) for text in heads))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def warnings(messages: Iterable[str]) -> Html:
    return tag("ul", *(tag("li", message) for message in messages), class_="warnings")


def image(content: bytes | bytearray, description: str, kind: str = "png") -> Html:
    encoded = base64.b64encode(content).decode()
    return tag("img", alt=description, src=f"data:image/{kind};base64,{encoded}")


def figure(drawn: "Figure", description: str, dpi: int = 100) -> Html:
    stream = io.BytesIO()
    drawn.savefig(stream, dpi=dpi, metadata={"Software": None})
    return image(stream.getvalue(), description)


def check_target(path: Any) -> None:
    """Raises if `path` cannot be written. Call it before making a page that takes long."""
    require_local(path)
    folder = next(each for each in Path(path).absolute().parents if each.exists())
    if Path(path).is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {path}. Name a file in a folder that you may write to.")


def write(path: Any, title: str, body: Iterable[Html], style: str = "") -> None:
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width,initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        tag("title", title),
        tag("style", Html(_STYLE + style)),
        *body,
    ]
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text("\n".join(lines), "utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}.") from error


def _escaped(text: object) -> str:
    return html.escape(printable(text))
