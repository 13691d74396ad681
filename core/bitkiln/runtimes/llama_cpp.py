"""llama.cpp, and LM Studio, which is built on it."""

import json
import shlex

from bitkiln.records import tasks
from bitkiln.records.file_names import gguf_parts
from bitkiln.records.types import GGUF, MLX
from bitkiln.runtimes.base import Load, Runnable, Runtime

_BATCH = 512
"""The tokens that it computes at once."""
_CELLS, _LONGEST_BATCH = 256, 2048
_REQUESTS = {
    False: ("embeddings", "embeddings", {"input": "Mars looks red."}),
    True: ("reranking", "rerank", {"query": "Which is red?", "documents": ["Mars", "Venus"]}),
}
_PROGRAM_BYTES = 55_000_000


class LlamaCpp(Runtime):
    name = label = "llama.cpp"
    formats: tuple[str, ...] = (GGUF,)
    ladder = (
        *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "iq4_xs"),
        *("q3_k_l", "q3_k_m", "iq3_m", "q3_k_s", "iq3_xs", "iq3_xxs", "q2_k"),
        *("iq2_m", "iq2_s", "iq2_xs", "iq2_xxs"),
    )
    usual = ("q4_k_m",)
    settings = ("context",)
    working_share = 0.05

    def run_line(self, model: Runnable) -> str:
        given = f"-m {shlex.quote(f'{model.target}/{model.file}')}"
        if model.on_hub:
            given = f"-hf {shlex.quote(f'{model.location}:{model.type}')}"
        elif model.projector:
            given += f" --mmproj {shlex.quote(f'{model.target}/{model.projector}')}"
        if model.task:
            return _pooling_lines(given, model)
        given += " --spec-type draft-mtp" * (model.drafts and model.chats)
        # On a CPU it rearranges the weights, and a mapped file would keep a second copy.
        given += model.context_flag("-c") + " --no-mmap" * bool(model.serving.memory)
        line = f"llama-cli {given}" + " --reasoning off" * model.thinks_unasked
        if not model.chats and model.projector:
            line = f'llama-mtmd-cli {given} --image photo.jpg -p "Describe this picture."'
        elif not model.chats:
            line = (
                "# This model has no chat template. To continue a text:\n"
                f'llama-completion {given} -p "The capital of France is" -n 20'
            )
        private = "\n# For a private repo, llama.cpp needs HF_TOKEN in its environment."
        return line + private * model.on_hub

    def cached_tokens(self, context: int, window: int, model_type: str) -> int:
        return -(-min(context, window + _BATCH if window else context) // _CELLS) * _CELLS

    def scratch(self, load: Load) -> int:
        """The program with its vocabulary, and a batch's activations and attention mask."""
        return (
            _PROGRAM_BYTES + 500 * load.vocabulary + _BATCH * (64 * load.width + 8 * load.context)
        )


def _pooling_lines(given: str, model: Runnable) -> str:
    """A text must fit one batch."""
    flag, route, body = _REQUESTS[model.task is tasks.RANKING]
    size = min(model.serving.context or _LONGEST_BATCH, model.longest_text)
    return (
        f"llama-server {given} --{flag} -c {size} -b {size} -ub {size} &\n"
        f"curl --retry 30 --retry-all-errors --retry-delay 1 -fs 127.0.0.1:8080/v1/{route} "
        f"-d {shlex.quote(json.dumps(body))}"
    )


class LmStudio(LlamaCpp):
    name, label = "lmstudio", "LM Studio"
    formats = (GGUF, MLX)

    def run_line(self, model: Runnable) -> str:
        load = "\nlms load" + model.context_flag("-c") if model.serving.context else ""
        return f"{self._import(model)}{load}\nlms chat"

    def _import(self, model: Runnable) -> str:
        target = shlex.quote(model.target)
        if not model.file:
            folder = "~/.lmstudio/models/bitkiln/" + shlex.quote(model.location.rpartition("/")[2])
            copy = f"hf download {target} --local-dir {folder}"
            if not model.on_hub:
                copy = f"mkdir -p {folder} && cp -Rn {target}/. {folder}"
            return f"# LM Studio loads MLX on a Mac only.\n{copy}"
        files = [shlex.quote(file) for file in (*gguf_parts(model.file), model.projector) if file]
        # It finds a projector or further parts only in the model's own folder.
        place = f" --user-repo bitkiln/{files[0].removesuffix('.gguf')}" * bool(files[1:])
        if not model.on_hub:
            return "\n".join(f"lms import --copy{place} {target}/{file}" for file in files)
        download = (
            f'folder=$(mktemp -d) && hf download {target} {" ".join(files)} --local-dir "$folder"'
        )
        return " && ".join([download, *(f'lms import{place} "$folder"/{file}' for file in files)])
