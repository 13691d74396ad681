"""What a file in a model's or an adapter's folder is, going by its name."""

import re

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
    r"|(data(sets?)?|cache|eval\w*|results|predictions)/.*"
    r"|(train(ing|er)?_(state|args|data\w*)|train|val|valid|test|cached_\w+)\.(pt|pth|bin|pkl|np[yz])"
    r"|(.*/)?(optimizer|scheduler|scaler|sampler|dataloader|rng_state|random_states)(_\w*)?"
    r"\.(pt|pth|bin|pkl)"
    r"|(.*/)?(training_args\.bin|trainer_state\.json|events\.out\..*|zero_to_fp32\.py|latest)"
)
_MAIN = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)(_fsdp\w*)?"
    r"(\.(fp\d+|bf16|(non_)?ema)|(\.safetensors)?-\d+-of-\d+)*\.(safetensors|bin)"
)
_LEGAL = re.compile(r"(?i)[\w .-]*(licen[cs]e|notice|copying|use_policy|terms)[\w .-]*")


def holds_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


def is_export(name: str) -> bool:
    """A part of the same model, converted for another runtime."""
    return bool(_EXPORT.fullmatch(name))


def is_training_state(name: str) -> bool:
    return bool(_TRAINING.fullmatch(name))


def is_main_weights(name: str) -> bool:
    """Named as save_pretrained names a whole model or adapter, in any variant."""
    return bool(_MAIN.fullmatch(name))


def is_legal(name: str) -> bool:
    return bool(_LEGAL.fullmatch(name)) and not holds_weights(name)
