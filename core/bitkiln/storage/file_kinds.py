"""What a file in a model's or an adapter's folder is, going by its name."""

import re
from collections.abc import Collection
from posixpath import basename, dirname

_WEIGHTS = re.compile(
    r"(?i).+\.(safetensors|bin|pth?|ckpt|onnx\w*|ggu?f|ggml|h5|msgpack|ot|np[yz]|pkl|pickle|joblib"
    r"|tflite|mlmodel|nemo|keras|pb|pdparams|engine|llamafile)"
)
_EXPORT = re.compile(
    r"(?i)(onnx|openvino|coreml|gguf|tflite|metal|original)\w*/.*|.*\.mlpackage/.*"
    r"|(.*/)?(tf_model|flax_model|rust_model|openvino_|consolidated|ggml-)[^/]*"
    r"|[^/]+\.(onnx\w*|gguf|tflite|mlmodel|nemo|llamafile)"
)
_TRAINING = re.compile(
    r"(?i)(\w*[-_]?checkpoints?([-_]\w+)?|global_step\d+|runs|wandb|logs?)/.*"
    r"|train(ing|er)?_(state|args)\.(pt|pth|bin|pkl|np[yz])"
    r"|(.*/)?(optimizer|scheduler|scaler|sampler|dataloader|rng_state|random_states)(_\w*)?"
    r"\.(pt|pth|bin|pkl)"
    r"|(.*/)?(training_args\.bin|trainer_state\.json|events\.out\..*|zero_to_fp32\.py|latest)"
)
_DATA = re.compile(
    r"(?i)(data(sets?)?|cache|eval\w*|results|predictions)/.*"
    r"|(train(ing|er)?_data\w*|train|val|valid|test|cached_\w+)\.(pt|pth|bin|pkl|np[yz])"
)
_MAIN = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)(_fsdp\w*)?"
    r"(\.(fp\d+|bf16|(non_)?ema)|(\.safetensors)?-\d+-of-\d+)*\.(safetensors|bin)"
)
_LEGAL = re.compile(r"(?i)[\w .-]*(licen[cs]e|notice|copying|use_policy|terms)[\w .-]*")
_LICENCE = re.compile(
    r"(?i)(licen[cs]es?/)?((model|code|weights|data|adapter|third[-_]party|\w+.community)[-_ ])?"
    r"(licen[cs]e|notices?|copying|(acceptable_|prohibited_)?use_policy)"
    r"([-_. ](model|code|weights|data|agreement|apache|mit|bsd|[al]?gpl|cc|by|nc|sa|llama|gemma"
    r"|qwen|deepseek|openrail|cn|zh|en|v?\d))*(\.(txt|md|rst))?|(licen[cs]e|model_licen[cs]e)\.pdf"
    r"|tongyi.qianwen.(research.)?license.agreement"
)
_LOADER_FILE = re.compile(
    r"(generation|tokenizer|audio_tokenizer|processor|(video_)?preprocessor)_config\.json"
    r"|chat_template\.(jinja|json)|(special_tokens_map|added_tokens|tekken|tokenizer)\.json"
    r"|tokenizer\.model(\.v\d+\w*)?|(spiece|spm|spm_char|sentencepiece(\.bpe)?|tiktoken)\.model"
    r"|(qwen|cl100k_base|o200k_base)\.tiktoken|(source|target)\.spm|prophetnet\.tokenizer"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|((entity_|target_)?vocab|vocab-(src|tgt))\.json"
    r"|(byte_maps|emoji|normalizer|alphabet|word_shape|word_pronunciation)\.json"
    r"|(modules|config_sentence_transformers|speaker_embeddings_path)\.json"
    r"|sentence_(\w*bert|(xlm-)?roberta|xlnet)_config\.json"
    r"|(spk_dict|sparse_linear|colbert_linear)\.pt|(value_head|adapter\.[\w-]+)\.(safetensors|bin)"
)
_SECRET = re.compile(
    r"(?i)(.*/)?(\..*|__pycache__/.*|(stored_|hf_|access_|auth_|api_)?tokens?(\.txt)?"
    r"|id_(rsa|ed25519)|.*(secret|credential|password|api[-_]?key).*|.*\.(env|pem|key))"
)
_GGUF_ENDING = re.compile(r"(?i)(-\d{5}-of-\d{5})?\.gguf$")
_GGUF_TAG = re.compile(r"mmproj|model|ud|b?fp?(16|32)|i?q\d\w*|mxfp4\w*")


def holds_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


def is_export(name: str) -> bool:
    """A part of the same model, converted for another runtime."""
    return bool(_EXPORT.fullmatch(name))


def is_training_state(name: str) -> bool:
    return bool(_TRAINING.fullmatch(name))


def is_training_data(name: str) -> bool:
    return bool(_DATA.fullmatch(name))


def is_main_weights(name: str) -> bool:
    """Named as save_pretrained names a whole model or adapter, in any variant."""
    return bool(_MAIN.fullmatch(name))


def is_legal(name: str) -> bool:
    return bool(_LEGAL.fullmatch(name)) and not holds_weights(name)


def is_licence(name: str) -> bool:
    """Stricter than `is_legal`, for a folder that may hold an eviction_notice.txt."""
    return bool(_LICENCE.fullmatch(name))


def is_loader_file(name: str) -> bool:
    """Whether a stock loader opens a file of this exact name beside the weights."""
    return bool(_LOADER_FILE.fullmatch(name))


def may_be_secret(name: str) -> bool:
    return bool(_SECRET.fullmatch(name))


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_projector(name: str) -> bool:
    """The vision or audio tower of a GGUF model, which is a file of its own."""
    return is_gguf(name) and "mmproj" in basename(name).lower()


def gguf_name(file: str) -> str:
    """Without its folder, part number and suffix."""
    return _GGUF_ENDING.sub("", basename(file))


def gguf_files(file: str, names: Collection[str]) -> list[str]:
    """The parts of a GGUF file, and each projector that is named after the same model.

    A projector without a model's name counts only where there is no other model.
    """
    near = [name for name in names if is_gguf(name) and dirname(name) in (dirname(file), "")]
    models = {gguf_model(name) for name in near if not is_projector(name)}
    own = {gguf_model(file), *[""] * (len(models) == 1)}
    return [
        name
        for name in near
        if _GGUF_ENDING.sub("", name) == _GGUF_ENDING.sub("", file)
        or (is_projector(name) and gguf_model(name) in own)
    ]


def gguf_model(file: str) -> str:
    """The words of a file's name that say which model it is, without its type."""
    words = re.split(r"[-. ]|_(?=mmproj|b?f\d|i?q\d)|(?<=mmproj)_", gguf_name(file).lower())
    return "-".join(word for word in words if word and not _GGUF_TAG.fullmatch(word))
