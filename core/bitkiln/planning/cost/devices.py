"""Which of a job's stages run on a GPU."""

from dataclasses import asdict, dataclass, replace

import torch

from bitkiln.planning.cost import estimate
from bitkiln.planning.cost.speed import speed_of
from bitkiln.records.limits import GB, limits
from bitkiln.records.plan import GpuUse, Plan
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
    """In slices, by ZeroGPU, where each second counts against the visitor's quota."""


def gpu_of(device: str, *, lent: bool) -> Gpu | None:
    if device != "cuda":
        return None
    memory = int(limits().max_gpu_memory_gb * GB)
    if not (memory or lent):
        memory = torch.cuda.get_device_properties(0).total_memory
    return Gpu(memory or _ZERO_GPU_BYTES, lent)


def share_out(plan: Plan, size: estimate.Size, gpu: Gpu | None) -> Plan:
    """Give the GPU each stage that it can hold and is worth using for, wanted or not."""
    if not gpu:
        return plan
    decoding = size.quantized / speed_of("cpu").decoded * gpu.lent
    names = (name for name in asdict(plan.cuda) if name not in _TRANSFERS)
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
    return _MEMORY.get(stage, estimate.calibrating_memory)(size)


def _pays(plan: Plan, stage: str, decoding: float) -> bool:
    """Rounding never does: it mostly reads and writes, and on the CPU it overlaps the transfers."""
    lent = getattr(plan.cuda, stage) + decoding * (stage == "measure")
    least = limits().gpu_least_saving_seconds
    return stage != "quantize" and (not least or getattr(plan.cpu, stage) - lent >= least)
