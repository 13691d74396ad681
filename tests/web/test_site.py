"""The rules that depend on where the app runs, and its parts that need no server."""

import multiprocessing
import os
import time
from functools import partial

import gradio as gr
import pytest

from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError
from bitkiln_ui.jobs import process
from bitkiln_ui.jobs.messages import Order, Outcome
from bitkiln_ui.jobs.queue import JobQueue
from bitkiln_ui.jobs.zerogpu import slice_seconds
from bitkiln_ui.web import uploads
from bitkiln_ui.web.forms import QuantizeForm, Visitor
from bitkiln_ui.web.page.wording import Labels
from bitkiln_ui.web.site import Site
from support import app_tasks
from support.app import wait_for


@pytest.mark.parametrize(
    ("host", "variables", "hosted"),
    [
        *[(host, {}, False) for host in ("127.0.0.1", "localhost", "[::1]")],
        *[(host, {}, True) for host in ("0.0.0.0", "::", "192.0.2.1", "localhost.test")],
        ("127.0.0.1", {"SPACE_ID": "a/b"}, True),
        ("127.0.0.1", {"BITKILN_HOSTED": "1"}, True),
    ],
)
def test_a_space_or_any_bind_but_loopback_is_hosted(monkeypatch, host, variables, hosted):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Site.bound_to(host).hosted is hosted


@pytest.mark.parametrize(
    ("site", "token", "push"),
    [
        (Site(hosted=False), "hf_owner", "owner/output"),
        (Site(hosted=True), None, ""),
        (Site(hosted=True, shares_token=True), "hf_owner", "owner/output"),
    ],
)
def test_the_owners_settings_serve_only_where_allowed(hub, monkeypatch, site, token, push):
    monkeypatch.setenv("HF_TOKEN", "hf_owner")
    monkeypatch.setenv("HF_OUTPUT_REPO", "owner/output")
    request = QuantizeForm("acme/tiny").request(Visitor(site))
    assert (request.access.token, request.access.hosted, request.push) == (token, site.hosted, push)


@pytest.mark.parametrize(
    ("fields", "chosen"),
    [
        ({}, None),
        ({"runtime": "transformers", "quant_type": "nf4"}, "nf4"),
        ({"runtime": "transformers", "fit": "8GB"}, None),
        ({"runtime": "transformers", "fit": "8GB", "quant_type": ["nf4"]}, "nf4"),
    ],
)
def test_the_api_chooses_the_type_only_when_none_is_given(fields, chosen):
    request = QuantizeForm("acme/tiny", **fields).request(Visitor(Site(hosted=True)))
    assert (None if request.goal.open_type else request.recipe.type) == chosen


def test_a_slice_asks_for_what_the_estimate_needs_up_to_the_limit(monkeypatch):
    monkeypatch.setenv("BITKILN_GPU_SLICE_SECONDS", "100")
    assert 1 < slice_seconds(1) < 30 < slice_seconds(30) < slice_seconds(3000) == 100


def test_a_command_in_an_error_keeps_its_options_and_the_advice_names_controls():
    error = BitkilnError(Use("method", "nearest"), ".\nbitkiln quantize '<b>' --method nearest")
    method = gr.Radio([("Fast", "nearest")], label="Method")
    shown = Labels({"method": method}).error_html(Outcome.of(error))
    assert "Set “Method” to Fast." in shown
    assert "&lt;b&gt;&#x27; --method nearest</pre>" in shown


def test_old_uploads_go_unless_a_job_waits_for_them(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    old, needed, fresh = paths = [tmp_path.resolve() / name for name in "abc"]
    for path in paths:
        path.touch()
    for path in (old, needed):
        os.utime(path, (0, time.time() - uploads.KEEP_SECONDS - 1))
    uploads.sweep_uploads({needed})
    assert set(tmp_path.resolve().iterdir()) == {needed, fresh}
    with pytest.raises(BitkilnError, match="Upload it again"):
        uploads.uploaded("text_file", {"path": str(old)})


def test_a_job_over_the_memory_limit_ends_alone(monkeypatch, work_root):
    monkeypatch.setenv("BITKILN_MAX_MEMORY_GB", "0.6")
    monkeypatch.setattr(process, "launcher", partial(multiprocessing.get_context, "spawn"))
    queue = JobQueue(hosted=True)
    greedy, modest = (queue.submit(Order(partial(app_tasks.hold, mb))) for mb in (800, 0))
    assert "ran out of memory" in wait_for(lambda: greedy.outcome).error
    assert wait_for(lambda: modest.outcome).value == 0
    assert list(work_root.iterdir()) == []
