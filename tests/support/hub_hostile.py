"""Small checkpoints whose config or header claims far more than any machine holds."""

import json
import shutil

BILLION = 10**9

# The architecture, what its config.json claims, and words of the refusal.
CONFIGS = {
    "layers": ("llama", {"num_hidden_layers": BILLION}, "claims 1,000,000,000 layers"),
    "typed layers": ("qwen3", {"num_hidden_layers": BILLION, "layer_types": None}, "layers"),
    "layers as text": ("qwen3", {"num_hidden_layers": str(BILLION)}, "config.json"),
    "nested layers": ("llava", {"vision_config": {"num_hidden_layers": BILLION}}, "layers"),
    "decoder layers": ("t5", {"num_decoder_layers": BILLION}, "num_decoder_layers"),
    "experts": ("mixtral", {"num_local_experts": BILLION}, "num_local_experts"),
    "labels": ("bert_classifier", {"num_labels": BILLION, "id2label": None}, "num_labels"),
    "a million labels": ("bert_classifier", {"num_labels": 10**6, "id2label": None}, "num_labels"),
    "width": ("llama", {"hidden_size": 2**30}, "config.json"),
    "vocabulary": ("llama", {"vocab_size": 10**12}, "config.json"),
    "learnt positions": ("gpt2", {"n_positions": BILLION}, "config.json"),
    "computed positions": ("bert", {"max_position_embeddings": BILLION}, "tables"),
    "layers of layers": (
        "llama",
        {"model_type": "resnet", "architectures": None, "depths": [1000] * 10**5},
        "layers",
    ),
}
_TERABYTE = {"weight": {"dtype": "U8", "shape": [10**12], "data_offsets": [0, 10**12]}}
HEADERS = {
    "header size": ((10**12).to_bytes(8, "little") + b"{}", "header claims 1"),
    "tensor size": (
        len(text := json.dumps(_TERABYTE).encode()).to_bytes(8, "little") + text,
        "truncated",
    ),
}
CASES = [*CONFIGS, *HEADERS]


def write(folder, case, source_of):
    """Returns words of the refusal. `source_of` gives a sound tiny model by architecture."""
    name, claims, words = CONFIGS.get(case) or ("llama", {}, HEADERS[case][1])
    shutil.copytree(source_of(name), folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | claims))
    if case in HEADERS:
        (folder / "model.safetensors").write_bytes(HEADERS[case][0])
    return words
