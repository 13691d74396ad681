"""What bitkiln knows of a program that runs its outputs."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from bitkiln.records.choice import Memory
from bitkiln.records.serving import Serving
from bitkiln.records.tasks import Task

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Runnable:
    """An output, as a command names it."""

    location: str
    """A Hub id, a folder's absolute path, or `./name` for lines that are run inside that folder."""
    serving: Serving = field(default_factory=Serving)
    file: str = ""
    """For a runtime that loads one file."""
    type: str = ""
    """As that runtime spells it."""
    chats: bool = True
    thinks_unasked: bool = False
    """Whether a runtime that turns thinking on would depart from the template's default."""
    modelfile: str = ""
    architecture: str = ""
    task: Task | None = None
    """For a model that embeds or ranks."""
    longest_text: int = 0
    sees: bool = False
    """Whether its weights hold a vision tower."""
    projector: str = ""
    """The file that it sees with."""
    drafts: bool = False
    """Whether it has blocks that predict further tokens."""

    @property
    def on_hub(self) -> bool:
        return not (self.location.startswith("./") or Path(self.location).is_absolute())

    @property
    def target(self) -> str:
        """The Hub id or the folder. A card's lines say `.`, and so hold when the folder moves."""
        return "." if self.location.startswith("./") else self.location

    def context_flag(self, flag: str) -> str:
        return f" {flag} {self.serving.context}" * bool(self.serving.context)


@dataclass(frozen=True, kw_only=True)
class Load:
    """What a model needs beside its weights, at one context."""

    kv_cache: int = 0
    context: int = 0
    width: int = 0
    vocabulary: int = 0


class Runtime:
    name: str
    label: str
    formats: tuple[str, ...]
    """Those that it loads."""
    ladder: tuple[str, ...]
    """The types to choose among, the closest to the original first."""
    usual: tuple[str, ...]
    """The choice where memory is not given: the first that the model can take."""
    unpacks: tuple[str, ...] = ()
    """Formats that it holds at their dense size."""
    diffusion = False
    on_mac = True
    settings: tuple[str, ...] = ()
    """The options that its run line carries. Where `gpus` is one, they share each layer."""
    states_context = False
    """Whether its outputs name a context even if the job names none."""
    working_share = 0.1
    """Of the weights and the KV cache, for activations and the allocator's waste."""

    def loads(self, model: Runnable) -> bool:
        """Whether it loads these files, given that it takes their format and their family."""
        return True

    def run_line(self, model: Runnable) -> str | None:
        """None for a library, which takes the card's Python snippet."""
        return None

    def cached_tokens(self, context: int, window: int, model_type: str) -> int:
        """In a layer that attends to a `window`, or to everything if that is zero."""
        return min(context, window or context)

    def scratch(self, load: Load) -> int:
        """The bytes that it takes on each device, however large the weights are."""
        return 0

    def reserved(self, serving: Serving) -> int:
        """What the system and the driver keep of each device. macOS keeps about a third."""
        return max(GIB, (serving.memory or 0) // 3 * serving.mac)

    def memory(self, weights: int, load: Load, serving: Serving) -> Memory:
        """What running takes over all devices, in bytes."""
        reserve = serving.gpus * self.reserved(serving)
        working = int(self.working_share * (weights + load.kv_cache))
        return Memory(
            weights=weights,
            kv_cache=load.kv_cache,
            runtime=working + serving.gpus * self.scratch(load) + reserve,
            reserve=reserve,
            device=serving.gpus * (serving.memory or 0),
        )

    def room_for_weights(self, load: Load, serving: Serving) -> int:
        """Negative where the rest alone is too much."""
        empty = self.memory(0, load, serving)
        return int((empty.device - empty.needed - 1) / (1 + self.working_share))

    def least_device(self, weights: int, load: Load, serving: Serving) -> int:
        """The memory of each device that just holds them."""
        serving = replace(serving, memory=0)
        while not (memory := self.memory(weights, load, serving)).fits:
            serving = replace(serving, memory=-(-memory.needed // serving.gpus))
        return serving.memory or 0
