"""Quantized checkpoints for vLLM and transformers, and which of the two loads each."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import nn

from bitkiln.compat.transformers import unstacks_when_quantized
from bitkiln.formats.hf_checkpoint import HfCheckpoint
from bitkiln.formats.reading.source import Model
from bitkiln.formats.snippets import repo_line
from bitkiln.formats.vllm import checked, splitting
from bitkiln.model import experts
from bitkiln.records.advice import Message, Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.types import TYPES
from bitkiln.runtimes.vllm import Vllm


class Served(HfCheckpoint):
    method: str
    """The config's `quant_method`."""
    in_transformers = "transformers"
    """For `loads_in`, where vLLM is not named."""
    interleaved_types: tuple[str, ...] = ()
    """The types in which vLLM takes experts with interleaved gate and up rows."""

    def __init__(self, recipe: Recipe, source: Model) -> None:
        super().__init__(recipe, source)
        if self.transformers_obstacle:
            self.library = "vllm"

    @cached_property
    def experts(self) -> list[nn.Module]:
        """The module of each layer's routed experts."""
        skeleton = self.source.skeleton
        stacks = (path for path, t in skeleton.tensors.items() if experts.holds_experts(path, t))
        owners = dict.fromkeys(path.rpartition(".")[0] for path in stacks)
        return [skeleton.module.get_submodule(o) for o in owners if o.endswith(".experts")]

    @cached_property
    def transformers_obstacle(self) -> str | None:
        """Why transformers cannot load the output, as a clause."""
        if all(unstacks_when_quantized(one, self.method) for one in self.experts):
            return None
        if self.source.names.loose:
            return "it takes this family's experts only as one dense tensor"
        return "it drops the experts' global scales" if self.recipe.type == "nvfp4" else None

    @property
    def in_vllm(self) -> bool | None:
        return checked.verdict(self.source.skeleton, self.recipe.type)

    @cached_property
    def _lacking(self) -> str | None:
        source = self.source
        return checked.lacking(source.skeleton, source.config, source.tensors.infos)

    @property
    def loads_in(self) -> str:
        if self.transformers_obstacle:
            return f"vLLM, given {self._lacking}" if self._lacking else "vLLM"
        runtimes = super().loads_in if self.in_vllm and not self._lacking else self.in_transformers
        return f"{self.library} and " * (self.library != "transformers") + runtimes

    def obstacle_in(self, runtime: str) -> str | None:
        if runtime == "vllm" and self.in_vllm is False:
            return f"the loader of version {checked.version()} fails on this family"
        if runtime == "sglang" and any(map(experts.is_interleaved, self.experts)):
            return "its loader would skip the experts, which have vLLM's names"
        return self.transformers_obstacle if runtime == "transformers" else None

    def group_for(self, gpus: int, weights: Sequence[Weight]) -> int | None:
        skeleton, groups = self.source.skeleton, self._groups(weights)
        if not splitting.heads_split(skeleton, gpus):
            raise BitkilnError(
                f"This model's attention heads cannot be shared evenly by {gpus} GPUs. Give ",
                Option("gpus"),
                " a number that divides them.",
                about="gpus",
            )
        cuts = {group: splitting.cut_by_group(skeleton, weights, group, gpus) for group in groups}
        if cuts and all(cuts.values()) and (cut := cuts[min(cuts)]):
            raise BitkilnError(
                f"{cut.module} has {cut.matrix[1]:,} inputs, which {gpus} GPUs cannot share in "
                f"whole groups of {min(cuts)}. ",
                Use("type", "fp8"),
                ", or fewer GPUs.",
            )
        whole = (group for group, cut in cuts.items() if not cut)
        return max(whole) if TYPES[self.recipe.type].group_sizes else None

    def _groups(self, weights: Sequence[Weight]) -> Sequence[int]:
        """The group sizes that the type could take."""
        return sorted({weight.group for weight in weights if weight.group})

    def mix_unit(self, weight: Weight) -> str:
        # transformers unpacks all of a model's experts by one scheme.
        return "experts" if weight.expert else super().mix_unit(weight)

    def left_dense(self, weight: Weight) -> Weight | None:
        return None if weight.expert else super().left_dense(weight)

    def check_layers(self, weights: Sequence[Weight]) -> None:
        """Refuse what no runtime is known to load."""
        name = self.source.skeleton.architecture
        if any(weight.transposed for weight in weights if weight.action == "quantize"):
            raise BitkilnError(
                f"{name} is built of GPT-2-style Conv1D layers, which {self.method} cannot load. ",
                Use("type", ("nf4", "int8")),
                ".",
            )
        routed = [weight for weight in weights if weight.role == "expert"]
        if not routed and (stack := next((w for w in weights if w.role == "stack"), None)):
            raise BitkilnError(
                f"{stack.key} holds experts in a layout that no loader takes quantized, so the "
                "model would not shrink. ",
                Use("type", "none"),
                " to change only the dtype.",
            )
        if any(map(experts.is_interleaved, self.experts)):
            self._check_interleaved()
        if dense := next((weight for weight in routed if weight.action != "quantize"), None):
            raise BitkilnError(
                f"{dense.module} would stay dense ({dense.reason}), but loaders need every expert "
                "in one format. Keep no expert with ",
                Option("keep"),
                "; for a shape that does not fit, ",
                Use("type", "fp8"),
                ".",
            )
        if self.transformers_obstacle and not self.in_vllm:
            self._refuse_unloadable()

    def _check_interleaved(self) -> None:
        if self.recipe.type not in self.interleaved_types:
            raise BitkilnError(
                f"The gate and up rows of {self.source.skeleton.architecture}'s experts are "
                f"interleaved, and no loader takes such experts in {self.recipe.type}. ",
                Use("type", ("w4a16", "w8a16")),
                ".",
            )

    def _refuse_unloadable(self) -> None:
        skeleton = self.source.skeleton
        served = tuple(name for name in TYPES if checked.verdict(skeleton, name))
        others = served or (("none",) if self.source.names.loose else ("w4a16", "fp8"))
        raise BitkilnError(
            f"transformers cannot load {skeleton.architecture} in {self.recipe.type}, because "
            f"{self.transformers_obstacle}. {self._about_vllm()} ",
            Use("type", others),
            ".",
        )

    def _about_vllm(self) -> str:
        if self.in_vllm and self._lacking:
            return (
                f"vLLM {checked.version()} needs {self._lacking}, as this family's maker publishes "
                "it. Without that it loads neither the source nor this output."
            )
        if self.in_vllm is None:
            return "Whether vLLM loads this family has not been checked."
        return f"vLLM {checked.version()} fails to load this family in {self.recipe.type}."

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        generates = self.source.task and self.source.task.reads == "text"
        doubts = [self._about_vllm()] if generates and (self._lacking or not self.in_vllm) else []
        if not self.transformers_obstacle:
            return doubts
        return [
            *doubts,
            Message(
                f"transformers refuses this output, since {self.transformers_obstacle}. "
                "bitkiln.load reads it, and ",
                Option("type", "none"),
                " restores a copy that transformers loads.",
            ),
        ]

    def config(self, plan: Plan) -> dict[str, Any]:
        if not self.transformers_obstacle:
            return super().config(plan)
        # transformers would run with wrong experts. It fails on a `transformers_weights` that names
        # no weight file, and quotes the value. vLLM finds the files without that entry.
        reason = (
            f"none, because transformers cannot load this model: {self.transformers_obstacle}. "
            "Use vLLM, or restore a dense copy with bitkiln, as the type none"
        )
        return super().config(plan) | {"transformers_weights": reason}

    def snippet(self, plan: Plan, location: str) -> str:
        if not self.transformers_obstacle:
            return super().snippet(plan, location)
        given = "".join(f", {name}={v}" for name, v in Vllm().arguments(plan.serving).items())
        return (
            "from vllm import LLM\n\n"
            f"{repo_line(location)}\nmodel = LLM(repo{given})\n"
            'print(model.generate("The capital of France is")[0].outputs[0].text)'
        )
