"""Opens a saved policy."""

from collections.abc import Sequence

from torch import nn

from offline_rl.checkpoints import checkpoint_files, shapes
from offline_rl.checkpoints.checkpoint_files import Checkpoint, DamagedError
from offline_rl.checkpoints.folder import BEST, RunFolder, checkpoint_in, run_of
from offline_rl.connectors.builtin import embedding
from offline_rl.connectors.graph import probing
from offline_rl.core import addresses, user_code
from offline_rl.core.errors import UserError
from offline_rl.data.storage.store import PathLike
from offline_rl.inference.policy import Policy
from offline_rl.inference.policy_spec import PolicySpec
from offline_rl.inference.provenance import Provenance


def load_policy(
    path: PathLike,
    *,
    best: bool = False,
    code: PathLike | Sequence[PathLike] = (),
    model: nn.Module | None = None,
) -> Policy:
    """Opens a run's latest checkpoint, or one checkpoint's folder, on the CPU.

    Args:
        best: Takes the run's best checkpoint: by return, or without an `env` by held-out loss. For
            an algorithm that improves on the log, that is the latest that is not overfitted.
        code: Python files that define your own connectors or model, if not yet imported.
        model: Your own encoder, where its class and arguments could not be saved.
    """
    user_code.load_all(code)
    checkpoint = open_checkpoint(path, ("policy",), best)
    saved = checkpoint.manifest["policy"]
    policy_spec = PolicySpec.from_json(saved, model)
    policy = policy_spec.policy(checkpoint.tensors["policy"])
    # A decoder has no part in acting.
    acting = [None if each and each["decodes"] else each for each in saved["connectors"]]
    now = probing.described(policy._actor.chain)
    probing.require_unchanged(acting, now, "the run was trained", "train again")
    folder, query = addresses.split_query(checkpoint_address(path, checkpoint))
    run = run_of(folder)
    policy._provenance = Provenance.of(checkpoint.manifest, run + query if run else None)
    return policy


def as_policy(policy: Policy | PathLike) -> Policy:
    return policy if isinstance(policy, Policy) else load_policy(policy)


def open_checkpoint(path: PathLike, parts: tuple[str, ...], best: bool = False) -> Checkpoint:
    """Reads `parts` of the checkpoint at `path`, or of a run's latest or best checkpoint."""
    run = RunFolder(path)
    checkpoint = _read(run, parts, best)
    folder = run_of(run.path) if _is_one_checkpoint(run) else run.path
    embedding.find_in_run(checkpoint.manifest["connectors"], run.storage, folder)
    return checkpoint


def _read(run: RunFolder, parts: tuple[str, ...], best: bool) -> Checkpoint:
    if _is_one_checkpoint(run):
        return checkpoint_files.read(run.storage, run.path, parts)
    steps = run.steps()
    if not steps:
        raise UserError(
            f"{run.name} holds no checkpoint. Give a run's folder, or one checkpoint in it."
        )
    if best:
        best_record = run.read_json(BEST, shapes.Best) or {}
        step = best_record.get("step")
    else:
        step = steps[-1]
    if step not in steps:
        raise UserError(
            f"{run.name} has no best checkpoint: it had neither an env nor held-out data."
        )
    try:
        return checkpoint_files.read(run.storage, run.checkpoint_path(step), parts)
    except DamagedError as error:
        message = str(error)
        other_steps = [other for other in steps if other != step]
        if other_steps:
            message += f" Open {checkpoint_in(run.name, other_steps[-1])} instead."
        raise DamagedError(message) from error


def checkpoint_address(path: PathLike, checkpoint: Checkpoint) -> str:
    """The absolute path or the URI of a checkpoint that was opened from `path`."""
    run = RunFolder(path)
    if _is_one_checkpoint(run):
        return run.absolute_address
    return checkpoint_in(run.absolute_address, checkpoint.step)


def holds_policy(path: PathLike) -> bool:
    folder = RunFolder(path)
    return bool(folder.steps()) or _is_one_checkpoint(folder)


def _is_one_checkpoint(folder: RunFolder) -> bool:
    return folder.storage.exists(f"{folder.path}/{checkpoint_files.MANIFEST}")
