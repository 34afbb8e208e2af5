"""Settles what each learner asks of the cluster, and waits until the cluster has it."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence

import ray
import torch
import torch.distributed as dist

from offline_rl.core.errors import UserError, warn
from offline_rl.distributed import autoscaler
from offline_rl.distributed.scaling import Scaling
from offline_rl.execution import ray_runtime

Resources = Mapping[str, float]
Tell = Callable[[str], None]
_QUIET_SECONDS, _REMINDER_SECONDS = 2, 60


@dataclasses.dataclass(frozen=True)
class ResourceRequest:
    """What a run's learners ask of the Ray cluster."""

    learners: int
    # One learner's resources, under Ray's names.
    each: dict[str, float]
    scaling: Scaling

    @staticmethod
    def of(learners: int, scaling: Scaling, use_gpus: bool | None, tell: Tell) -> "ResourceRequest":
        """Fills in the defaults from the cluster. Raises if it is too small and cannot grow."""
        ray_runtime.init_ray()
        gpus = _gpus_per_learner(scaling, use_gpus, tell)
        cpus = scaling.cpus_per_learner or _cpus_per_learner(learners, scaling, gpus)
        request = ResourceRequest(learners, _bundle(cpus, gpus), scaling)
        may_grow = scaling.wait_for_resources or autoscaler.is_running()
        if not may_grow and not request._fits(_total_by_node()):
            raise UserError(request._shortage())
        return request

    def __str__(self) -> str:
        each = " and ".join(f"{amount:g} {name}" for name, amount in self.each.items())
        return f"{self.learners} x {each}" + ("" if "GPU" in self.each else ", no GPU")

    def fits_here(self) -> bool:
        return self._fits([ray_runtime.resources_of_this_node()])

    def smallest(self, *names: str) -> float:
        """The smallest sum of these resources on any node that a learner fits on."""
        nodes = [node for node in _total_by_node() if self._capacity(node)]
        totals = [sum(node.get(name, 0) for name in names) for node in nodes]
        return min(totals, default=math.inf)

    def wait(
        self,
        patience_seconds: float,
        tell: Tell,
        is_interrupted: Callable[[], bool] = lambda: False,
    ) -> str | None:
        """Waits until the learners can be placed, or else says what is lacking.

        `patience_seconds` counts only while the autoscaler is adding no nodes for them. With
        `wait_for_resources`, it counts only once the autoscaler refuses on an idle cluster.
        """
        hopeful_at = began = told_at = time.monotonic()
        told = None
        with autoscaler.asking_for([self.each] * self.learners, self.scaling.placement) as group:
            while not group.wait(0.5) and not is_interrupted():
                now = time.monotonic()
                answer = autoscaler.answer_for(group)
                if self._is_worth_waiting(answer):
                    hopeful_at = now
                elif now > hopeful_at + patience_seconds:
                    return self._shortage()
                line = self._waiting_line(answer)
                is_due = line != told or now > told_at + _REMINDER_SECONDS
                if is_due and now > began + _QUIET_SECONDS:
                    tell(line)
                    told, told_at = line, now
        return None

    def _is_worth_waiting(self, answer: autoscaler.Answer | None) -> bool:
        if answer is None:
            return self.scaling.wait_for_resources
        if not answer.is_refused:
            return True
        # An autoscaler also refuses while other jobs fill the cluster, and those will end.
        free, total = ray.available_resources(), ray.cluster_resources()
        is_busy = any(free.get(name, 0) < total.get(name, 0) for name in self.each)
        return self.scaling.wait_for_resources and is_busy

    def _waiting_line(self, answer: autoscaler.Answer | None) -> str:
        line = f"Waiting for the learners' resources: {self}. Free now: {self._free()}."
        if answer and answer.starting_nodes:
            line += f" Nodes starting: {answer.starting_nodes}."
        if answer and answer.launch_failure:
            line += f" The autoscaler's last failure: {answer.launch_failure}"
        return line

    def _fits(self, nodes: Sequence[Resources]) -> bool:
        capacities = [self._capacity(node) for node in nodes]
        if self.scaling.placement == "STRICT_PACK":
            return max(capacities, default=0) >= self.learners
        if self.scaling.placement == "STRICT_SPREAD":
            capacities = [min(1, capacity) for capacity in capacities]
        return sum(capacities) >= self.learners

    def _capacity(self, node: Resources) -> int:
        """How many learners fit on one node."""
        return min(int(node.get(name, 0) / amount + 1e-6) for name, amount in self.each.items())

    def _shortage(self) -> str:
        need = " and ".join(
            f"{self.learners} x {amount:g} = {self.learners * amount:g} {name}s"
            for name, amount in self.each.items()
        )
        if self.scaling.placement == "STRICT_SPREAD":
            need += f" on {self.learners} nodes"
        if autoscaler.is_running():
            advice = "Its autoscaler cannot add them. Ask for less, or raise its max_workers."
        else:
            advice = (
                "Ask for less, or wait for other jobs or new nodes with --wait-for-resources "
                "(Scaling(wait_for_resources=True))."
            )
        return (
            f"{self.learners} learners need {need} (placement {self.scaling.placement}), but the "
            f"cluster has {self._amounts(ray.cluster_resources())} on {len(_total_by_node())} "
            f"nodes, with {self._free()} free. {advice}"
        )

    def _free(self) -> str:
        return self._amounts(ray.available_resources())

    def _amounts(self, resources: Resources) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}s" for name in self.each)


