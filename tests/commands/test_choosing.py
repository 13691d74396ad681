"""Choosing from the runtime and the memory, the gate on KL, and the words of advice."""

import ast
import json
import pickle
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

import bitkiln
from bitkiln.records.advice import FLAGS, Option, Use
from bitkiln.records.goal import read_options
from bitkiln.records.serving import Serving
from bitkiln.runtimes import RUNTIMES, Load
from support import tiny

GIB = 2**30


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for llama.cpp's K types to differ."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    return tiny.save(tmp_path_factory.mktemp("wide"), **sizes)


def test_the_budget_is_the_most_that_fits():
    rng = random.Random(0)
    for _ in range(500):
        runtime = rng.choice(list(RUNTIMES.values()))
        load = Load(kv_cache=rng.randrange(GIB), context=4096, width=512, vocabulary=9999)
        serving = Serving(memory=rng.randrange(8 * GIB, 99 * GIB), gpus=rng.choice([1, 2, 8]))
        room, rest = runtime.room_for_weights(load, serving), (load, serving)
        assert runtime.memory(room, *rest).fits and not runtime.memory(room + 4, *rest).fits
        least = replace(serving, memory=runtime.least_device(room, *rest))
        assert runtime.memory(room, load, least).fits and least.memory <= serving.memory


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *[(text, 8 * 10**9) for text in ("8GB", " 8 gb ", "8", 8, 8.0, "8G", "8000MB", "'8GB'")],
        *[(text, 7.5 * GIB) for text in ("7.5GiB", "7,5 gib", "7680MiB")],
        *[
            (text, None)
            for text in ("lots", "-8GB", "0", "1,500MB", 8e9, "8Gb of RAM", "nan", True)
        ],
    ],
)
def test_memory_as_people_type_it(typed, size):
    if size:
        assert read_options(runtime="LM Studio", fit=typed, context="8k")[1].fit == size
    else:
        with pytest.raises(bitkiln.BitkilnError, match=r"^fit "):
            read_options(runtime="ollama", fit=typed)


