"""Jobs through the real `spaces` package. The loopback scheduler's "GPU" is the CPU."""

import threading

import psutil
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from playwright.sync_api import expect
from safetensors.torch import load_file, save

from support.app import wait_for
from support.app_outputs import check_stock_nf4, weight_bytes
from support.browser import button, field, shown, visit
from support.scheduler import EXPIRED, GRANT, NO_QUOTA

PAYER = "e30.e30.visitor"


@pytest.fixture(scope="module")
def client(space):
    return space.client(headers={"x-ip-token": PAYER})


@pytest.fixture
def scheduler(space):
    space.scheduler.answers.clear()
    space.scheduler.calls[:] = [c for c in space.scheduler.calls if c.path == "/startup-report"]
    return space.scheduler


@pytest.fixture(scope="module")
def calibrated(client, short_text):
    options = {"method": "calibrated", "calibration_file": handle_file(short_text)}
    return lambda token: client.submit(
        "acme/tiny", token=token, measure=False, **options, api_name="/quantize"
    )


@pytest.fixture(scope="module")
def unbroken(calibrated, space, shared_hub):
    """The weights of a run that one process did from start to end."""
    space.scheduler.answers[:] = [NO_QUOTA]
    calibrated(shared_hub.add_user("steady")).result()
    return weight_bytes(shared_hub, "steady/tiny-nf4")


def _notices(job):
    *progress, report = job
    assert "url" in report
    return " ".join(progress[-1]["notices"])


def test_a_granted_job_runs_in_a_worker_on_the_callers_quota(
    client, scheduler, shared_hub, user, tmp_path
):
    assert _notices(client.submit("acme/tiny", token=user.token, api_name="/quantize")) == ""
    asked = scheduler.seen("/schedule")
    assert len(scheduler.seen("/startup-report")) == 1
    assert {call["token"] for call in asked} == {PAYER}
    assert [call["fail"] for call in scheduler.seen("/release")] == ["false"] * len(asked)
    check_stock_nf4(shared_hub.export(f"{user.name}/tiny-nf4", tmp_path), shared_hub.model)


def test_workers_are_forked_with_bitsandbytes_loaded(space):
    assert any("libbitsandbytes" in found.path for found in space.process.memory_maps())


def test_a_refused_job_says_so_and_runs_on_the_cpu(client, scheduler, shared_hub, user, tmp_path):
    scheduler.answers[:] = [NO_QUOTA]
    notices = _notices(client.submit("acme/tiny", token=user.token, api_name="/quantize"))
    assert "quota exceeded" in notices and "on the CPU" in notices
    assert scheduler.seen("/release") == []
    check_stock_nf4(shared_hub.export(f"{user.name}/tiny-nf4", tmp_path), shared_hub.model)


def test_slices_give_the_bytes_of_an_unbroken_run(
    calibrated, unbroken, scheduler, shared_hub, user
):
    assert _notices(calibrated(user.token)) == ""
    assert len(scheduler.seen("/schedule")) >= 3
    assert weight_bytes(shared_hub, f"{user.name}/tiny-nf4") == unbroken


@pytest.mark.parametrize("fault", ["quota exceeded", "Expired ZeroGPU proxy token", "task aborted"])
def test_a_fault_in_the_second_slice_changes_no_byte(
    calibrated, unbroken, space, scheduler, shared_hub, user, fault
):
    def kill_the_worker():
        worker = _worker(space)
        # Stopped, it is handed the slice and cannot finish it before it dies.
        worker.suspend()
        threading.Timer(1, worker.kill).start()
        return GRANT

    second = {"quota": NO_QUOTA, "Expired": EXPIRED, "task": kill_the_worker}[fault.split()[0]]
    scheduler.answers[:] = [GRANT, second]
    assert fault in _notices(calibrated(user.token))
    assert weight_bytes(shared_hub, f"{user.name}/tiny-nf4") == unbroken


def test_a_refusal_in_the_worker_keeps_its_message(client, scheduler, shared_hub, user):
    tensors, name = load_file(shared_hub.model / "model.safetensors"), "model.layers.1.mlp.up_proj"
    tensors[f"{name}.weight"][0, 0] = float("nan")
    shared_hub.add_repo("acme/broken", shared_hub.model)
    shared_hub.add_repo("acme/broken", {"model.safetensors": save(tensors, {"format": "pt"})})
    with pytest.raises(AppError, match=name):
        client.predict("acme/broken", token=user.token, method="calibrated", api_name="/quantize")
    assert scheduler.seen("/release")


def test_cancel_between_slices_asks_for_no_more(calibrated, space, scheduler, user):
    asked, cancelled = threading.Event(), threading.Event()
    scheduler.answers[:] = [GRANT, lambda: (asked.set(), cancelled.wait(60), GRANT)[-1]]
    job = calibrated(user.token)
    wait_for(lambda: asked.is_set() and job.outputs())
    job.cancel()
    cancelled.set()
    wait_for(lambda: not space.job_processes() and not space.work_folders())
    assert len(scheduler.seen("/schedule")) == len(scheduler.seen("/release")) == 2


def test_the_sign_in_token_serves_in_place_of_a_typed_one(space, shared_hub):
    client = space.client(oauth_token=shared_hub.owner_token)
    assert client.predict("owner/secret", api_name="/plan")["device"] == "cuda"


def test_the_page_brings_a_fresh_quota_token_to_each_slice(browser, space, scheduler, user):
    sent = []

    def stamp(route):
        sent.append(f"e30.e30.{len(sent)}")
        route.continue_(headers=route.request.headers | {"x-ip-token": sent[-1]})

    scheduler.answers[:] = [GRANT, GRANT, NO_QUOTA]
    with visit(browser, f"{space.url}?repo_id=acme/tiny") as page:
        page.route("**/queue/join*", stamp)
        expect(button(page, "Sign in with Hugging Face")).to_be_visible()
        expect(shown(page, ".plan")).to_contain_text("on a GPU")
        field(page, "Hugging Face token").fill(user.token)
        button(page, "Quantize").click()
        expect(shown(page, ".result")).to_contain_text(f"{user.name}/tiny-nf4")
        expect(shown(page, ".note")).to_contain_text("on the CPU")
        expect(shown(page, ".recent li")).to_have_count(1)
    assert len({call["token"] for call in scheduler.seen("/schedule")} & {*sent}) == 3


def _worker(space):
    """A fork of the server, and so the only child that has its command line."""
    command = space.process.cmdline()
    alive = (p for p in space.process.children() if p.status() != psutil.STATUS_ZOMBIE)
    return max((p for p in alive if p.cmdline() == command), key=psutil.Process.create_time)
