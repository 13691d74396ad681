"""Whole visits: what the page says before the press, and where it leads afterwards."""

import re

from playwright.sync_api import expect

from support.browser import (
    beside,
    button,
    field,
    planned,
    press,
    serious_faults,
    shown,
    visit,
)

QUICK = "?repo_id=acme/tiny&method=nearest&measure=no"


def test_from_a_chosen_folder_to_the_other_tabs_on_a_phone(browser, own_app, tmp_path):
    out, url = tmp_path / "mine", f"{own_app.url}{QUICK}&quant_type=q8_0,q2_k&keep=down_proj"
    with visit(browser, url, 360, 740, permissions=["clipboard-read", "clipboard-write"]) as page:
        field(page, "Folder").fill(str(out))
        page.keyboard.press("Enter")
        expect(planned(page)).to_contain_text(f"Goes to: {out}")
        assert not re.search(r"--[a-z]", planned(page).text_content())
        expect(planned(page).get_by_text("What becomes of them")).to_be_hidden()
        start = button(page, "Quantize")
        assert shown(page, ".lead").bounding_box()["y"] < start.bounding_box()["y"]
        button(page, "Copy the link").click()
        expect(button(page, "Copied")).to_be_visible()
        link = page.evaluate("navigator.clipboard.readText()")
        assert "keep=down_proj" in link and str(out) not in link

        start.click()
        expect(shown(page, ".result")).to_contain_text("llama-completion")
        shown(page, ".result summary").click()
        expect(shown(page, ".result details")).to_contain_text("lms import")
        assert serious_faults(page) == []
        field(page, "Overwrite").check()
        expect(shown(page, ".hazard")).to_contain_text("will replace")
        field(page, "Overwrite").uncheck()

        button(page, "Inspect it").click()
        expect(field(page, "Model to inspect")).to_have_value(re.compile(f"^{out}/tiny-Q"))
        field(page, "Model to inspect").fill(str(out))
        page.keyboard.press("Enter")
        beside(page, "Model to inspect").get_by_role("button", name="tiny-Q2_K.gguf").click()
        shown(page, "button.primary").click()
        expect(shown(page, ".result")).to_contain_text("Q8_0")

        page.get_by_role("tab", name="Quantize").click()
        button(page, "Compare it").click()
        expect(field(page, "Original model")).to_have_value("acme/tiny")
        field(page, "Its quants").fill(str(out))
        shown(page, "button.primary").click()
        expect(shown(page, ".result").locator("tbody tr")).to_have_count(2)
        expect(shown(page, ".result td[data-name=Weights]")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert serious_faults(page) == []

        page.locator(".recent li", has_text="Quantize").get_by_role("button").click()
        expect(shown(page, ".result h2")).to_be_in_viewport()
        shown(page, "button[data-open='Try it']").click()
        expect(field(page, "Original (optional)")).to_have_value("acme/tiny")
        page.get_by_role("tab", name="Quantize").click()
        field(page, "Model").fill("acme/none")
        page.keyboard.press("Enter")
        expect(beside(page, "Model")).to_contain_text("was not found")
        expect(page.locator(".result, .note.good").locator("visible=true")).to_have_count(0)


def test_each_window_has_its_own_job_and_a_link_waits_for_none(
    browser, hosted_app, shared_hub, user, stalled
):
    with visit(browser, f"{hosted_app.url}{QUICK}&new_repo_id=one") as first:
        second = first.context.new_page()
        second.goto(f"{hosted_app.url}{QUICK}&new_repo_id=two")
        with stalled(user) as arrived:
            press(first, user.token)
            arrived()
            press(second, user.token)
            expect(shown(second, ".work")).to_contain_text("number 1 in the queue")
            expect(shown(second, ".work")).to_contain_text("taking longer than planned")
            expect(shown(first, ".work span")).to_have_count(0)
            first.goto(f"{hosted_app.url}?repo_id=acme/tiny&keep=up_proj")
            expect(field(first, "Keep dense")).to_have_value("up_proj")
            expect(button(first, "Quantize")).to_be_enabled()
        expect(shown(second, ".result a")).to_have_attribute("href", re.compile("/two$"))
        first.locator(".recent li", has_text="/one").get_by_role("button").click()
        expect(shown(first, ".result a")).to_have_attribute("href", re.compile("/one$"))


def test_a_private_model_its_retries_and_an_output_that_is_there(
    browser, hosted_app, shared_hub, user, tmp_path
):
    shared_hub.add_repo(secret := f"{user.name}/secret", shared_hub.model, private=True)
    url = f"{hosted_app.url}?repo_id={secret}&method=nearest&measure=no&quant_type=q8_0"
    with visit(browser, url, 360, 740) as page:
        field(page, "Hugging Face token").fill(user.token)
        field(page, "Private").uncheck()
        expect(shown(page, ".hazard")).to_contain_text("but the output is public")
        field(page, "Private").check()
        expect(page.locator(".hazard")).to_have_count(0)
        shared_hub.fail("POST", "/api/repos/create", status=503)
        button(page, "Quantize").click()
        expect(shown(page, ".notes")).to_contain_text(re.compile("Try 2 to create.*Done"))

        page.goto(hosted_app.url)
        expect(shown(page, ".result h2")).to_be_in_viewport()
        expect(planned(page)).to_contain_text("Your token was not kept")
        expect(page.locator(".problem")).to_have_count(0)

        shared_hub.add_repo(made := f"{secret}-GGUF", {"notes.txt": "mine"})
        field(page, "Hugging Face token").fill(user.token)
        page.keyboard.press("Enter")
        expect(planned(page)).to_contain_text(re.compile(f"there already.*-hf {made}:Q8_0", re.S))
        commits = len(shared_hub.commits(made))
        button(page, "Quantize").click()
        expect(shown(page, ".notes")).to_contain_text("an earlier job made the same output")
        assert len(shared_hub.commits(made)) == commits

        field(page, "Revision").fill("nowhere")
        page.keyboard.press("Enter")
        expect(beside(page, "Revision")).to_contain_text("has no revision")
        field(page, "Revision").fill("")
        (broken := tmp_path / "rows.jsonl").write_text("{not json")
        page.get_by_role("radio", name=re.compile("^quick")).check()
        shown(page, ".upload").locator("input[type=file]").set_input_files(broken)
        expect(shown(page, ".upload .problem")).to_contain_text("rows.jsonl")