@pytest.mark.parametrize("runtime", ["ollama", "vllm", "transformers"])
def test_the_best_type_that_fits_is_chosen_and_the_sum_adds_up(runtime, wide):
    ladder, context = RUNTIMES[runtime].ladder, 1024
    middle = bitkiln.plan(wide, type=ladder[min(len(ladder) // 2, 4)])
    config = json.loads((wide / "config.json").read_text())
    cache = 2 * 2 * context * config["num_key_value_heads"] * config["head_dim"] * 2
    memory = 8 * GIB
    # A runtime may keep a share of the memory, so the least that fits is approached step by step.
    for _ in range(10):
        asked = {"type": middle.recipe.type, "fit": memory / 1e9, "context": context}
        memory = bitkiln.plan(wide, runtime=runtime, **asked).choice.memory.needed + 100
    plan = bitkiln.plan(wide, runtime=runtime, fit=memory / 1e9, context=context, method="nearest")
    found = plan.choice.memory
    assert (found.weights, found.kv_cache) == (plan.output_bytes, cache)
    assert plan.recipe.type == middle.recipe.type
    assert found.needed == pytest.approx(memory - 100, abs=20)
    rows = plan.choice.candidates
    assert [row.fits for row in rows] == [row.output_bytes <= plan.output_bytes for row in rows]
    assert not rows[0].fits


def test_a_choice_that_was_made_is_kept_or_refused_and_never_changed(
    wide, refusal, auto_calibrates
):
    assert bitkiln.plan(wide, runtime="mlx").recipe == bitkiln.Recipe(
        type="mlx4", method="calibrated"
    )
    assert bitkiln.plan(wide, type="mlx", fit="16GB").recipe == bitkiln.Recipe(type="mlx8")
    own = {"type": "q2_k", "method": "nearest"}
    assert bitkiln.plan(wide, runtime="ollama", fit=80, **own).recipe == bitkiln.Recipe(**own)
    assert "Ollama does not load nf4" in refusal(wide, runtime="ollama", type="nf4")
    assert "--for" in refusal(wide, fit="8GB")
    assert "Not even iq2_xxs fits" in refusal(wide, runtime="ollama", fit="1GB")
    tight = (GIB + 1.1 * bitkiln.plan(wide, type="nf4").output_bytes + 2000) / 1e9
    assert "Use --type nf4, which does" in refusal(wide, type="int8", fit=tight, context=1)
    assert "shorter --context" in refusal(
        wide, runtime="transformers", fit=tight + 1e-3, context="99k"
    )


def test_a_model_that_a_runtime_cannot_take_is_sent_to_one_that_can(tiny_folder, refusal):
    assert "Use --for transformers." in refusal(tiny_folder("t5"), runtime="ollama").replace(
        "vllm, sglang or ", ""
    )
    assert "diffusers does not run" in refusal(tiny_folder(), runtime="diffusers")
    assert bitkiln.plan(tiny_folder("mixtral"), type="auto").recipe.type == "w4a16"


@pytest.mark.parametrize(
    ("name", "takes", "refuses"), [("mixtral", "w4a16", "nf4"), ("t5", "fp8", "w4a16")]
)
def test_a_plan_offers_only_types_that_can_be_planned(name, takes, refuses, tiny_folder, refusal):
    offered = bitkiln.plan(tiny_folder(name), type="none").types
    assert takes in offered and refuses not in offered
    assert refusal(tiny_folder(name), type=refuses)


def test_a_result_past_the_limit_is_held_back_with_its_work_and_good_advice(
    wide, hub, few_windows, work_root, tmp_path
):
    job = {"push": "gated", "token": hub.add_user("alice"), "type": "q3_k_m"}
    kl = bitkiln.quantize(wide, out=tmp_path / "a", type="q3_k_m", measure=True).quality.kl
    with pytest.raises(bitkiln.PastLimit) as past:
        bitkiln.quantize(wide, max_kl=kl / 5, **job)
    assert hub.repo("alice/gated") is None
    with pytest.raises(bitkiln.PastLimit, match=r'method="calibrated", with which q3_k_m would'):
        bitkiln.quantize(wide, max_kl=kl * 0.6, **job)
    with pytest.raises(bitkiln.PastLimit, match=r'method="quick", with which q3_k_m would'):
        bitkiln.quantize(wide, max_kl=kl * 0.8, **job)
    with pytest.raises(bitkiln.PastLimit, match="and a fit that has room for it"):
        bitkiln.quantize(wide, max_kl=kl / 5, fit="8GB", **job)
    events = []
    bitkiln.quantize(wide, max_kl=kl * 1.01, on_event=events.append, **job)
    assert any(name.endswith(".gguf") for name in hub.files("alice/gated"))
    assert not {event.stage for event in events} & {"quantize", "measure"}
    (advised,) = (part.value for part in past.value.message.parts if isinstance(part, Use))
    assert advised in ("q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
    assert bitkiln.quantize(wide, out=tmp_path / "b", type=advised, max_kl=kl / 5).path


def test_a_gate_that_cannot_be_applied_is_refused_in_the_plan(tiny_folder, refusal):
    assert "Add --measure" in refusal(tiny_folder(), max_kl=0.1, measure=False)
    assert "--max-kl cannot be" in refusal(tiny_folder(), max_kl=0)


def test_an_error_keeps_its_options_between_processes():
    error = bitkiln.BitkilnError("No. ", Use("private", False), " or ", Option("type", ("a", "b")))
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.about) == ('No. Pass private=False or type="a" or "b"', "private")
    assert FLAGS(copy.message) == "No. Add --public or --type a or b"


def test_no_message_spells_out_a_flag():
    """The page and Python would show it as it is."""
    names = "type|method|dtype|keep|adapter|overwrite|requantize|measure|calibration|out|push|for"
    found = []
    for path in Path(bitkiln.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        found += [
            f"{path.name}: {node.value}"
            for node in ast.walk(tree)
            if isinstance(node, ast.Constant) and id(node) not in docstrings
            if re.search(rf"\w[,.;]? --({names})\b", str(node.value))
        ]
    assert found == []
