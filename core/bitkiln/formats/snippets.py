"""The card's code for a transformers checkpoint: it does the model's job and prints the result."""

import json

from bitkiln.formats.reading.source import Model
from bitkiln.model.skeleton import CAUSAL, ENCODER_DECODER, VISION_LANGUAGE
from bitkiln.records import tasks, types
from bitkiln.records.plan import Plan
from bitkiln.records.tasks import Task
from bitkiln.storage.text_files import has_processor, has_tokenizer

SENTENCE_TRANSFORMERS = "sentence-transformers"

_PICTURE = """\
# A plain orange square. For your own: Image.open("photo.jpg")
picture = Image.new("RGB", (224, 224), "orange")
"""
_SOUND = """\
# A second of silence. For your own recording, give its path.
audio = numpy.zeros(pipe.feature_extractor.sampling_rate, dtype="float32")
"""
_CALLS = {
    tasks.VISION_LANGUAGE: _PICTURE
    + """\
content = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]
chat = [{"role": "user", "content": content}]
answer = pipe(text=chat, max_new_tokens=20)
print(answer[0]["generated_text"][-1]["content"])""",
    tasks.EMBEDDING: 'print(pipe("The weather is lovely.", return_tensors=True)[0].mean(0))',
    tasks.REWARD: """\
text = "What is the capital of France?\\n\\nParis."
if pipe.tokenizer.chat_template:
    chat = [{"role": r, "content": c} for r, c in zip(("user", "assistant"), text.split("\\n\\n"))]
    text = pipe.tokenizer.apply_chat_template(chat, tokenize=False)
special = not pipe.tokenizer.chat_template
print(pipe(text, function_to_apply="none", add_special_tokens=special)[0]["score"])""",
    tasks.CLASSIFICATION: 'print(pipe("I loved every minute of this film."))',
    tasks.ENTAILMENT: 'print(pipe("The train was late again.", ["travel", "cooking", "sport"]))',
    tasks.TAGGING: 'print(pipe("Ada Lovelace was born in London.", aggregation_strategy="simple"))',
    tasks.MASKED_WORDS: 'print(pipe(f"The capital of France is {pipe.tokenizer.mask_token}.")[0])',
    tasks.IMAGE_EMBEDDING: _PICTURE + "print(pipe(picture, return_tensors=True))",
    tasks.IMAGE_MATCHING: _PICTURE + 'print(pipe(picture, candidate_labels=["cat", "dog", "car"]))',
    tasks.IMAGE_LABELS: _PICTURE + "print(pipe(picture))",
    tasks.TRANSCRIPTION: _SOUND + 'print(pipe(audio)["text"])',
    tasks.CTC: _SOUND + 'print(pipe(audio)["text"])',
    tasks.AUDIO_LABELS: _SOUND + "print(pipe(audio))",
}
_TILING = ("idefics2", "idefics3", "smolvlm")
_NO_TILES = """\
# With tiles it sees finer detail, and takes many times as long.
whole = {"do_image_splitting": False}
answer = """
_ENCODE = """\
queries = model.encode_query(["Which planet is red?"])
documents = model.encode_document(["Mars looks red because of its dust.", "Venus is cloudy."])
print(model.similarity(queries, documents))"""
_ENCODE_ALIKE = """\
vectors = model.encode(["The weather is lovely.", "It is sunny outside.", "He missed the bus."])
print(model.similarity(vectors, vectors))"""
_PREDICT = """\
passages = ["Mars looks red because of its dust.", "Venus is cloudy."]
print(model.predict([("Which planet is red?", passage) for passage in passages]))"""
_ANSWER = """\
inputs = tokenizer("Where was Ada born?", "Ada was born in London.", return_tensors="pt")
output = model(**inputs.to(model.device))
start, end = output.start_logits.argmax(), output.end_logits.argmax()
print(tokenizer.decode(inputs["input_ids"][0, start : end + 1]))"""
_GENERATE = """\
inputs = {reader}({argument}"{prompt}", return_tensors="pt").to(model.device)
mask = inputs.get("attention_mask")
output = model.generate(inputs["input_ids"], attention_mask=mask, max_new_tokens=20)
print({reader}.decode(output[0], skip_special_tokens=True))"""
_PROMPTS = {
    CAUSAL: "The capital of France is",
    VISION_LANGUAGE: "The capital of France is",
    ENCODER_DECODER: "Translate to German: Good morning.",
}


