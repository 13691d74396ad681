"""A job outlives its page. The Hub holds each job at the moment that a test is about."""

import itertools
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from support.app import App, wait_for
from support.browser import beside, button, field, planned, press, reopen, shown, visit

QUICK = "?repo_id=acme/tiny&quant_type=none&measure=no&new_repo_id=b2"
TITLES = {
    "waiting": "number 1 in the queue",
    "working": re.compile("Downloading|Writing"),
    "uploading": re.compile("Publishing|Finishing"),
}
MATRIX = [
    pytest.param(*case, marks=[] if case == ("reload", "waiting") else pytest.mark.slow)
    for case in itertools.product(("reload", "close", "cancel"), TITLES)
]


def _has_result(page, user):
    expect(shown(page, ".result a")).to_have_attribute("href", re.compile(f"/{user.name}/b2$"))
    expect(page.locator(".problem")).to_have_count(0)
    expect(button(page, "Quantize")).to_be_enabled()


def _ask_again(page, token):
    """Waits for this press's own ending, since the last one's is still on the page."""
    jobs = page.locator(".recent li").count()
    press(page, token)
    expect(page.locator(".recent li")).to_have_count(jobs + 1)
    expect(shown(page, ".notes")).to_contain_text("Done")


@pytest.mark.parametrize(("action", "moment"), MATRIX)
def test_two_visitors_each_keep_their_own_job(
    action, moment, browser, hosted_app, shared_hub, new_user, stalled
):
    ann, bob = new_user(), new_user()
    with (
        visit(browser, hosted_app.url + QUICK) as own,
        visit(browser, hosted_app.url + QUICK) as his,
    ):
        first, second = ((his, bob), (own, ann))[:: 1 if moment == "waiting" else -1]
        with stalled(first[1], "uploading" if moment == "waiting" else moment) as arrived:
            press(first[0], first[1].token)
            arrived()
            press(second[0], second[1].token)
            expect(shown(second[0], ".work")).to_contain_text(
                re.compile(r"number 1 in the queue\s*starts in about \d+ s")
            )
            if action == "cancel":
                button(own, "Cancel").click()
                expect(shown(own, ".notes")).to_have_text("Cancelled. Nothing was published.")
            else:
                own = reopen(own, hosted_app.url) if action == "close" else (own.reload(), own)[1]
                expect(shown(own, ".work b")).to_contain_text(TITLES[moment])
                expect(field(own, "New repo id")).to_have_value("b2")
                expect(button(own, "Quantize")).to_be_disabled()
        _has_result(his, bob)
        if action == "cancel":
            assert shared_hub.repo(f"{ann.name}/b2") is None
        else:
            _has_result(own, ann)
            assert len(shared_hub.commits(f"{ann.name}/b2")) == 1
        for page, stranger in ((own, bob), (his, ann)):
            expect(page.locator(".recent li")).to_have_count(1)
            assert f"{stranger.name}/" not in page.content()
    assert hosted_app.work_folders() == hosted_app.holders_of(ann.token) == []


def test_a_reload_or_another_spelling_rejoins_and_a_bad_token_does_not_wait(
    browser, hosted_app, shared_hub, user, stalled
):
    with visit(browser, hosted_app.url + QUICK) as page, visit(browser, hosted_app.url) as other:
        with stalled(user, "uploading") as arrived:
            press(page, user.token)
            arrived()
            page.goto(hosted_app.url)
            expect(field(page, "Model")).to_have_value("acme/tiny")
            expect(field(page, "Hugging Face token")).to_have_value("")
            expect(shown(page, ".work")).to_be_visible()
            spelled = f"?repo_id=https://huggingface.co/acme/tiny&new_repo_id={user.name}/b2"
            other.goto(f"{hosted_app.url}{spelled}&quant_type=none&measure=no")
            press(other, "hf_" + "x" * 34)
            expect(beside(other, "Hugging Face token")).to_contain_text("does not accept the token")
            expect(button(other, "Quantize")).to_be_enabled()
            press(other, shared_hub.add_user(user.name))
            expect(other.locator(".problem")).to_have_count(0)
            expect(shown(other, ".work b")).to_contain_text(TITLES["uploading"])
        _has_result(page, user)
        _has_result(other, user)
    assert len(shared_hub.commits(f"{user.name}/b2")) == 1


