"""How many inputs a task is calibrated and measured on, and what they cost."""

from bitkiln.inputs.text import windows
from bitkiln.model.roles import Roles
from bitkiln.model.skeleton import Skeleton, within
from bitkiln.model.walk.stream import HELD_BYTES
from bitkiln.records import tasks
from bitkiln.records.tasks import Task

# For each window of text that a language model gets.
_MEASURED = {"passages": 16, "pairs": 18, "pictures": 2, "audio": 1, "text": 0.5}
_CALIBRATED = {"pictures": 1.5, "audio": 0.75, "text": 0.5}
_TOKENS = {"passages": 45, "pairs": 80, "audio": 1500, "text": 300}
_TOKENS_TO_GENERATE = 100


def measured(task: Task) -> int:
    """The number of inputs to measure on. For a vision-language model, of pictures."""
    return max(int(_MEASURED[task.reads] * windows.MEASURE_WINDOWS), 1)


def calibrated(task: Task, tokens: int = 1 << 30) -> int:
    """The number of pictures or clips to calibrate on, where text would have so many `tokens`."""
    count = min(2 * tokens // windows.WINDOW, windows.CALIBRATION_WINDOWS)
    return max(int(_CALIBRATED[task.reads] * count), 1)


def measuring_cost(task: Task | None, skeleton: Skeleton) -> tuple[float, float]:
    """For one model, beyond any windows of text: products, and weights loaded more than once."""
    if task in (None, tasks.TEXT) or not skeleton.stacks:
        return 0, 0
    assert task
    roles, count = Roles(skeleton), measured(task)
    vision = getattr(skeleton.config, "vision_config", skeleton.config)
    side, patch = (getattr(vision, name, None) for name in ("image_size", "patch_size"))
    known = isinstance(side, int) and isinstance(patch, int) and patch
    patches = min((side // patch) ** 2, 4096) if known else 256  # type: ignore[operator]
    products = weights = last = 0.0
    for path, layer in skeleton.linears.items():
        size = layer.get_parameter("weight").numel()
        sees = task.reads == "pictures" or roles.in_tower(path)
        products += count * size * (patches if sees else _TOKENS[task.reads])
        weights += size
        last += size * within(path, skeleton.stacks[-1])
    again = {tasks.VISION_LANGUAGE: count * weights, tasks.TRANSCRIPTION: 0.0}
    if 4 * last > HELD_BYTES:
        again[tasks.TRANSCRIPTION] = _TOKENS_TO_GENERATE * (last - HELD_BYTES / 4)
    return products, again.get(task, 0)
