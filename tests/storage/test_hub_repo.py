"""Reading a Hub repo by range, over a link that misbehaves."""

import random
import threading
import traceback

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.storage.hub import calls
from bitkiln.storage.locate import open_repo

DATA = random.Random(0).randbytes(1_000_000)
WEIGHTS = "model.safetensors"


@pytest.fixture
def alice(hub):
    hub.add_repo("alice/tiny", {WEIGHTS: DATA, "a #1?.json": "{}"}, private=True, old_ids=["tiny"])
    return Access(hub.add_user("alice"))


@pytest.fixture
def repo(alice):
    return open_repo("alice/tiny", alice)


def test_reads_cost_only_their_bytes_and_only_once(hub, repo):
    for _ in range(2):
        assert repo.read(WEIGHTS, 1234, 5000) == DATA[1234:6234]
        assert repo.read("a #1?.json") == b"{}"
    assert [request.sent for request in hub.seen("GET", "^/lfs/")] == [5000]
    assert repo.files[WEIGHTS] == len(DATA)
    assert not hub.cache.exists()


def test_a_public_repo_opens_in_two_requests_and_lists_every_page(hub):
    hub.add_repo("acme/few", {"config.json": "{}"})
    open_repo("acme/few", Access())
    assert len(hub.seen("GET", "^/api/models/")) == 2
    hub.add_repo("acme/many", {f"{n}.txt": "x" for n in range(1100)})
    assert len(open_repo("acme/many", Access()).files) == 1101


def test_the_commit_stays_pinned(hub, repo):
    hub.add_repo("alice/tiny", {WEIGHTS: DATA[::-1]})
    assert repo.read(WEIGHTS) == DATA


def test_the_token_goes_to_the_hub_alone(hub, alice, repo):
    repo.read(WEIGHTS, 0, 10)
    assert [request.token for request in hub.seen("GET", "/resolve/")] == [alice.token]
    assert [request.token for request in hub.seen("GET", "^/lfs/")] == [None]


def test_neither_a_saved_login_nor_the_cache_gives_access(hub, alice, repo, monkeypatch):
    repo.local_path(WEIGHTS)
    monkeypatch.setenv("HF_TOKEN", alice.token)
    for access in (Access(), Access(hosted=True), Access(hub.add_user("bob"))):
        with pytest.raises(BitkilnError, match="not found"):
            open_repo("alice/tiny", access, repo.commit)


def test_a_server_without_ranges_is_not_read_to_its_end(hub):
    hub.add_repo("acme/big", {WEIGHTS: DATA * 30})
    hub.ranges, hub.down.rate = False, 20e6
    assert open_repo("acme/big", Access()).read(WEIGHTS, 300_000, 999) == DATA[300_000:300_999]
    assert hub.down.bytes < 15e6


def test_a_dropped_body_resumes_where_it_stopped(hub, repo):
    hub.fail("GET", "^/lfs/", drop="middle", times=7)
    assert repo.read(WEIGHTS) == DATA
    assert sum(request.sent for request in hub.seen("GET", "^/lfs/")) == len(DATA)


@pytest.mark.parametrize("claimed", ["bytes 20-29/1000000", "bytes 10-19/5", "bytes 0-19/*", "x"])
def test_other_bytes_than_were_asked_for_are_never_used(hub, repo, claimed):
    hub.fail("GET", "^/lfs/", headers={"Content-Range": claimed}, times=None)
    with pytest.raises(Interrupted, match="Could not download"):
        repo.read(WEIGHTS, 10, 10)


@pytest.mark.parametrize("fault", [{"status": 429}, {"status": 503}, {"drop": "before"}])
def test_passing_failures_are_retried_a_few_times(hub, alice, fault):
    for pattern in ("/tiny$", "/auth-check", "/resolve/", "^/lfs/"):
        hub.fail("GET", pattern, times=1, **fault)
    repo = open_repo("alice/tiny", alice)
    assert repo.read(WEIGHTS, 0, 9) == DATA[:9]
    assert [fault.hits for fault in hub.faults] == [1] * 4

    lasting = hub.fail("GET", "/resolve/", times=None, **fault)
    with pytest.raises(Interrupted, match="finished work is kept"):
        repo.read(WEIGHTS, 9, 9)
    assert lasting.hits == len(calls.PAUSES) + 1