def test_asking_again_gives_the_result_only_while_it_is_still_there(
    browser, hosted_app, shared_hub, user, stalled
):
    repo = f"{user.name}/b2"
    with visit(browser, hosted_app.url + QUICK) as page:
        with stalled(user, "committing") as arrived:
            press(page, user.token)
            arrived()
            page.close()
        wait_for(lambda: not hosted_app.work_folders())
        page = reopen(page, hosted_app.url)
        _has_result(page, user)
        _ask_again(page, user.token)
        _has_result(page, user)
        assert len(shared_hub.commits(repo)) == 1

        shared_hub.add_repo(repo, {"model.safetensors": b"someone else's"})
        field(page, "Model").press("Enter")
        expect(planned(page)).to_contain_text("would be refused")
        advice = "is not empty. Change “New repo id”, or switch on “Overwrite”."
        expect(beside(page, "Overwrite")).to_contain_text(advice)
        button(page, "Quantize").click()
        expect(page.locator(".errors .problem")).to_contain_text("already exists")
        expect(shown(page, ".result")).to_contain_text(repo)

        del shared_hub.store.repos["model", repo]
        with stalled(user, "uploading") as arrived:
            press(page, user.token)
            arrived()
            page.context.set_offline(True)
            expect(shown(page, ".notes")).to_contain_text("connection is lost")
        wait_for(lambda: not hosted_app.work_folders())
        page.context.set_offline(False)
        _has_result(page, user)
        assert "config.json" in shared_hub.files(repo)


def test_a_cancel_leaves_no_repo_and_one_that_comes_too_late_says_so(
    browser, hosted_app, shared_hub, user, stalled
):
    repo = f"{user.name}/b2"
    with visit(browser, hosted_app.url + QUICK) as page:
        field(page, "Private").uncheck()
        with stalled(user, "uploading") as arrived:
            press(page, user.token)
            arrived()
            assert not shared_hub.repo(repo).private
            button(page, "Cancel").press("Enter")
            expect(shown(page, ".notes")).to_contain_text("Cancelled")
            expect(shown(page, ".job")).to_be_focused()
            assert shared_hub.repo(repo) is None
        field(page, "Private").check()
        with stalled(user, "committing") as arrived:
            press(page, user.token)
            arrived()
            expect(shown(page, ".work")).to_contain_text("committing")
            button(page, "Cancel").click()
            expect(shown(page, ".notes")).to_contain_text("too late to cancel")
        _has_result(page, user)
        assert shared_hub.repo(repo).private
        shared_hub.add_repo(f"{user.name}/open")
        field(page, "New repo id").fill("open")
        page.keyboard.press("Enter")
        expect(beside(page, "Private")).to_contain_text("“New repo id”, or switch off “Private”.")


@pytest.mark.slow
def test_a_page_says_when_the_app_restarted_and_its_job_resumes(
    browser, shared_hub, user, stalled, tmp_path
):
    with App(shared_hub, tmp_path) as app, visit(browser, app.url + QUICK) as page:
        with stalled(user) as arrived:
            press(page, user.token)
            arrived()
            expect(shown(page, ".work")).to_contain_text("Publishing")
            app.__exit__()
        expect(shown(page, ".notes")).to_contain_text("connection is lost")
        with App(shared_hub, tmp_path, GRADIO_SERVER_PORT=str(urlsplit(app.url).port)):
            expect(shown(page, ".notes")).to_contain_text("The app restarted")
            press(page, user.token)
            _has_result(page, user)
            expect(shown(page, ".notes")).to_contain_text("Resuming")
