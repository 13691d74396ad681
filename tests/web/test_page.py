"""The page in a real browser: choosing, messages, and using it without a mouse or a desk."""

import json
import re

import pytest
from gguf import GGUFReader
from playwright.sync_api import expect

from support import llama_cpp, pipelines, stock
from support.browser import (
    beside,
    button,
    field,
    option,
    planned,
    press,
    serious_faults,
    shown,
    unfold,
    visit,
)

TYPE_LIST = "Choose the type and method yourself"
PLACES = {
    "Ollama": ("tiny-GGUF", "q8_0", "ollama run hf.co/{}:Q8_0"),
    "A Mac": ("tiny-mlx8", "mlx8", "mlx_lm.generate --model {} "),
    "vLLM": ("tiny-w8a16", "w8a16", "vllm serve {}"),
    "transformers": ("tiny-int8", "int8", 'repo = "{}"'),
    "diffusers": ("flux-GGUF", "q8_0", "{}"),
    "LM Studio": ("tiny-GGUF", "q8_0", "hf download {} "),
    "llama.cpp": ("tiny-GGUF", "q8_0", " -hf {}:Q8_0"),
    "SGLang": ("tiny-w8a16", "w8a16", "sglang.launch_server --model-path {}"),
}


@pytest.mark.parametrize(
    "places",
    [
        ("Ollama", "transformers"),
        pytest.param(("LM Studio", "A Mac", "vLLM", "diffusers"), marks=pytest.mark.slow),
        pytest.param(("llama.cpp", "SGLang"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_a_newcomer_names_a_runtime_and_gets_the_files_and_the_line_that_runs_them(
    places, browser, hosted_app, shared_hub, user, tmp_path
):
    with visit(browser, hosted_app.url) as page:
        field(page, "Hugging Face token").fill(user.token)
        for place in places:
            name, kind, line = PLACES[place]
            if place == "diffusers":
                shared_hub.add_repo("acme/flux", pipelines.save(tmp_path / "flux"))
            option(page, place).check()
            expect(option(page, place)).not_to_have_css("background-color", "rgb(255, 255, 255)")
            field(page, "Memory there").fill("8 GB")
            field(page, "Model").fill(f"acme/{name.partition('-')[0]}")
            button(page, "Quantize").click()
            repo = f"{user.name}/{name}"
            expect(shown(page, ".result pre")).to_contain_text(line.format(repo))
            expect(shown(page, ".result a")).to_have_attribute("href", f"{shared_hub.url}/{repo}")
            expect(planned(page)).to_contain_text(f"{kind} is the largest usual type")
            files = shared_hub.files(repo)
            assert json.loads(files["bitkiln-report.json"].read_text())["recipe"]["type"] == kind
            if kind == "q8_0":
                (weights,) = (path for name, path in files.items() if name.endswith(".gguf"))
                assert "Q8_0" in {t.tensor_type.name for t in GGUFReader(weights).tensors}
        expect(page.locator(".recent li a")).to_have_count(len(places))
        expect(page.locator(".problem")).to_have_count(0)
        link = page.get_by_role("link", name="A link to these settings").get_attribute("href")
        stored = page.evaluate("JSON.stringify([localStorage, sessionStorage, location.href])")
        assert user.token not in link + stored + json.dumps(page.context.storage_state())
    made = shared_hub.export(f"{user.name}/tiny-GGUF", tmp_path / "made")
    assert llama_cpp.distance(made, stock.load_fp32(shared_hub.model)) < 0.05


def test_a_dark_phone_and_a_keyboard_are_enough(browser, own_app):
    """Also the advice on a folder that exists, which only the owner's own app can meet."""
    (folder := own_app.folder / "bitkiln-output/tiny-GGUF").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    with visit(browser, own_app.url + "?__theme=dark", 360, 740) as page:
        keys = page.keyboard
        _tab_to(page, field(page, "Model"))
        keys.type("acme/tiny")
        _tab_to(page, option(page, "Ollama"))
        keys.press("Space")
        expect(option(page, "Ollama")).to_be_checked()
        problem = beside(page, "Overwrite")
        expect(problem).to_contain_text("Change “Folder”, or switch on “Overwrite”.")
        expect(problem).to_be_in_viewport()
        _tab_to(page, page.get_by_role("button", name=TYPE_LIST))
        keys.press("Enter")
        _tab_to(page, option(page, "nearest"))
        keys.press("Space")
        _tab_to(page, button(page, "Quantize"))
        expect(page.get_by_role("listbox")).to_have_count(0)
        page.evaluate("scrollTo(0, 0)")
        keys.press("Enter")
        expect(page.locator(".errors .problem")).to_be_attached()
        expect(problem).to_be_in_viewport()
        assert serious_faults(page) == []
        _tab_to(page, field(page, "Overwrite"))
        keys.press("Space")
        _tab_to(page, option(page, "no"))
        keys.press("Space")
        _tab_to(page, button(page, "Quantize"), "Shift+Tab")
        keys.press("Enter")
        expect(button(page, "Quantize")).to_be_disabled()
        expect(shown(page, ".job")).to_be_focused()
        expect(shown(page, "[aria-live] .result")).to_contain_text("ollama create")
        expect(field(page, "Overwrite")).not_to_be_checked()
        expect(shown(page, ".result h2")).to_be_in_viewport()
        expect(shown(page, ".job")).to_be_focused()
        assert page.evaluate("document.body.classList.contains('dark')")
        assert serious_faults(page) == []
        # Colours on their way from one theme to the other have no contrast.
        page.add_style_tag(content="* { transition: none !important }")
        page.evaluate("document.body.classList.remove('dark')")
        for tab in ("Quantize", "Inspect", "Compare", "Restore", "Try it"):
            page.get_by_role("tab", name=tab).press("Enter")
            expect(shown(page, "button.primary")).to_have_text(tab.replace("Try it", "Answer"))
            assert serious_faults(page) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert len(list(folder.glob("*Q4_K_M.gguf"))) == 1


def test_no_choice_is_overridden_and_a_link_keeps_them_all(
    browser, own_app, shared_hub, user, stalled
):
    query = "?repo_id=acme/tiny&keep=down_proj&dtype=nonsense&token=abc&overwrite=true"
    with visit(browser, own_app.url + query) as page:
        expect(planned(page)).to_contain_text(re.compile("nf4 is the usual.*method is calibrated"))
        expect(field(page, "Keep dense")).to_have_value("down_proj")
        expect(field(page, "Hugging Face token")).to_have_value("")
        expect(field(page, "Overwrite")).not_to_be_checked()
        unfold(page, TYPE_LIST)
        with stalled(user, "planning") as arrived:
            field(page, "Hugging Face token").fill(user.token)
            option(page, "vLLM").check()
            arrived()
            expect(shown(page, ".plan")).to_have_attribute("aria-busy", "true")
            sign = "plan => getComputedStyle(plan, '::before').content"
            assert "Planning" in shown(page, ".plan").evaluate(sign)
            option(page, "nearest").check()
        expect(planned(page)).to_contain_text(
            re.compile("w4a16 is the usual.*Method: nearest", re.S)
        )
        expect(option(page, "nearest")).to_be_checked()
        expect(field(page, "q4_k_m")).to_be_hidden()
        field(page, "fp8").check()
        option(page, "Ollama").check()
        expect(beside(page, "fp8")).to_contain_text("Ollama does not load fp8. Clear “Quant type”")
        expect(field(page, "fp8")).to_be_checked()
        for kind in ("fp8", "q8_0", "q4_0"):
            field(page, kind).click()
        option(page, "no").check()
        link = planned(page).get_by_role("link", name="A link to these settings")
        expect(link).to_have_attribute("href", re.compile("q8_0,q4_0.*measure=no"))
        expect(page.locator(".problem")).to_have_count(0)
        page.goto(link.get_attribute("href"))
        for label in ("Ollama", "nearest", "no"):
            expect(option(page, label)).to_be_checked()
        press(page, user.token)
        expect(shown(page, ".result table")).to_contain_text(
            re.compile("q4_0.*nearest.*not meas", re.S)
        )
    assert sum(name.endswith(".gguf") for name in shared_hub.files(f"{user.name}/tiny-GGUF")) == 2


def test_a_job_does_what_its_plan_showed_and_a_gate_keeps_its_work(
    browser, hosted_app, shared_hub, user, short_text
):
    client = hosted_app.client()
    first, second = (client.predict("acme/tiny", api_name="/plan")["cpu"] for _ in range(2))
    assert first == second
    with visit(browser, hosted_app.url + "?repo_id=acme/tiny&max_kl=1e-9") as page:
        shown(page, ".upload").locator("input[type=file]").set_input_files(short_text)
        expect(planned(page)).to_contain_text(re.compile("calibrated.*will be measured", re.S))
        press(page, user.token)
        expect(beside(page, "Highest KL")).to_contain_text("Or raise “Highest KL”")
        assert shared_hub.repo(repo := f"{user.name}/tiny-nf4") is None
        field(page, "Highest KL").fill("")
        expect(page.locator(".problem")).to_have_count(0)
        button(page, "Quantize").click()
        expect(shown(page, ".result")).to_contain_text("Mean KL")
        expect(shown(page, ".notes")).to_contain_text("Resuming")
        expect(shown(page, "img.plot")).to_have_attribute("src", re.compile("^data:image/png"))
    assert "short.txt" not in shared_hub.files(repo)["README.md"].read_text()


def test_the_other_tabs_work_with_a_token_typed_once(browser, hosted_app, shared_hub, user):
    quant, options = f"{user.name}/tiny-w4a16", {"quant_type": "w4a16", "measure": False}
    hosted_app.client().predict("acme/tiny", token=user.token, **options, api_name="/quantize")
    steps = [
        ("Inspect", {"Model to inspect": quant}, "compressed-tensors"),
        ("Compare", {"Original model": "acme/tiny", "Its quants": quant}, "Top-1"),
        ("Restore", {"Quantized model": quant}, f"{quant}-dense"),
    ]
    with visit(browser, hosted_app.url) as page:
        field(page, "Hugging Face token").fill(user.token)
        for tab, typed, expected in steps:
            page.get_by_role("tab", name=tab).click()
            for label, text in typed.items():
                field(page, label).fill(text)
            button(page, tab).locator("visible=true").last.click()
            expect(shown(page, ".result")).to_contain_text(expected)
            if tab == "Compare":
                expect(shown(page, "img.plot")).to_have_attribute("alt", re.compile("KL"))
        page.get_by_role("tab", name="Try it").click()
        field(page, "Original (optional)").fill("acme/tiny")
        page.get_by_label("Quant", exact=True).fill(quant)
        button(page, "Answer").click()
        expect(shown(page, ".work")).to_be_visible()
        page.reload()
        for side in ("original", "quant"):
            expect(field(page, f"The {side} answers")).not_to_have_value("")


def test_a_message_stands_beside_its_control_and_goes_with_its_cause(browser, hosted_app):
    mistakes = [
        ("Inspect", "Model to inspect", "acme/none", "was not found"),
        ("Compare", "Original model", "", "“Original model” is empty"),
        ("Compare", "Its quants", "", "one quant as “Its quants”"),
        ("Compare", "Its quants", "acme/none", "was not found"),
        ("Try it", "Quant", "acme/none", "was not found"),
        ("Try it", "Original (optional)", "acme/none", "was not found"),
        ("Try it", "Longest answer", "0", "“Longest answer” must be"),
    ]
    with visit(browser, hosted_app.url + "?repo_id=acme/tiny&fit=8GB") as page:
        expect(beside(page, "Where it will run")).to_contain_text("with “Where it will run”")
        option(page, "Ollama").check()
        expect(planned(page)).to_contain_text("q8_0")
        button(page, "Quantize").click()
        expect(beside(page, "Hugging Face token")).to_contain_text("Paste a write token")
        button(page, "whisper-tiny").click()
        expect(beside(page, "Hugging Face token")).to_have_count(0)
        expect(beside(page, "Model")).to_be_in_viewport()
        for tab, label, typed, message in mistakes:
            page.get_by_role("tab", name=tab).click()
            field(page, label).fill(typed)
            shown(page, "button.primary").click()
            expect(beside(page, label)).to_contain_text(message)
            field(page, label).fill("1" if typed == "0" else "acme/tiny")
            expect(page.locator(".problem").locator("visible=true")).to_have_count(0)


def test_text_from_a_repo_or_a_visitor_stays_text(browser, hosted_app, shared_hub):
    markup = "<img src=x id=planted>![x](/planted)${document.title='planted'}{{value}}"
    config = json.loads((shared_hub.model / "config.json").read_text())
    changes = {"odd-type": {"model_type": markup}, "odd-name": {"architectures": [markup]}}
    for name, change in changes.items():
        shared_hub.add_repo(f"acme/{name}", shared_hub.model)
        shared_hub.add_repo(f"acme/{name}", {"config.json": json.dumps(config | change)})
    with visit(browser, hosted_app.url + "?repo_id=acme/odd-type") as page:
        expect(beside(page, "Model")).to_contain_text("<img src=x")
        page.get_by_role("tab", name="Inspect").click()
        field(page, "Model to inspect").fill("acme/odd-name")
        page.keyboard.press("Enter")
        expect(shown(page, ".result")).to_contain_text("<img src=x")
        field(page, "Model to inspect").fill(markup)
        page.keyboard.press("Enter")
        expect(shown(page, ".recent")).to_contain_text(markup)
        expect(page.locator("#planted, img[src*=planted]")).to_have_count(0)
        assert page.title() == "bitkiln"


def _tab_to(page, control, key="Tab"):
    expect(control).to_be_visible()
    for _ in range(60):
        page.keyboard.press(key)
        if control.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"{key} never reaches {control}")
