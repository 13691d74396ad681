"""The programs that run an output, and the types that suit each."""

from dataclasses import dataclass, replace

from bitkiln.records.types import BITSANDBYTES, COMPRESSED, DENSE, FP8, GGUF, MLX


@dataclass(frozen=True)
class Runtime:
    label: str
    families: tuple[str, ...]
    """Those that it loads."""
    ladder: tuple[str, ...]
    """The types to choose among, the closest to the original first."""
    usual: tuple[str, ...]
    """The choice where memory is not given: the first that the model can take."""
    line: str = ""
    """A command that runs the output at `{}`, unless the format has its own."""
    system_share: float = 0
    """Of the memory, where the operating system shares it."""
    unpacks: tuple[str, ...] = ()
    """Families that it holds at their dense size."""
    diffusion: bool = False


_LLAMA_CPP = Runtime(
    "llama.cpp",
    (GGUF,),
    (
        *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "iq4_xs"),
        *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
    ),
    ("q4_k_m",),
)
_VLLM = Runtime(
    "vLLM",
    (COMPRESSED, FP8, BITSANDBYTES, DENSE),
    ("w8a16", "fp8", "w4a16"),
    ("w4a16", "fp8"),
    "vllm serve {}",
)

RUNTIMES = {
    "ollama": replace(_LLAMA_CPP, label="Ollama"),
    "lmstudio": replace(_LLAMA_CPP, label="LM Studio"),
    "llama.cpp": _LLAMA_CPP,
    "mlx": Runtime(
        "MLX on a Mac",
        (MLX,),
        ("mlx8", "mlx6", "mlx5", "mlx4", "mlx3", "mlx2"),
        ("mlx4",),
        "mlx_lm.generate --model {} --prompt Hello",
        system_share=1 / 3,
    ),
    "vllm": _VLLM,
    "sglang": replace(_VLLM, label="SGLang", line="python -m sglang.launch_server --model-path {}"),
    "transformers": Runtime(
        "transformers",
        (BITSANDBYTES, COMPRESSED, FP8, DENSE),
        ("int8", "nf4"),
        ("nf4",),
        unpacks=(COMPRESSED,),
    ),
    "diffusers": Runtime(
        "diffusers",
        (GGUF, DENSE),
        ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0"),
        ("q8_0",),
        diffusion=True,
    ),
}

_HOMES = {GGUF: "llama.cpp", MLX: "mlx", COMPRESSED: "vllm", FP8: "vllm"}


def home_of(family: str, *, diffusion: bool) -> Runtime:
    """Where a family's files run, for a job that names no runtime."""
    return RUNTIMES["diffusers" if diffusion else _HOMES.get(family, "transformers")]