def test_retry_after_is_honoured_within_a_bound(hub, alice, monkeypatch):
    pauses = []
    monkeypatch.setattr(calls.time, "sleep", pauses.append)
    hub.fail("GET", "/tree/", 429, retry_after=7)
    open_repo("alice/tiny", alice)
    hub.fail("GET", "/tree/", 429, retry_after=3600)
    with pytest.raises(Interrupted, match=r"rate limit.*3600 s"):
        open_repo("alice/tiny", alice)
    assert pauses == [7]


@pytest.mark.parametrize("call", ["/tiny$", "/auth-check", "/tree/", "/resolve/"])
def test_a_silent_server_is_given_up_on(hub, alice, monkeypatch, call):
    monkeypatch.setattr(calls, "SILENCE_SECONDS", 0.05)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0)
    over = threading.Event()
    hub.fail("GET", call, call=lambda request: over.wait(30), times=None)
    with pytest.raises(Interrupted, match="timed out"):
        open_repo("alice/tiny", alice).read(WEIGHTS)
    over.set()


def test_a_token_that_expires_midway_interrupts(hub, alice, repo):
    hub.expire(alice.token)
    for read in (repo.read, repo.local_path):
        with pytest.raises(Interrupted, match="expired"):
            read(WEIGHTS)


@pytest.mark.parametrize("status", [400, 403, 500])
def test_no_error_carries_the_token(hub, repo, alice, status):
    hub.fail("*", "/resolve/", status, message=f"Bad: {alice.token}", times=None)
    for read in (repo.read, repo.local_path):
        with pytest.raises(BitkilnError) as caught:
            read(WEIGHTS)
        assert isinstance(caught.value, Interrupted) == (status == 500)
        assert caught.value.__context__ is None
        assert alice.token not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("typed", ["alice/tiny", "tiny"])
def test_the_users_cache_serves_unless_hosted(hub, alice, typed):
    cached = hf_hub_download(typed, WEIGHTS, token=alice.token)
    hub.requests.clear()
    own = open_repo(typed, alice)
    assert (own.read(WEIGHTS), str(own.local_path(WEIGHTS))) == (DATA, cached)
    assert not hub.seen("*", "/resolve/")

    hosted = open_repo(typed, Access(alice.token, hosted=True))
    assert hosted.read(WEIGHTS) == DATA
    assert hub.seen("GET", "/resolve/")
    with pytest.raises(BitkilnError):
        hosted.local_path(WEIGHTS)


def test_a_cached_file_of_the_wrong_size_is_downloaded_again(repo):
    repo.local_path(WEIGHTS).write_bytes(b"short")
    assert repo.read(WEIGHTS) == repo.local_path(WEIGHTS).read_bytes() == DATA


@pytest.mark.parametrize("by_commit", [False, True])
def test_offline_uses_the_cached_snapshot(hub, alice, repo, monkeypatch, by_commit):
    snapshot_download("alice/tiny", token=alice.token, revision=repo.commit if by_commit else None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = open_repo("Alice/Tiny", Access())
    assert (offline.name, offline.commit, offline.files) == (repo.name, repo.commit, repo.files)
    assert offline.read(WEIGHTS) == DATA
    for source, access in (("alice/other", Access()), ("alice/tiny", Access(hosted=True))):
        with pytest.raises(BitkilnError, match="HF_HUB_OFFLINE"):
            open_repo(source, access)


def test_the_clients_own_retries_count_as_ours(hub, repo):
    fault = hub.fail("GET", "^/lfs/", 500, times=None)
    with pytest.raises(Interrupted, match="error 500"):
        repo.local_path(WEIGHTS)
    assert len(calls.PAUSES) < fault.hits <= 2 * (len(calls.PAUSES) + 1)