def snippet(plan: Plan, location: str, source: Model, library: str) -> str:
    task, files = source.task, plan.side_files
    if task and has_tokenizer(files):
        pools = task is tasks.EMBEDDING and source.beside.modules
        if pools or task is tasks.RANKING or library == SENTENCE_TRANSFORMERS:
            return _sentence_transformers(plan, location, source)
    reads_text = task and task.reads in ("passages", "pairs")
    ready = has_tokenizer(files) if reads_text else has_processor(files)
    if task is tasks.VISION_LANGUAGE:
        # The pipeline takes a picture in a chat.
        ready = ready and any(name.startswith("chat_template") for name in files)
    if task in _CALLS and task and ready:
        return _pipeline(plan, location, task, source)
    return _model(plan, location, task)


def _sentence_transformers(plan: Plan, location: str, source: Model) -> str:
    name, call = "CrossEncoder", _PREDICT
    if source.task is tasks.EMBEDDING:
        prompts = source.beside.json("config_sentence_transformers.json").get("prompts")
        marks = isinstance(prompts, dict) and prompts.get("query")
        name, call = "SentenceTransformer", _ENCODE if marks else _ENCODE_ALIKE
    lines, options = [f"from sentence_transformers import {name}", "", repo_line(location)], ""
    if types.TYPES[plan.recipe.type].format == types.COMPRESSED:
        # It calls `forward` itself, and so skips the hook that unpacks at the first pass.
        lines.insert(1, "from transformers import CompressedTensorsConfig")
        lines.append('unpack = {"quantization_config": CompressedTensorsConfig(dequantize=True)}')
        options = ", model_kwargs=unpack"
    return "\n".join([*lines, f"model = {name}(repo{options}{_trust(plan)})", call])


def _pipeline(plan: Plan, location: str, task: Task, source: Model) -> str:
    call = _CALLS[task]
    if task is tasks.VISION_LANGUAGE and source.skeleton.model_type in _TILING:
        call = call.replace("answer = ", _NO_TILES).replace("=20)", "=20, processor_kwargs=whole)")
    imports = "import numpy\n" * call.startswith(_SOUND)
    imports += "from PIL import Image\n" * call.startswith(_PICTURE)
    return (
        f"{imports}from transformers import pipeline\n\n{repo_line(location)}\n"
        f'pipe = pipeline("{task.pipeline}", repo, device_map="auto"{_trust(plan)})\n{call}'
    )


def _model(plan: Plan, location: str, task: Task | None) -> str:
    processes, trust = has_processor(plan.side_files), _trust(plan)
    reader, auto = ("processor", "AutoProcessor") if processes else ("tokenizer", "AutoTokenizer")
    has_reader = processes or has_tokenizer(plan.side_files)
    lines = [
        f"from transformers import {', '.join(sorted([plan.loader, *[auto] * has_reader]))}",
        "",
        repo_line(location),
        f'model = {plan.loader}.from_pretrained(repo, device_map="auto"{trust})',
    ]
    if has_reader:
        lines.append(f"{reader} = {auto}.from_pretrained(repo{trust})")
    if plan.measures_text:
        argument = "text=" if processes else ""
        lines.append(_GENERATE.format(reader=reader, argument=argument, prompt=_PROMPTS[plan.kind]))
    elif task is tasks.ANSWERS and has_reader and not processes:
        lines.append(_ANSWER)
    return "\n".join(lines)


def repo_line(location: str) -> str:
    """A card's `./folder` is found from beside the folder and, under any name, from inside it."""
    text = json.dumps(location, ensure_ascii=False)
    if not location.startswith("./"):
        return f"repo = {text}"
    return f'import os\n\nrepo = {text} if os.path.isdir({text}) else "."'


def _trust(plan: Plan) -> str:
    return ", trust_remote_code=True" if plan.recipe.trust_remote_code else ""
