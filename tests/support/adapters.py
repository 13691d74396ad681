"""Seeded peft adapters on the tiny models, strong enough that losing one shows at once."""

import copy
import json
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from support import tiny

WEIGHTS = "adapter_model.safetensors"
DEFAULTS = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "down_proj"]}


@dataclass
class Tuned:
    """`model` is peft's own, in fp32 and unmerged: its forward pass is the reference."""

    base: Path
    folder: Path
    model: peft.PeftModel

    def merged(self):
        """peft's merge. It is wrong where an adapter changes one side of a tie."""
        with warnings.catch_warnings(action="ignore"):
            return copy.deepcopy(self.model).merge_and_unload()


def load(folder, class_name=None, dtype=torch.float32, **changes):
    name = class_name or json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(tf, name).from_pretrained(folder, dtype=dtype, **changes).eval()


def save(folder, base, *, model=None, vocabulary=None, embeddings="auto", seed=0, **options):
    """Write an adapter for the checkpoint `base` into `folder`. `options` go to LoraConfig.

    `model` stands in for the loaded base. `vocabulary` resizes it, and adds a tokenizer.
    """
    torch.manual_seed(seed)
    model = model or load(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens([f"<new{n}>" for n in range(vocabulary - len(tokenizer))])
        tokenizer.save_pretrained(folder)
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(DEFAULTS | options)))
        for name, parameter in tuned.named_parameters():
            if parameter.requires_grad:
                spread = 0.15 if "lora_B" in name else 0.05
                parameter.data += spread * torch.randn_like(parameter)
        tuned.save_pretrained(folder, save_embedding_layers=embeddings)
    return Tuned(base, folder, tuned.eval().requires_grad_(False))


@contextmanager
def editing_tensors(folder, file=WEIGHTS):
    tensors = {key: value.clone() for key, value in load_file(folder / file).items()}
    yield tensors
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / file)


def rename_keys(folder, rename, file=WEIGHTS):
    with editing_tensors(folder, file) as tensors:
        renamed = {rename(key): value for key, value in tensors.items()}
        assert renamed.keys() != tensors.keys()
        tensors.clear()
        tensors.update(renamed)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def merge(base, folder):
    """bitkiln's config and tensors for the merged model."""
    from bitkiln.model.adapter.adapter import Adapter
    from bitkiln.model.names import Names
    from bitkiln.model.skeleton import Skeleton
    from bitkiln.storage.repo import FolderRepo
    from bitkiln.storage.tensors.find import open_weights

    adapter = Adapter(FolderRepo(folder), pickles=True)
    tensors = open_weights(FolderRepo(base), pickles=True)
    config = adapter.adapt_config(json.loads((base / "config.json").read_text()))
    return config, adapter.merge(tensors, Names(Skeleton(config), tensors.infos))


def load_merged(tuned):
    """bitkiln's merge, through the stock loader, which must miss nothing and skip nothing."""
    config, tensors = merge(tuned.base, tuned.folder)
    state = {key: tensors.read(key) for key in tensors.infos}
    assert {key: value.shape for key, value in state.items()} == {
        key: info.shape for key, info in tensors.infos.items()
    }
    output = tuned.folder.with_name("merged")
    output.mkdir(exist_ok=True)
    (output / "config.json").write_text(json.dumps(config))
    save_file(state, output / "model.safetensors")
    model, report = getattr(tf, config["architectures"][0]).from_pretrained(
        output, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def check_merge(tuned, outputs=tiny.outputs):
    """Require peft's outputs of bitkiln's merge, and return the merged model."""
    model = load_merged(tuned)
    expected = outputs(tuned.model.get_base_model())
    assert tiny.distance(outputs(model), expected) < 2e-5
    with warnings.catch_warnings(action="ignore"), tuned.model.disable_adapter():
        assert tiny.distance(outputs(tuned.model.get_base_model()), expected) > 1e-3
    return model
