"""Tiny models of each task, with the files that prepare their inputs, and made-up media."""

import copy
import json

import numpy as np
import soundfile
import torch
import transformers as tf
from PIL import Image
from tokenizers import processors

from support import tiny

TEXT = tiny.BERT | {"max_position_embeddings": 48, "initializer_range": 0.15}
VISION = tiny.TOWER | {"num_hidden_layers": 2, "initializer_range": 0.15}
DUAL = {"text_config": TEXT | {"max_position_embeddings": 64}, "vision_config": VISION}
WAVES = TEXT | {
    "conv_dim": (16, 16),
    "conv_stride": (20, 16),
    "conv_kernel": (20, 16),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
WHISPER = tiny.ARCHITECTURES["whisper"][1] | {
    "max_source_positions": 50,
    "init_std": 0.3,
}
NLI = {0: "contradiction", 1: "neutral", 2: "entailment"}
MODELS = {
    "bare": ("BertModel", TEXT),
    "decoder_embedder": ("Qwen3ForCausalLM", tiny.DECODER | {"max_position_embeddings": 48}),
    "reranker": ("BertForSequenceClassification", TEXT | {"num_labels": 1}),
    "reward": ("LlamaForSequenceClassification", tiny.DECODER | TEXT | {"num_labels": 1}),
    "classifier": ("BertForSequenceClassification", TEXT | {"num_labels": 3}),
    "multi_label": (
        "BertForSequenceClassification",
        TEXT | {"num_labels": 3, "problem_type": "multi_label_classification"},
    ),
    "nli": (
        "BertForSequenceClassification",
        TEXT | {"id2label": NLI, "label2id": {v: k for k, v in NLI.items()}},
    ),
    "tagger": ("BertForTokenClassification", TEXT | {"num_labels": 5}),
    "masked": ("BertForMaskedLM", TEXT),
    "answers": ("BertForQuestionAnswering", TEXT),
    "vit": ("ViTForImageClassification", VISION | {"num_labels": 5}),
    "dinov2": ("Dinov2Model", VISION),
    "clip": ("CLIPModel", DUAL),
    "siglip": ("SiglipModel", DUAL),
    "llava": tiny.ARCHITECTURES["llava"],
    "whisper": ("WhisperForConditionalGeneration", WHISPER),
    "wav2vec2": ("Wav2Vec2ForCTC", WAVES | {"vocab_size": 8}),
    "sounds": ("Wav2Vec2ForSequenceClassification", WAVES | {"num_labels": 3}),
}
TEMPLATE = (
    "{% for turn in messages %}{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}"
    "{{ '\n' }}{% endfor %}"
)


def tokenizer():
    """With a first and a last token, as encoders have."""
    found = tiny.tokenizer()
    found.add_special_tokens({"mask_token": "<mask>", "additional_special_tokens": ["<image>"]})
    found.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 1), ("</s>", 2)]
    )
    found.model_max_length = 48
    return found


def save(folder, name):
    class_name, settings = MODELS[name]
    model_class = getattr(tf, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings)))
    if name == "whisper":
        model.generation_config.update(max_new_tokens=11, num_beams=1)
    model.save_pretrained(folder)
    _reader(folder, name).save_pretrained(folder)
    return folder


def _reader(folder, name):
    pictures = tf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    if name in ("vit", "dinov2"):
        return pictures
    if name in ("clip", "siglip"):
        return getattr(tf, MODELS[name][0].replace("Model", "Processor"))(pictures, tokenizer())
    if name == "llava":
        words = tiny.tokenizer()
        words.add_special_tokens({"additional_special_tokens": ["<image>"]})
        return tf.LlavaProcessor(pictures, words, patch_size=8, chat_template=TEMPLATE)
    if name == "whisper":
        sound = tf.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
        vocabulary = tiny.tokenizer().get_vocab()
        special = dict.fromkeys(("unk_token", "eos_token"), "</s>") | {"bos_token": "<s>"}
        return tf.WhisperProcessor(sound, tf.WhisperTokenizer(vocabulary, [], **special))
    if name == "sounds":
        return tf.Wav2Vec2FeatureExtractor()
    if name == "wav2vec2":
        letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C"]
        (path := folder / "vocab.json").write_text(
            json.dumps({x: n for n, x in enumerate(letters)})
        )
        return tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tf.Wav2Vec2CTCTokenizer(path))
    return tokenizer()


def save_embedder(folder, base, pooling, prompts=None, include_prompt=True, project=False):
    """Saved by sentence-transformers itself."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    steps = [modules.Transformer(str(base)), modules.Pooling(64, pooling, include_prompt)]
    width = steps[1].get_embedding_dimension()
    steps += [modules.Dense(width, 8), modules.LayerNorm(8), modules.Normalize()] * project
    SentenceTransformer(modules=steps, prompts=prompts).save(str(folder), create_model_card=False)
    return folder


def pictures(folder, count=4):
    folder.mkdir()
    for number in range(count):
        pixels = np.random.default_rng(number).integers(0, 256, (4, 5, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((40, 32)).save(folder / f"{number}.png")
    return folder


def sound(number, rate=16000, seconds=1):
    time = np.arange(int(rate * seconds)) / rate
    return (0.5 * np.sin(2000 * (number + 1) * time * (1 + time)) * np.sin(9 * time)).astype("f4")


def recordings(folder, count=4):
    folder.mkdir()
    for number in range(count):
        soundfile.write(folder / f"{number}.wav", sound(number), 16000, "FLOAT")
    return folder
