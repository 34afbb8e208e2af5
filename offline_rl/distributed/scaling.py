"""`Scaling`: what each learner gets, and what happens when one dies."""

import dataclasses

from offline_rl.core.errors import UserError, require_choice, require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaling:
    """Settings for learners on Ray. Giving one starts even a single learner there.

    Args:
        gpus_per_learner: The default is 1 on a cluster that has GPUs or would add them, and
            otherwise 0. A fraction shares a GPU, over gloo.
        cpus_per_learner: The default is 1, or less if that would leave under half for reading.
        placement: `PACK`, `SPREAD`, `STRICT_PACK` or `STRICT_SPREAD`.
        max_restarts: How many times the learners may start again from the last checkpoint.
        wait_for_resources: Waits without limit, for other jobs to end or for nodes to be added.
    """

    gpus_per_learner: float | None = None
    cpus_per_learner: float | None = None
    placement: str = "PACK"
    max_restarts: int = 3
    wait_for_resources: bool = False

    def __post_init__(self) -> None:
        require_positive(cpus_per_learner=self.cpus_per_learner)
        require_choice(
            "placement", self.placement, "PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"
        )
        gpus = self.gpus_per_learner or 0
        if not 0 <= gpus <= 1 or self.max_restarts < 0:
            raise UserError("gpus_per_learner must be from 0 to 1, and max_restarts 0 or more.")
