"""What the layouts that hold only numbers do about text."""

from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, warn


def check_text_can_go(block: Episodes, layout: str) -> None:
    """Refuses a text observation or action, and warns if a part of the observation is text."""
    for name, spec in block.specs.items():
        if spec.encoding not in ("text", "bytes"):
            continue
        problem = f"{layout} holds numbers, but '{name}' is text"
        if name == "obs" or column_names.root(name) == "action":
            raise UserError(f"{problem}. Write parquet.")
        if column_names.root(name) == "obs":
            warn(f"{problem}, and is left out. To keep it, write parquet.")
