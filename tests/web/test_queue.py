"""Several jobs at once, and jobs that end early."""

import pytest
from gradio_client.exceptions import AppError

from bitkiln.records.errors import BitkilnError
from bitkiln_ui.jobs.job import Job
from bitkiln_ui.jobs.lane import Lane
from bitkiln_ui.jobs.messages import Order
from support.app import wait_for
from support.app_crowd import crowd, faults

QUICK = {"quant_type": "none", "measure": False, "api_name": "/quantize"}


@pytest.fixture(scope="module")
def client(hosted_app):
    return hosted_app.client()


def _at_place(job, place):
    return wait_for(lambda: job.outputs() and job.outputs()[-1].get("place") == place)


def test_the_queue_shows_places_is_bounded_and_lets_plans_pass(client, hosted_app, user, stalled):
    def submit(name):
        # A client's cancel() ends the streams of all its calls to that endpoint.
        return hosted_app.client().submit("acme/tiny", token=user.token, new_repo_id=name, **QUICK)

    with stalled(user) as arrived:
        running = submit("running")
        arrived()
        _at_place(second := submit("second"), 1)
        _at_place(third := submit("third"), 2)
        with pytest.raises(AppError, match="queue is full"):
            submit("fourth").result()
        assert client.predict("acme/tiny", api_name="/plan")["parameters"]
        second.cancel()
        _at_place(third, 1)
    assert running.result()["url"].endswith("/running")
    assert third.result()["url"].endswith("/third")


def test_cancel_frees_the_process_and_the_folder(client, hosted_app, shared_hub, user, stalled):
    with stalled(user) as arrived:
        job = client.submit("acme/tiny", token=user.token, **QUICK)
        arrived()
        wait_for(job.outputs)
        assert hosted_app.job_processes() and hosted_app.work_folders()
        job.cancel()
        wait_for(lambda: not hosted_app.job_processes() and not hosted_app.work_folders())
    assert shared_hub.repo(f"{user.name}/tiny-dense") is None


def test_a_killed_job_ends_alone_and_resumes_and_its_empty_repo_binds_nothing(
    client, hosted_app, shared_hub, user, stalled
):
    with stalled(user) as arrived:
        job = client.submit("acme/tiny", token=user.token, private=False, **QUICK)
        arrived()
        _at_place(
            other := client.submit("acme/tiny", token=user.token, new_repo_id="b", **QUICK), 1
        )
        (process,) = hosted_app.job_processes()
        process.kill()
        with pytest.raises(AppError, match="was killed"):
            job.result()
    assert other.result()["url"]
    *progress, report = client.submit("acme/tiny", token=user.token, **QUICK)
    assert "Resuming" in progress[-1]["notices"][0]
    assert report["private"] and shared_hub.repo(f"{user.name}/tiny-dense").private


def test_visitors_take_turns_and_a_first_job_is_not_shut_out():
    lane, started = Lane(at_once=1, most_waiting=3, seconds=1), []

    def add(name):
        lane.add(job := Job(Order(print), visitor=name))
        return job

    add("ann")
    lane.start_next()
    for _ in range(3):
        add("ann")
    with pytest.raises(BitkilnError, match="queue is full"):
        add("ann")
    assert lane.wait_of(add("bob")) == lane.running[0].seconds_left
    # However many newcomers follow, Ann's jobs still get their turns.
    for newcomer in "cdef":
        lane.running.clear()
        started.append(lane.start_next().visitor)
        add(newcomer)
    assert started == ["bob", "ann", "c", "d"]
    assert lane.waiting[0].visitor == "ann"


def test_visitors_with_private_models_each_get_their_own(hosted_app, shared_hub, tmp_path):
    visitors = crowd(hosted_app, shared_hub, tmp_path, 3)
    assert faults(hosted_app, shared_hub, visitors) == []
