"""The page in a real browser."""

import json
import re

from playwright.sync_api import expect

from support import pipelines
from support.app import wait_for
from support.app_outputs import check_stock_nf4
from support.browser import button, choose_type, field, shown, visit

QUICK = "?repo_id=acme/tiny&quant_type=none"


def _start(page, token):
    expect(field(page, "Model")).to_have_value("acme/tiny")
    field(page, "Hugging Face token").fill(token)
    button(page, "Quantize").click()


def test_the_form_makes_a_repo_that_transformers_loads(
    browser, hosted_app, shared_hub, user, short_text, tmp_path
):
    repo = f"{user.name}/tiny-nf4"
    with visit(browser, hosted_app.url) as page:
        field(page, "Model").fill("acme/tiny")
        button(page, "Quantize").click()
        expect(shown(page, "[role=alert]")).to_contain_text("write token")
        expect(page.get_by_role("radio", name=re.compile(r"Best, about \d+ s"))).to_be_checked()
        expect(shown(page, "[role=alert]")).to_be_visible()
        shown(page, "text=More options").click()
        shown(page, ".upload").locator("input[type=file]").set_input_files(short_text)
        expect(shown(page, ".upload .file-preview")).to_be_visible()
        _start(page, user.token)
        for place in (".result a", ".made a"):
            expect(shown(page, place)).to_have_attribute("href", f"{shared_hub.url}/{repo}")
        expect(shown(page, ".result")).to_contain_text(re.compile("smaller.*KL", re.DOTALL))
        expect(shown(page, "img.plot")).to_have_attribute("src", re.compile("^data:image/png"))
        expect(shown(page, "pre")).to_contain_text(repo)
        expect(page.locator(".problem")).to_have_count(0)
        link = page.get_by_role("link", name="A link to these settings").get_attribute("href")
        stored = page.evaluate("JSON.stringify([localStorage, sessionStorage, location.href])")
        assert user.token not in link + stored + json.dumps(page.context.storage_state())
    folder = shared_hub.export(repo, tmp_path)
    assert "short.txt" in (folder / "README.md").read_text()
    check_stock_nf4(folder, shared_hub.model)


def test_the_keyboard_alone_makes_a_local_folder(browser, own_app):
    with visit(browser, own_app.url + "?method=nearest&quant_type=fp4") as page:
        expect(field(page, "Quant type")).to_have_value(re.compile("^fp4"))
        _tab_to(page, field(page, "Model"))
        page.keyboard.type("acme/tiny")
        _tab_to(page, button(page, "Quantize"))
        page.keyboard.press("Enter")
        expect(shown(page, ".result")).to_contain_text("bitkiln-output/tiny-fp4")
    assert (own_app.folder / "bitkiln-output/tiny-fp4/config.json").exists()


def test_a_link_fills_the_form_and_only_what_applies_is_shown(browser, hosted_app):
    query = "?repo_id=acme/tiny&keep=down_proj&dtype=nonsense&token=abc&overwrite=true"
    with visit(browser, hosted_app.url + query) as page:
        expect(shown(page, ".plan")).to_contain_text("down_proj")
        expect(field(page, "Keep dense")).to_have_value("down_proj")
        expect(field(page, "Dtype")).to_have_value("auto")
        expect(field(page, "Hugging Face token")).to_have_value("")
        expect(field(page, "Overwrite")).not_to_be_checked()
        only_nf4 = [field(page, label) for label in ("Best", "Double quant", "Calibration dataset")]
        for control in only_nf4:
            expect(control).to_be_visible()
        field(page, "Quant type").click()
        expect(page.get_by_role("option", name=re.compile("^w4a16"))).to_be_visible()
        expect(page.get_by_role("option", name=re.compile("^q4_k_m"))).to_have_count(1)
        page.keyboard.press("Escape")
        field(page, "Model").click()
        choose_type(page, "int8")
        expect(shown(page, ".plan")).to_contain_text("int8")
        for control in only_nf4:
            expect(control).to_be_hidden()
        button(page, "flan-t5-small").click()
        expect(shown(page, "[role=alert]")).to_contain_text("google/flan-t5-small")


def test_a_diffusion_model_is_offered_the_gguf_types(browser, hosted_app, shared_hub, tmp_path):
    pipelines.save(tmp_path)
    shared_hub.add_repo("acme/flux", tmp_path)
    with visit(browser, hosted_app.url + "?repo_id=acme/flux") as page:
        expect(shown(page, ".plan")).to_contain_text("q8_0")
        expect(field(page, "Quant type")).to_have_value(re.compile("^q8_0"))
        expect(field(page, "Fast")).to_be_hidden()
        field(page, "Quant type").click()
        expect(page.get_by_role("option", name=re.compile("^q4_0"))).to_be_visible()
        expect(page.get_by_role("option", name=re.compile("^nf4"))).to_have_count(0)


