"""Published models, beside stock bitsandbytes. `-m slow` runs the larger ones."""

import numpy as np
import pytest
import torch
import transformers as tf

import bitkiln
from bitkiln.inputs.text.corpus import default_corpus
from support import stock, tiny

TEXT = (
    "The kiln was loaded on Friday and fired overnight. By Sunday it had cooled enough to open, "
    "and only two of the forty bowls had cracked, which pleased everyone in the workshop."
)
QUICK = ["google/flan-t5-small"]
SLOW = [
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai/whisper-tiny",
    "dslim/bert-base-NER",
]
MODELS = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


def inputs_for(folder, config, kind):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    if config.architectures[0].endswith("Classification"):
        # One sentence gives only two logits, whose error is mostly luck.
        prose = " ".join(d for d in default_corpus("measure").documents if isinstance(d, str))
        sentences = [sentence[:100] for sentence in prose.split(". ")[:64]]
        return tokenizer(
            sentences, return_tensors="pt", padding=True, truncation=True, max_length=24
        )
    if config.model_type == "whisper":
        sound = np.sin(np.arange(32_000) ** 1.2 / 90)
        features = tf.AutoFeatureExtractor.from_pretrained(folder)(sound, sampling_rate=16_000)
        return {
            "input_features": torch.tensor(np.array(features.input_features)),
            "decoder_input_ids": ids,
        }
    # With a picture, int8's rounding of activations is chaotic: on the same text weights, ours was
    # 0.6 times stock's distance for one picture and 1.7 times for another.
    if config.model_type == "idefics3" and kind != "int8":
        picture = torch.linspace(-1, 1, 3 * 512 * 512).view(1, 1, 3, 512, 512).bfloat16()
        slots = torch.full((1, 64), config.image_token_id)
        return {"input_ids": torch.cat([slots, ids], 1), "pixel_values": picture}
    if getattr(config, "is_encoder_decoder", False):
        return {"input_ids": ids, "decoder_input_ids": ids.roll(1, 1)}
    return {"input_ids": ids}


# bitsandbytes' int8 product takes minutes on a processor without VNNI.
@pytest.mark.parametrize("kind", ["nf4", pytest.param("int8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_outputs_are_no_further_from_the_original_than_stocks(name, kind, make):
    out = make(name, type=kind)
    # BERT's NER checkpoint carries a pooler that its class does not use.
    extras = [w.key for w in bitkiln.plan(name, measure=False).weights if "not used" in w.reason]
    ours = stock.load(out, unexpected=extras)
    inputs = inputs_for(out, ours.config, kind)
    original = type(ours).from_pretrained(name)
    theirs = type(ours).from_pretrained(
        name, quantization_config=stock.bitsandbytes_config(kind), device_map="cpu"
    )
    for layer in theirs.modules():
        # Stock quantizes a classifier's head, on which its AVX-512 kernel then fails.
        if getattr(layer, "out_features", 0) % 32:
            layer.support_avx512bf16_for_cpu = False
    expected = original(**inputs).logits
    errors = [tiny.distance(model(**inputs).logits, expected) for model in (ours, theirs)]
    print(f"{name} {kind}: {errors[0] / errors[1]:.3f} times stock's distance")
    assert 0 < errors[0] <= 1.05 * errors[1]
    assert make.report.output_bytes < 0.75 * make.report.source_bytes
