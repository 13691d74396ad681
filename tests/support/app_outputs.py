"""Judging what the app has published."""

from transformers import AutoModelForCausalLM

from support import tiny


def weight_bytes(hub, repo_id):
    files = hub.files(repo_id).items()
    return {name: path.read_bytes() for name, path in files if name.endswith(".safetensors")}


def check_stock_nf4(folder, original):
    """The stock loader finds 4-bit layers there, which answer much as the original does."""
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    expected = tiny.outputs(AutoModelForCausalLM.from_pretrained(original))
    assert 0 < tiny.distance(tiny.outputs(model), expected) < 0.3