def test_cancel_ends_the_job(browser, hosted_app, user, stalled):
    with stalled(user) as arrived, visit(browser, hosted_app.url + QUICK) as page:
        _start(page, user.token)
        expect(shown(page, ".work")).to_contain_text("Publishing")
        wait_for(arrived.is_set)
        button(page, "Cancel").click()
        expect(shown(page, ".note")).to_have_text("Cancelled.")
        expect(button(page, "Quantize")).to_be_enabled()
        assert hosted_app.work_folders() == []


def test_a_job_outlives_its_tab_and_the_same_request_gets_its_result(
    browser, hosted_app, shared_hub, user, stalled
):
    repo = f"{user.name}/tiny-none"
    with stalled(user) as arrived:
        with visit(browser, hosted_app.url + QUICK) as page:
            _start(page, user.token)
            expect(shown(page, ".work")).to_contain_text("Publishing")
            wait_for(arrived.is_set)
        client = hosted_app.client()
        client.predict("acme/tiny", api_name="/plan")
    wait_for(lambda: shared_hub.commits(repo))
    with visit(browser, hosted_app.url + QUICK) as page:
        _start(page, user.token)
        expect(shown(page, ".result")).to_contain_text(repo)
    assert len(shared_hub.commits(repo)) == 1


def test_the_other_tabs_work_with_a_token_typed_once(browser, hosted_app, shared_hub, user):
    quant, options = f"{user.name}/tiny-w4a16", {"quant_type": "w4a16", "measure": False}
    hosted_app.client().predict("acme/tiny", token=user.token, **options, api_name="/quantize")
    steps = [
        ("Inspect", {"Model to inspect": quant}, "compressed-tensors"),
        ("Compare", {"Original model": "acme/tiny", "Its quants": quant}, "Top-1"),
        ("Restore", {"Quantized model": quant}, f"{quant}-none"),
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
        for side in ("original", "quant"):
            expect(field(page, f"The {side} answers")).not_to_have_value("")


def test_text_from_a_repo_stays_text(browser, hosted_app, shared_hub):
    markup = "<img src=x id=planted>![x](/planted)"
    config = json.loads((shared_hub.model / "config.json").read_text())
    changes = {"odd-type": {"model_type": markup}, "odd-name": {"architectures": [markup]}}
    for name, change in changes.items():
        shared_hub.add_repo(f"acme/{name}", shared_hub.model)
        shared_hub.add_repo(f"acme/{name}", {"config.json": json.dumps(config | change)})
    with visit(browser, hosted_app.url + "?repo_id=acme/odd-type") as page:
        expect(shown(page, "[role=alert]")).to_contain_text("<img src=x")
        page.get_by_role("tab", name="Inspect").click()
        field(page, "Model to inspect").fill("acme/odd-name")
        page.keyboard.press("Enter")
        expect(shown(page, ".result")).to_contain_text("<img src=x")
        expect(page.locator("#planted, img[src*=planted]")).to_have_count(0)


def test_a_phone_needs_no_sideways_scroll_and_every_control_has_a_name(browser, hosted_app):
    width = 375
    with visit(browser, hosted_app.url + "?repo_id=acme/tiny&keep=up_proj", width, 740) as page:
        expect(shown(page, ".plan")).to_contain_text("up_proj")
        for tab in ("Quantize", "Inspect", "Compare", "Restore", "Try it"):
            page.get_by_role("tab", name=tab).click()
            expect(field(page, "Hugging Face token")).to_be_visible()
            tree = page.get_by_role("tabpanel").aria_snapshot()
            assert (
                re.findall(
                    r"- (?:textbox|combobox|radio|checkbox|spinbutton|button)\b(?! \")", tree
                )
                == []
            )
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def _tab_to(page, control):
    for _ in range(30):
        page.keyboard.press("Tab")
        if control.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"the Tab key never reaches {control}")


def test_more_types_are_planned_shared_and_made_in_one_job(browser, own_app):
    query = "?repo_id=acme/tiny&method=nearest&quant_type=q8_0,q4_0"
    with visit(browser, own_app.url + query) as page:
        expect(shown(page, ".plan table")).to_contain_text("q4_0")
        field(page, "More types").click()
        page.get_by_role("option", name="q5_0", exact=True).click()
        page.keyboard.press("Escape")
        link = page.get_by_role("link", name="A link to these settings")
        expect(link).to_have_attribute("href", re.compile("quant_type=q8_0,q4_0,q5_0"))
        button(page, "Quantize").click()
        expect(shown(page, ".result table")).to_contain_text("q5_0", timeout=180_000)
    assert len(list(own_app.folder.glob("bitkiln-output/tiny-GGUF/*.gguf"))) == 3