def has_cuda_gpus() -> bool:
    """Whether the cluster has GPUs that torch can train on."""
    if ray_runtime.resources_of_this_node().get("GPU"):
        return torch.cuda.is_available()
    return "GPU" in ray.cluster_resources()


def _has_unusable_gpus() -> bool:
    """Ray also counts Apple's GPU, and cards that this build of torch cannot use."""
    can_use_gpus = (torch.version.cuda or torch.version.hip) and dist.is_nccl_available()
    return bool(ray_runtime.resources_of_this_node().get("GPU")) and not can_use_gpus


def _gpus_per_learner(scaling: Scaling, use_gpus: bool | None, tell: Tell) -> float:
    """The user's number, or else 1 if the cluster has GPUs or would add them, and 0 if not."""
    gpus = scaling.gpus_per_learner
    if gpus is None and use_gpus is not None:
        gpus = int(use_gpus)
    if gpus == 0:
        return 0
    if _has_unusable_gpus():
        problem = f"Ray counts GPUs here, but torch {torch.__version__} has no CUDA with NCCL"
        if gpus:
            raise UserError(f"{problem}. Install a CUDA build of torch, or use device 'cpu'.")
        warn(f"{problem}, so the learners use CPUs. Say device 'cpu' to mean that.")
        return 0
    if gpus:
        return gpus
    if ray.cluster_resources().get("GPU"):
        return 1
    if autoscaler.is_running():
        tell("The cluster has no GPU now. Asking its autoscaler for one; device 'cpu' skips this.")
        return int(autoscaler.would_provide([{"GPU": 1}]))
    if scaling.wait_for_resources:
        warn(
            "The cluster has no GPU now, and does not say whether it can add one, so the learners "
            "use CPUs. Say device 'cuda' to wait for GPUs, or 'cpu'."
        )
    return 0


def _cpus_per_learner(learners: int, scaling: Scaling, gpus: float) -> float:
    """One, or less if the cluster cannot grow and that would leave under half for reading."""
    hundredths = int(100 * ray.cluster_resources().get("CPU", 0) / (2 * learners))
    if not 0 < hundredths < 100:
        return 1
    if autoscaler.would_provide([_bundle(1, gpus)] * learners, scaling.placement):
        return 1
    return hundredths / 100


def _bundle(cpus: float, gpus: float) -> dict[str, float]:
    return {"CPU": cpus, "GPU": gpus} if gpus else {"CPU": cpus}


def _total_by_node() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
