"""What the real Hub does to a job: xet's errors, rate limits, card rules and visibility."""

import json
import time
from types import SimpleNamespace

import pytest
import yaml
from huggingface_hub import ModelCard, _commit_api, constants

import bitkiln
from bitkiln.records.access import Access
from bitkiln.records.errors import Interrupted
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.hub import calls, repo, waits
from bitkiln.storage.publish.hub import HubTarget
from bitkiln.storage.publish.metadata import CardCheck
from bitkiln_ui.views import report_view
from support.hub_jobs import SOURCE, TARGET


@pytest.fixture
def slept(monkeypatch):
    """The pauses of Hub calls, which take no time."""
    pauses = []
    for module in (calls, repo):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(**vars(time) | {"sleep": pauses.append})
        )
    return pauses


@pytest.fixture
def xet_upload(hub, tmp_path, monkeypatch):
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    (path := tmp_path / "model.safetensors").write_bytes(b"weights")
    access = Access(hub.add_user("alice"))
    target = HubTarget(TARGET, access, private=True)
    return lambda: target.upload(path, path.name)


@pytest.mark.parametrize("skip", [0, 1], ids=["our request", "xet's own request"])
@pytest.mark.parametrize(
    ("status", "words"), [(401, "token has expired"), (403, "token has write permission")]
)
def test_xet_refusing_the_token_is_named_at_once(hub, xet_upload, skip, status, words):
    fault = hub.fail("GET", "xet-write-token", status, skip=skip, times=None)
    with pytest.raises(Interrupted, match=words) as caught:
        xet_upload()
    assert "network" not in str(caught.value)
    assert fault.hits == 1


def test_a_xet_upload_sits_out_rate_limits(hub, xet_upload, slept, monkeypatch):
    limited = "Network error: Request error: HTTP status client error (429 Too Many Requests)"
    outcomes = [ConnectionError(limited), None]

    def upload_xet_files(**arguments):
        if error := outcomes.pop(0):
            raise error

    monkeypatch.setattr(_commit_api, "_upload_xet_files", upload_xet_files)
    hub.fail("GET", "xet-write-token", 429, retry_after=280)
    events = []
    with waits.waits_shown(events.append):
        assert xet_upload().size == len(b"weights")
    assert (slept, outcomes) == ([280, 75], [])
    assert ["rate limit" in event.message for event in events] == [True, True]


@pytest.mark.parametrize(
    "call",
    [("GET", "whoami", 0), ("GET", "^/lfs/", 2), ("POST", "/batch", 0), ("POST", "/commit/", 0)],
)
def test_a_job_sits_out_the_hubs_window_and_says_so(jobs, hub, model, slept, call):
    method, pattern, skip = call
    window = {"RateLimit": '"api";r=0;t=290'}
    hub.fail(method, pattern, 429, skip=skip, retry_after=None, headers=window)
    jobs.run(hosted=True)
    assert sum(slept) == pytest.approx(290, abs=1)
    assert jobs.notices.count("Waiting 5 min") == 1
    assert "rate limit" in jobs.notices
    assert jobs.weight_files() == model.files["nearest"]


def test_an_inspection_shows_its_wait_too(jobs, hub, slept):
    hub.fail("GET", "/tree/", 429, retry_after=290)
    assert bitkiln.inspect(SOURCE, on_event=jobs.events.append).parameters
    assert slept == [290] and "Waiting 5 min" in jobs.notices


def test_a_plan_that_cannot_show_a_wait_does_not_hang(jobs, hub, slept):
    hub.fail("GET", "/tree/", 429, retry_after=290)
    with pytest.raises(Interrupted, match="pause of 290 s"):
        bitkiln.plan(SOURCE)
    assert not slept


@pytest.mark.parametrize(
    ("found", "wanted"),
    [
        ({"license": "mit", "language": ["en", "no"]},) * 2,
        ({"license": "Apache 2.0"}, {"license": "apache-2.0"}),
        ({"license": "Acme (research)"}, {"license": "other", "license_name": "acme-research"}),
        ({"license": ["mit", "Own"]}, {"license": "other", "license_name": "mit-and-own"}),
        (
            {"license": "other", "license_name": "My Terms", "license_link": "see below"},
            {"license": "other", "license_name": "my-terms"},
        ),
        ({"language": ["en-US", "English", "zh_CN", "en"]}, {"language": ["en", "zh"]}),
        ({"language": "EN, fr"}, {"language": ["en", "fr"]}),
        ({"pipeline_tag": "Text Generation"}, {"pipeline_tag": "text-generation"}),
        ({"pipeline_tag": "chat", "license": "mit"}, {"license": "mit"}),
    ],
)
def test_rejected_metadata_is_repaired_or_dropped(hub, found, wanted):
    repaired, notes = CardCheck(None).repair(found)
    assert repaired == wanted
    assert len(notes) == sum(wanted.get(key) != value for key, value in found.items())


def test_a_long_list_of_bad_values_takes_few_requests(hub):
    found = {"language": [f"language{n}" for n in range(200)], "license": "mit"}
    assert CardCheck(None).repair(found)[0] == {"license": "mit"}
    assert len(hub.requests) < 70


def test_a_card_that_the_hub_would_reject_is_repaired_before_the_work(jobs, hub):
    header = yaml.safe_dump({"license": "Acme Research", "language": ["English", "fr"]})
    hub.add_repo(SOURCE, {"README.md": f"---\n{header}---\nTheir text.\n"})
    assert 'license "Acme Research"' in " ".join(bitkiln.plan(SOURCE, push=TARGET).notes)
    jobs.interrupt("plan", message="Acme Research")
    assert not hub.repo(TARGET)
    report = jobs.run()
    card = ModelCard.load(hub.files(TARGET)["README.md"])
    assert (card.data.license, card.data.license_name) == ("other", "acme-research")
    assert (card.data.language, card.data.base_model) == (["fr"], SOURCE)
    assert "Acme Research" in card.text
    assert sum("The Hub rejects" in note for note in report.notes) == 2


def test_public_over_a_private_repo_leaves_it_private_and_says_so(jobs, hub):
    hub.add_repo(TARGET, private=True)
    hub.repo(SOURCE).gated, hub.repo(SOURCE).accepted = True, {"alice"}
    plan = bitkiln.plan(SOURCE, push=TARGET, private=False, token=jobs.token)
    report = jobs.run(private=False)
    assert hub.repo(TARGET).private and report.private is True
    for said in (" ".join(plan.notes), jobs.notices, report_view(report)):
        assert "stays private" in said and "anyone can" not in said
    assert "private" not in json.loads(hub.files(TARGET)[REPORT_FILE].read_text())


@pytest.mark.parametrize("restriction", ["private", "gated"])
def test_a_restricted_source_is_made_public_only_with_a_warning(jobs, hub, model, restriction):
    hub.add_repo("alice/own", model.folder, **{restriction: True})
    options = {"push": TARGET, "token": jobs.token}
    assert "anyone can" not in " ".join(bitkiln.plan("alice/own", **options).notes)
    plan = bitkiln.plan("alice/own", private=False, **options)
    report = jobs.run("alice/own", private=False)
    assert not hub.repo(TARGET).private and report.private is False
    for said in (" ".join(plan.notes), jobs.notices, report_view(report)):
        assert "alice/own is private or gated" in said
    assert "(public)" in report_view(report)
    assert "gated" not in hub.files(TARGET)["README.md"].read_text()
