import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import bitkiln
from bitkiln import Recipe
from support import stock


def test_a_real_process_prints_one_object_or_one_message(tiny_folder, tmp_path):
    words = [
        sys.executable,
        "-m",
        "bitkiln_ui",
        "quantize",
        tiny_folder(),
        "--out",
        tmp_path / "o",
        "--json",
    ]
    done, again = (
        subprocess.run(words, capture_output=True, text=True, check=False) for _ in range(2)
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["path"]) == (0, str(tmp_path / "o"))
    assert report["files"] == sorted(path.name for path in (tmp_path / "o").iterdir())
    assert report["quality"]["kl"] > 0
    assert (again.returncode, again.stdout) == (2, "")
    (message,) = again.stderr.splitlines()
    assert "--overwrite" in message


def test_help_does_not_import_torch():
    check = "import sys, bitkiln_ui.cli; sys.exit(bool({'torch', 'gradio'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_every_recipe_option_reaches_the_plan(command, tiny_folder):
    options = "--type FP4 --dtype float16 --method best --keep down_proj --keep o_proj --requantize"
    options += " --no-double-quant --quant-storage fp16 --trust-remote-code --no-measure --json"
    status, out, _ = command("plan", tiny_folder(), *options.split())
    expected = Recipe(type="fp4", dtype="fp16", method="calibrated", keep="down_proj,o_proj")
    flags = {"requantize": True, "double_quant": False, "trust_remote_code": True}
    expected = replace(expected, quant_storage="fp16", **flags)
    assert (status, Recipe(**json.loads(out)["recipe"]), json.loads(out)["measure"]) == (
        0,
        expected,
        False,
    )


def test_a_repeated_type_adds_up(command, tiny_folder):
    plan = json.loads(
        command("plan", tiny_folder(), "--type", "q8_0", "--type", "nf4", "--json")[1]
    )
    assert [own["recipe"]["type"] for own in (plan, *plan["others"])] == ["q8_0", "nf4"]


def test_with_no_options_it_takes_a_type_that_works_and_the_pages_folder(
    command, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    report = json.loads(command("quantize", tiny_folder("mixtral"), "--no-measure", "--json")[1])
    assert report["path"] == str(tmp_path / "bitkiln-output/mixtral-w4a16")


def test_the_version(command):
    assert command("--version")[:2] == (0, f"bitkiln {bitkiln.__version__}\n")


def test_serving_without_gradio_says_how_to_install_it(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    status, _, err = command("serve")
    assert status == 2 and "pip install" in err and "[app]" in err


def test_each_command_prints_for_people(command, tiny_folder, tmp_path, few_windows):
    source, out = tiny_folder(), tmp_path / "out"
    assert "output head" in command("plan", source)[1]
    assert f"Saved to {out}" in command("quantize", source, "--out", out)[1]
    assert "bitsandbytes" in command("inspect", out, "--weights")[1]
    assert "Perplexity" in command("compare", source, out, "--plot", tmp_path / "p.svg")[1]
    assert (tmp_path / "p.svg").read_text().count("<svg") == 1
    answers = json.loads(
        command("generate", out, "Hi", "--original", source, "--max-new-tokens", 4, "--json")[1]
    )
    assert [answer["source"] for answer in answers["answers"]] == [str(source), str(out)]
    assert json.loads(command("inspect", out, "--json")[1])["head_bits_per_weight"] == 16


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--out o --dtype fp8", "--type fp8"),
        ("--out o --type nf5", "type cannot be 'nf5'"),
        ("--out o --device tpu", "device cannot be"),
        ("--out o --calibration a.txt --method nearest", "--method quick or calibrated"),
        ("--out o --calibration a.txt --method calibrated", "no file a.txt"),
        ("--out o --type int8 --quant-storage bf16", "applies to nf4 and fp4"),
    ],
)
def test_a_refusal_is_status_2_and_one_line(
    words, message, command, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, out, err = command("quantize", tiny_folder(), *words.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_a_result_past_the_limit_is_status_3(command, tiny_folder, tmp_path, few_windows):
    goal = ["--for", "ollama", "--type", "q4_0", "--method", "nearest", "--max-kl", "1e-3"]
    status, out, err = command("quantize", tiny_folder(), *goal, "--out", tmp_path / "out")
    assert (status, out, (tmp_path / "out").exists()) == (3, "", False)
    assert re.search(r"Use --type q\w+ .*probably pass. Or raise --max-kl", err)


def test_spellings_give_the_clean_recipe():
    assert Recipe(type=" NF4 ", dtype="bfloat16", method="Fast") == Recipe(dtype="bf16")
    assert Recipe(type="'w4a16'", dtype=torch.float16) == Recipe(type="w4a16", dtype="fp16")
    assert Recipe(type="default", revision=" ", keep="a, b") == Recipe(keep=("a", "b"))


def test_a_home_folder_and_quotes_in_paths(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").symlink_to(tiny_folder())
    bitkiln.quantize(' "~/model/" ', out="~/made/", measure=False)
    assert stock.load(tmp_path / "made").is_loaded_in_4bit


@pytest.mark.parametrize(
    "wrong",
    [
        {"type": 4},
        {"keep": 3},
        {"private": "no"},
        {"measure": 1},
        {"token": 5},
        {"requantize": "yes"},
        {"bits": 4},
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_by_name(wrong, tiny_folder, refusal):
    assert next(iter(wrong)) in refusal(tiny_folder(), **wrong)
