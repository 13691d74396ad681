"""Which of a job's stages run on a GPU."""

from dataclasses import dataclass, replace

import torch

from bitkiln.planning.cost import estimate
from bitkiln.planning.cost.speed import speed_of
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import GB, limits
from bitkiln.records.plan import STAGE_NAMES, GpuUse, Plan
from bitkiln.wording.units import human_bytes

_TRANSFERS = ("fetch", "publish")
# Half of an RTX PRO 6000.
_ZERO_GPU_BYTES = 48 * GB
_MEMORY = {
    "quantize": estimate.rounding_memory,
    "measure": estimate.measuring_memory,
    "sensitivity": estimate.sensitivity_memory,
}
_DOING = {"quantize": "Rounding", "measure": "Measuring", "sensitivity": "Choosing the mix"}


@dataclass(frozen=True)
class Gpu:
    memory: int
    lent: bool
    """Whether ZeroGPU lends it in slices, which count against the visitor's quota."""


def choose_device(asked: str) -> str:
    if asked == "cpu":
        return "cpu"
    problem = gpu_problem() if torch.cuda.is_available() else "torch finds no GPU"
    if problem and asked == "cuda":
        raise BitkilnError(
            Option("device", "cuda"), f" was asked for, but {problem}. ", Use("device", "cpu"), "."
        )
    return "cpu" if problem else "cuda"


def gpu_problem() -> str:
    """Why a card that torch finds is of no use: it may be busy, full, or too old for this torch."""
    if not torch.cuda.is_available():
        return ""
    try:
        square = torch.ones(8, 8, device="cuda")
        (square @ square).sum().item()
    except RuntimeError as error:
        return f"the GPU fails ({failure_of(error)})"
    return ""


def failure_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0][:120] or type(error).__name__


def free_gpu_memory() -> int:
    """With what this process has cached and no longer uses."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def gpu_of(device: str, *, lent: bool) -> Gpu | None:
    if device != "cuda":
        return None
    memory = int(limits().max_gpu_memory_gb * GB)
    if not (memory or lent):
        return Gpu(free_gpu_memory(), lent)
    return Gpu(memory or _ZERO_GPU_BYTES, lent)


def share_out(plan: Plan, size: estimate.Size, gpu: Gpu | None) -> Plan:
    """Assign the GPU each stage that fits and gains from it, even one that the job lacks."""
    if not gpu:
        return plan
    decoding = size.quantized / speed_of("cpu").decoded * gpu.lent
    names = (name for name in STAGE_NAMES if name not in _TRANSFERS)
    stages = tuple(
        name
        for name in names
        if _memory(name, size) <= gpu.memory and (not gpu.lent or _pays(plan, name, decoding))
    )
    return replace(
        plan, gpu=GpuUse(stages=stages, memory=gpu.memory, lent=gpu.lent, decoding_seconds=decoding)
    )


def with_device(plan: Plan, size: estimate.Size) -> Plan:
    """For a plan whose stages are settled: name its device, and say what the GPU cannot hold."""
    if not (gpu := plan.gpu):
        return plan
    # Only a model that runs has a use for a GPU in measuring, and a lent one never rounds.
    unused = (*_TRANSFERS, *["measure"] * (not plan.task), *["quantize"] * gpu.lent)
    notes = (
        f"{_DOING.get(name, 'Calibrating')} runs on the CPU: it needs about "
        f"{human_bytes(_memory(name, size))} of GPU memory, and there is {human_bytes(gpu.memory)}."
        for name in plan.stages()
        if name not in unused and _memory(name, size) > gpu.memory
    )
    device = "cuda" if "cuda" in map(plan.device_of, plan.stages()) else "cpu"
    return replace(plan, device=device, notes=(*plan.notes, *dict.fromkeys(notes)))


def _memory(stage: str, size: estimate.Size) -> int:
    return _MEMORY.get(stage, estimate.gpu_calibrating_memory)(size)


def _pays(plan: Plan, stage: str, decoding: float) -> bool:
    """Whether a stage gains from the GPU. Rounding never does: it is mostly I/O."""
    cpu, cuda = (own.of(stage, plan.recipe.method) for own in (plan.cpu, plan.cuda))
    lent = cuda + decoding * (stage == "measure")
    least = limits().gpu_least_saving_seconds
    return stage != "quantize" and (not least or cpu - lent >= least)
