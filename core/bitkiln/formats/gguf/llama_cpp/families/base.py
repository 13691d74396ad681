"""A family maps a model's config and tensors to llama.cpp's file, and back."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp import rope
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.model.attention import full_period, head_size
from bitkiln.model.experts import holds_experts
from bitkiln.model.skeleton import Skeleton, within

Settings = dict[str, Any]
Shape = tuple[int, ...]

HEAD, EMBEDDING = "output.weight", "token_embd.weight"
PATTERN = "attention.sliding_window_pattern"
# Of layers, and of experts. Newer builds take 1,024 experts, but older ones must load a file too.
_MOST = 512
_BLOCK = re.compile(r"\b(?:layers?|h)\.(\d+)\.(.+)")
_NUMBER = re.compile(r"\.(\d+)(?=\.)")


@dataclass(frozen=True)
class Target:
    """The part of a parameter in one tensor of the file. Matrices are [outputs, inputs]."""

    name: str
    shape: Shape
    slot: int | None = None
    """Its number in a tensor that stacks several parameters, such as one of each expert."""
    rows: Tensor | None = None
    """The parameter's rows that it takes, in order, along `axis`."""
    axis: int = 0
    columns: Tensor | None = None
    store: Callable[[Tensor], Tensor] | None = None
    """Changes the values of a tensor that is never quantized. `restore` undoes it."""
    restore: Callable[[Tensor], Tensor] | None = None
    dense: str = ""
    """Why a matrix cannot be quantized."""

    @property
    def kind(self) -> str:
        """Its name without the block and the ending, such as `attn_q`."""
        return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", self.name)

    def taking(self, kind: str, rows: Tensor, axis: int = 1) -> "Target":
        """Some rows, by default of an expert stack, as a tensor of their own."""
        shape = (*self.shape[:axis], len(rows), *self.shape[axis + 1 :])
        name = self.name.replace(self.kind, kind)
        return replace(self, name=name, shape=shape, rows=rows, axis=axis)

    def paired(self, head_size: int) -> "Target":
        """llama.cpp may rotate neighbouring rows together, and transformers a head's two halves."""
        halves = indices(self.shape[0] // head_size, 2, head_size // 2)
        return replace(self, rows=halves.mT.flatten())

    def negated_exp(self) -> "Target":
        """For a recurrence's decay, which transformers stores as a logarithm."""
        return replace(self, store=lambda a: -a.exp(), restore=lambda a: (-a).log())

    def plus_one(self) -> "Target":
        """For norms whose weights transformers stores minus one."""
        return replace(self, store=lambda values: values + 1, restore=lambda values: values - 1)

    def squeezed(self) -> "Target":
        """Without its second-to-last dimension, of size one."""
        return replace(self, shape=(*self.shape[:-2], self.shape[-1]))


def indices(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)


class Family:
    """The usual decoder. Subclasses say where theirs differs."""

    architecture: str
    """llama.cpp's name for it."""
    model_types: tuple[str, ...]
    """transformers' names for its text model. A file is read back as the first."""
    transformers_table = ""
    """The family whose table of sizes transformers uses, if it has none for this one."""
    names: Mapping[str, str] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        "self_attn.o_proj": "attn_output",
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    }
    """llama.cpp's names, by the path within the text model or its block. `*` is a slot."""
    ropes: tuple[str, ...] = ("linear", "yarn")
    """The rope scalings that llama.cpp applies to this family."""
    epsilon = "layer_norm_rms_epsilon", "rms_norm_eps"
    """The norms' epsilon, as the file and the config name it."""
    partial_rope = False
    slides = False
    """Whether llama.cpp applies the family's sliding window."""
    takes_head = True
    """Whether llama.cpp reads a head that is not the embedding."""
    needs_head = False
    """Whether llama.cpp wants a head even where it is the embedding."""
    splits_experts = False
    """Whether checkpoints keep each expert's matrices apart."""
    spare: tuple[str, ...] = ()
    """Kinds of tensors that a file may hold for blocks that do not use them."""
    own: Mapping[str, str] = {}
    """Further settings that are entries of the config, by their names in the file."""
    period = 0
    """The usual interval of blocks with full attention, if llama.cpp needs them evenly spaced."""
    generates = True

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        self.config = skeleton.config.get_text_config(decoder=True)
        self.layers: int = self.config.num_hidden_layers
        model = skeleton.module
        text = model.get_submodule(skeleton.language_model)
        paths = {module: path for path, module in model.named_modules()}
        # Llama 4 with a head names no base model.
        headed = text.base_model is text and hasattr(text, "lm_head")
        self._base = paths[text.model if headed else text.base_model]
        head = model.get_output_embeddings() if self.generates else None
        self.head = "" if head is None else f"{paths[head]}.weight"
        """The path of the head's weight, if the model has one."""

    @classmethod
    def suits(cls, config: Any) -> bool:
        """Where one model type has several families."""
        return True

    @classmethod
    def claims(cls, file: FileSettings) -> bool:
        """Where one architecture has several families. The last that claims a file reads it."""
        return True

    @property
    def head_size(self) -> int:
        return head_size(self.config)

    @property
    def rope(self) -> Mapping[str, Any]:
        found = getattr(self.config, "rope_parameters", None) or {}
        return dict(found.get("full_attention", found))

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        """Config entries that the file cannot state, with the values that llama.cpp assumes."""
        return {"hidden_act": ("silu", "swish")}

    def excess(self) -> str | None:
        """Why the model has too many layers or experts for llama.cpp, if it has."""
        own = (pair for pair in self.skeleton.tensors.items() if self.is_text(pair[0]))
        experts = max(
            (len(tensor) for path, tensor in own if holds_experts(path, tensor)), default=0
        )
        for name, count in (("layers", self.layers), ("experts in a layer", experts)):
            if count > _MOST:
                return f"llama.cpp loads at most {_MOST} {name}, and this model has {count:,}"
        return None

    def obstacle(self) -> str | None:
        """What llama.cpp would compute differently from transformers."""
        for name, allowed in self.fixed().items():
            if (value := getattr(self.config, name, allowed[0])) not in allowed:
                return f"its {name} is {str(value)[:80]}, and llama.cpp assumes {allowed[0]}"
        if self.period and not full_period(self.config, self.period):
            return "its blocks with full attention are not evenly spaced"
        return rope.obstacle(self.rope, self.ropes, self.partial_rope)

    def settings(self) -> Settings:
        """The architecture's metadata, without its prefix."""
        config, length = self.config, self.config.max_position_embeddings
        return {
            **self.sizes(rope.context(self.rope, length), self.feed_forward()),
            "attention.head_count_kv": self.kv_heads(),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            **self.norm_settings(),
            **(self.rope and rope.settings(self.rope, self.head_size, length)),
            **{
                key: float(getattr(config, name)) if "scale" in key else getattr(config, name)
                for key, name in self.own.items()
            },
        }

    def sizes(self, context: int, feed_forward: int | list[int]) -> Settings:
        return {
            "block_count": self.layers,
            "context_length": context,
            "embedding_length": self.config.hidden_size,
            "feed_forward_length": feed_forward,
            "attention.head_count": self.config.num_attention_heads,
        }

    def feed_forward(self) -> int | list[int]:
        return int(self.config.intermediate_size)

    def widths(self, ending: str) -> list[int]:
        """The number of outputs of each text layer whose weight's path has this ending."""
        tensors = self.skeleton.tensors.items()
        return [len(t) for path, t in tensors if self.is_text(path) and path.endswith(ending)]

    def kv_heads(self) -> int | list[int]:
        return int(self.config.num_key_value_heads)

    def norm_settings(self) -> Settings:
        return {f"attention.{self.epsilon[0]}": float(getattr(self.config, self.epsilon[1]))}

    def tables(self) -> dict[str, Tensor]:
        """Settings that llama.cpp keeps as tensors."""
        return rope.tables(self.rope, self.head_size)

    def is_text(self, path: str) -> bool:
        return path == self.head or within(path, self._base)

    def targets(self, path: str, shape: Shape) -> list[Target]:
        """The tensors that a parameter or an expert's matrix goes to. Empty if it has no place."""
        if path == self.head:
            return [Target(HEAD, shape)]
        inner, prefix = path.removeprefix(f"{self._base}."), ""
        if block := _BLOCK.search(inner):
            inner, prefix = block[2], f"blk.{block[1]}."
        slot = _NUMBER.search(inner)
        module, _, ending = (inner := _NUMBER.sub(".*", inner)).rpartition(".")
        name = self.names.get(inner) or (module in self.names and f"{self.names[module]}.{ending}")
        if not name:
            return []
        return self.arrange(Target(prefix + name, shape, int(slot[1]) if slot else None))

    def window_settings(self) -> Settings:
        period = full_period(self.config, self.period)
        settings = {"attention.sliding_window": self.config.sliding_window}
        return settings | ({} if period == self.period else {PATTERN: period})

    def arrange(self, target: Target) -> list[Target]:
        """Split a parameter, or change its order, shape or values."""
        if target.kind != "ffn_gate_up_exps":
            return [target]
        gate, up = indices(2, target.shape[1] // 2)
        return [target.taking("ffn_gate_exps", gate), target.taking("ffn_up_exps", up)]

    def draft_targets(self, key: str, shape: Shape) -> list[Target]:
        """For a tensor of a block that predicts further tokens, which transformers does not run."""
        return []

    def saved_key(self, path: str) -> str:
        """A parameter's key in the family's published checkpoints."""
        return path

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        """The config for a file: the inverse of `settings`."""
        sizes = file.as_transformers_reads(cls.model_types[0], cls.transformers_table)
        own = {name: file[key] for key, name in cls.own.items()}
        if cls.transformers_table:
            own[cls.epsilon[1]] = file[f"attention.{cls.epsilon[0]}"]
        return sizes | cls.read_rest(file) | own

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        """What transformers omits when it reads the file: by default, heads and rope."""
        heads = file.maybe("attention.head_count_kv", file["attention.head_count"])
        config = {"head_dim": file.head_size(), "num_key_value_heads": heads}
        return config | {"rope_parameters": rope.read(file, cls.partial_rope)}


def experts(module: str, parts: str = "gate_proj up_proj down_proj") -> dict[str, str]:
    """The names of routed experts, stacked or apart."""
    kinds = zip(parts.split(), ("gate", "up", "down"), strict=True)
    return fused_experts(module) | {f"{module}.*.{p}": f"ffn_{kind}_exps" for p, kind in kinds}


def shared_expert(module: str) -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}


def fused_experts(module: str) -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")}


def expert_counts(count: int, used: int, width: int | None = None) -> Settings:
    counts = {"expert_count": count, "expert_used_count": used}
    return counts | ({"expert_feed_forward_length": width} if width else {})
