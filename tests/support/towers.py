"""A tiny model of every family that sees, and the pixels that its tower takes."""

import copy

import numpy as np
import torch
import transformers as tf
from PIL import Image

from support import families, kinds, tiny

# llama.cpp tells an MLP's two matrices apart by their widths.
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.1}
_SIGLIP = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_QWEN = _SIZES | {"depth": 4, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"patch_size": 16, "num_position_embeddings": 36}
_AXES = {
    "num_hidden_layers": 3,
    "rope_parameters": {"rope_theta": 1e6, "rope_type": "default", "mrope_section": [4, 2, 2]},
}
_IDEFICS = {"vision_config": _SIGLIP | {"image_size": 64}, "scale_factor": 4, "pad_token_id": 0}
_STACKED = {"vision_config": _QWEN3 | {"deepstack_visual_indexes": [1, 2]}}
_MARKS = ["<image>", "[IMG_BREAK]", "<fake_token_around_image>", "<global-img>", "\n\n"]

MODELS = {
    "idefics3": ("Idefics3", families.BASE | {"model_type": "llama"}, _IDEFICS),
    "smolvlm": ("SmolVLM", families.BASE | {"model_type": "llama"}, _IDEFICS),
    "gemma3": (
        "Gemma3",
        "gemma3",
        {"vision_config": _SIGLIP | {"image_size": 64}, "mm_tokens_per_image": 4},
    ),
    "lfm2_vl": (
        "Lfm2Vl",
        "lfm2",
        {"vision_config": _SIGLIP | {"num_patches": 256, "patch_size": 16}}
        | {"projector_hidden_size": 96},
    ),
    "mistral3": (
        "Mistral3",
        "ministral3",
        {"vision_config": _SIGLIP | {"patch_size": 14, "image_size": 224, "hidden_act": "silu"}},
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VL",
        families.BASE | _AXES,
        {"vision_config": _QWEN | {"fullatt_block_indexes": [1, 3]}},
    ),
    "qwen3_vl": ("Qwen3VL", families.BASE | _AXES, _STACKED),
    "qwen3_vl_moe": ("Qwen3VLMoe", families.BASE | families.ROUTED | _AXES, _STACKED),
    "qwen3_5": ("Qwen3_5", "qwen3_5", {"vision_config": _QWEN3}),
    "gemma4": (
        "Gemma4",
        "gemma4",
        {
            "vision_config": _SIGLIP
            | {"patch_size": 16, "position_embedding_size": 128, "head_dim": 32}
            | {"num_key_value_heads": 2, "standardize": True}
        },
    ),
}
UNIFIED = {
    "gemma4_unified": (
        "Gemma4Unified",
        "gemma4_unified",
        {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 8}},
    )
}
"""llama.cpp has no projector for it."""
SIDES = {"idefics3": 64, "smolvlm": 64, "gemma3": 64, "lfm2_vl": 256, "mistral3": 112}
SIDES |= {"qwen2_5_vl": 168, "qwen3_vl": 128, "qwen3_vl_moe": 128, "qwen3_5": 128, "gemma4": 768}
SIDES |= {"gemma4_unified": 96}
"""A size of picture that llama.cpp does not resize."""


PICTURE, START = 3, 5


def marks(name):
    """Settings that put the picture's tokens inside the tiny vocabulary."""
    if name in ("gemma3", "mistral3"):
        return {"image_token_index": PICTURE}
    return {"image_token_id": PICTURE} | (
        {"vision_start_token_id": START} if "qwen" in name else {}
    )


def save(folder, name, **changes):
    stem, text, settings = (MODELS | UNIFIED)[name]
    if isinstance(text, str):
        text = families.build(text).config.to_dict()
    model_class = getattr(tf, f"{stem}ForConditionalGeneration")
    shared = {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    torch.manual_seed(0)
    config = model_class.config_class(**copy.deepcopy(settings | shared | changes))
    model = families.varied(model_class(config), name)
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _MARKS})
    tokenizer.save_pretrained(folder)
    return model


def save_with_processor(folder):
    """An Idefics3 that takes pictures as a published one does."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = kinds.TEMPLATE
    sizes = {key: {"longest_edge": 64} for key in ("size", "max_image_size")}
    pictures = tf.Idefics3ImageProcessorPil(**sizes)
    processor = tf.Idefics3Processor(pictures, tokenizer, 4, chat_template=kinds.TEMPLATE)
    model = save(folder, "idefics3", image_token_id=tokenizer.convert_tokens_to_ids("<image>"))
    processor.save_pretrained(folder)
    return model


def picture(name):
    side = SIDES[name]
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8))


def tower_inputs(model, name, mean, deviation):
    values = torch.tensor(np.array(picture(name))) / 255
    pixels = ((values - torch.tensor(mean)) / torch.tensor(deviation)).permute(2, 0, 1)
    vision = model.config.vision_config
    side, patch = SIDES[name], vision.model_patch_size if name in UNIFIED else vision.patch_size
    count = side // patch
    patches = pixels.view(3, count, patch, count, patch).permute(1, 3, 2, 4, 0).flatten(2)
    if name.startswith("qwen"):
        merged = pixels.view(3, count // 2, 2, patch, count // 2, 2, patch)
        frames = merged.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, patch * patch)
        grid = torch.tensor([[1, count, count]])
        return {"pixel_values": frames.expand(-1, -1, 2, -1).flatten(1), "image_grid_thw": grid}
    if name == "lfm2_vl":
        return {
            "pixel_values": patches.view(1, count * count, -1),
            "spatial_shapes": torch.tensor([[count, count]]),
            "pixel_attention_mask": torch.ones(1, count * count, dtype=torch.long),
        }
    if name.startswith("gemma4"):
        places = torch.cartesian_prod(*[torch.arange(count)] * 2).flip(1)[None]
        return {"pixel_values": patches.view(1, count * count, -1), "image_position_ids": places}
    if name == "mistral3":
        return {"pixel_values": pixels[None], "image_sizes": torch.tensor([[side, side]])}
    return {"pixel_values": pixels[None] if name == "gemma3" else pixels[None, None]}


def features(model, inputs):
    """One row for each of the picture's tokens."""
    output = model.model.get_image_features(**inputs)
    found = output.pooler_output
    found = found[0] if isinstance(found, list | tuple) else found
    stacked = [
        torch.cat(list(own)).view(found.shape) for own in output.get("deepstack_features", ())
    ]
    return torch.cat([found, *stacked], -1).flatten(end_dim=-2)
