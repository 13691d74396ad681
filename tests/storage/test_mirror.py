"""A job's downloads: what they cost in requests and disk, and what a worker finds."""

import random
import subprocess
import sys
import threading

import pytest

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.tensors import Span
from bitkiln.storage.locate import open_repo
from bitkiln.storage.mirror import requests
from bitkiln.storage.mirror.mirror import Mirror, bytes_to_fetch

DATA = random.Random(1).randbytes(2_000_000)
WEIGHTS = "model.safetensors"
WHOLE = [Span(WEIGHTS, 0, len(DATA))]


class Cancelled(Exception):
    pass


def ignore(count):
    pass


def cancel(count):
    raise Cancelled


def on_disk(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "mirror.json")
    return sum(path.stat().st_size for path in files)


def downloaded(hub):
    return sum(request.sent for request in hub.seen("GET", "^/lfs/"))


@pytest.fixture
def new_mirror(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "LARGEST_PIECE", 250_000)
    hub.add_repo("acme/tiny", {WEIGHTS: DATA, "sub/config.json": "{}", "empty": b""})

    def make(hosted=True, use_cache=False):
        upstream = open_repo("acme/tiny/sub", Access(hosted=hosted))
        return Mirror(tmp_path, upstream, use_cache=use_cache)

    return make


def test_a_worker_finds_what_was_read_or_fetched_and_no_more(hub, new_mirror, tmp_path):
    mirror = new_mirror()
    mirror.read("sub/config.json")
    worker = Mirror.reopen(tmp_path)
    with pytest.raises(BitkilnError, match="not downloaded"):
        worker.read(WEIGHTS, 1000, 10)
    mirror.fetch([Span(WEIGHTS, 1000, 600_000)], ignore)
    hub.requests.clear()

    assert worker.read(WEIGHTS, 1000, 600_000) == DATA[1000:601_000]
    assert worker.local_path("sub/config.json").read_text() == "{}"
    assert worker.local_path("empty").read_text() == ""
    with pytest.raises(BitkilnError, match="not downloaded"):
        worker.read(WEIGHTS, 1000, 600_001)
    assert (worker.name, worker.focus, worker.folder) == ("acme/tiny", "sub", None)
    assert (worker.commit, worker.files) == (hub.commits("acme/tiny")[0].sha, mirror.files)
    assert not hub.requests


@pytest.mark.parametrize("seed", range(3))
def test_any_run_of_fetches_and_drops_holds_exactly_the_wanted_bytes(new_mirror, tmp_path, seed):
    chance, held = random.Random(seed), bytearray(len(DATA))
    mirror, worker = new_mirror(), Mirror.reopen(tmp_path)

    def pick():
        size = chance.choice([0, 1, 700, 40_000, 400_000])
        return Span(WEIGHTS, chance.randrange(len(DATA) - size), size)

    for _ in range(30):
        spans, fetching, steps = [pick() for _ in range(4)], chance.random() < 0.6, []
        before = held.count(1)
        for span in spans:
            held[span.start : span.start + span.size] = bytes([fetching]) * span.size
        if fetching:
            missing = mirror.missing_bytes(spans)
            mirror.fetch(spans, steps.append)
            assert sum(steps) == missing == held.count(1) - before
        else:
            chance.choice([mirror, worker]).drop(spans)
        assert on_disk(tmp_path) == held.count(1)
        for span in (*spans, pick()):
            part = slice(span.start, span.start + span.size)
            if 0 in held[part]:
                with pytest.raises(BitkilnError):
                    worker.read(WEIGHTS, span.start, span.size)
            else:
                assert worker.read(WEIGHTS, span.start, span.size) == DATA[part]


def test_drop_finds_pieces_that_another_process_has_split(new_mirror, tmp_path):
    mirror = new_mirror()
    mirror.fetch(WHOLE, ignore)
    Mirror.reopen(tmp_path).drop([Span(WEIGHTS, 10, 10)])
    mirror.drop(WHOLE)
    assert on_disk(tmp_path) == 0


def test_dropping_tensors_spares_a_header_read_that_ran_into_them(new_mirror, tmp_path):
    mirror, tensors = new_mirror(), [Span(WEIGHTS, 100, 900_000), Span(WEIGHTS, 900_100, 500_000)]
    mirror.read(WEIGHTS, 0, 1 << 16)
    mirror.fetch(tensors[:1], ignore)
    mirror.read(WEIGHTS, 900_100, 500_000)
    mirror.drop(tensors)
    assert on_disk(tmp_path) == 1 << 16
    assert Mirror.reopen(tmp_path).read(WEIGHTS, 0, 1 << 16) == DATA[: 1 << 16]


def test_a_hundred_thousand_spans_take_few_requests_and_files(hub, new_mirror, tmp_path):
    mirror, spans = new_mirror(), [Span(WEIGHTS, start, 20) for start in range(0, len(DATA), 20)]
    mirror.fetch(spans, ignore)
    assert len(hub.seen("GET", "^/lfs/")) < 10
    assert len(list(tmp_path.rglob("*"))) < 2000
    mirror.drop(spans[:50_001])
    assert mirror.missing_bytes(spans) == len(DATA) - on_disk(tmp_path) == 1_000_020
    assert mirror.read(WEIGHTS, 1_000_020) == DATA[1_000_020:]


def test_pieces_come_over_several_connections_at_once(hub, new_mirror):
    meeting = threading.Barrier(requests.CONNECTIONS, timeout=20)
    hub.fail("GET", "^/lfs/", call=lambda request: meeting.wait(), times=requests.CONNECTIONS)
    new_mirror().fetch(WHOLE, ignore)
    assert not meeting.broken


def test_a_server_without_ranges_is_read_in_one_pass(hub, new_mirror):
    hub.ranges, mirror = False, new_mirror()
    mirror.read(WEIGHTS, 0, 100)
    mirror.fetch([Span(WEIGHTS, 100, 500_000), Span(WEIGHTS, 1_500_000, 500_000)], ignore)
    assert mirror.read(WEIGHTS, 1_500_000) == DATA[1_500_000:]
    assert len(hub.seen("GET", "^/lfs/")) == 2


def test_a_killed_download_resumes(hub, new_mirror, tmp_path):
    code = f"""if True:
        import os, pathlib
        from bitkiln.storage.mirror import mirror
        from bitkiln.storage.mirror import requests
        from bitkiln.storage import locate
        requests.LARGEST_PIECE, requests.CONNECTIONS, steps = 250_000, 1, []
        def progress(count):
            steps.append(count)
            if sum(steps) > 1_000_000:
                os.kill(os.getpid(), 9)
        repo = locate.open_repo("acme/tiny", locate.Access(hosted=True))
        job = mirror.Mirror(pathlib.Path({str(tmp_path)!r}), repo, use_cache=False)
        job.fetch([mirror.{WHOLE[0]}], progress)
    """
    assert subprocess.run([sys.executable, "-c", code], env=hub.env()).returncode == -9
    hub.requests.clear()

    assert new_mirror().local_path(WEIGHTS).read_bytes() == DATA
    assert downloaded(hub) == 1_000_000
    assert on_disk(tmp_path) == len(DATA)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("use_cache", [False, True])
def test_progress_can_stop_a_fetch(new_mirror, tmp_path, use_cache):
    mirror = new_mirror(hosted=False, use_cache=use_cache)
    with pytest.raises(Cancelled):
        mirror.fetch(WHOLE, cancel)
    assert (mirror.missing_bytes(WHOLE), on_disk(tmp_path)) == (len(DATA), 0)


def test_progress_can_stop_a_fetch_that_waits_out_a_rate_limit(hub, new_mirror):
    fault = hub.fail("GET", "/resolve/", 429, retry_after=50, times=None)
    with pytest.raises(Cancelled):
        new_mirror().fetch([Span(WEIGHTS, 0, 10)], cancel)
    assert fault.hits == 1


def test_a_lasting_failure_keeps_finished_pieces(hub, new_mirror, monkeypatch):
    monkeypatch.setattr(requests, "CONNECTIONS", 1)
    hub.fail("GET", "^/lfs/", 500, skip=3, times=None)
    with pytest.raises(Interrupted):
        new_mirror().fetch(WHOLE, ignore)
    assert new_mirror().missing_bytes(WHOLE) == len(DATA) - 750_000


def test_a_piece_cut_short_on_disk_is_not_believed(new_mirror, tmp_path):
    new_mirror().fetch(WHOLE, ignore)
    next(tmp_path.rglob("0-*")).write_bytes(b"short")
    assert new_mirror().read(WEIGHTS) == DATA


def test_another_commits_bytes_are_never_served(hub, new_mirror):
    new_mirror().fetch(WHOLE, ignore)
    hub.add_repo("acme/tiny", {WEIGHTS: DATA[::-1]})
    assert new_mirror().read(WEIGHTS) == DATA[::-1]


def test_use_cache_fills_the_cache_and_drop_leaves_it(hub, new_mirror, tmp_path):
    mirror, steps, part = new_mirror(hosted=False, use_cache=True), [], [Span(WEIGHTS, 5, 10)]
    assert bytes_to_fetch(open_repo("acme/tiny", Access()), part * 2) == 10
    assert mirror.missing_bytes(part) == len(DATA)
    mirror.fetch(part, steps.append)
    mirror.drop(WHOLE)

    assert sum(steps) == len(DATA)
    assert Mirror.reopen(tmp_path).local_path(WEIGHTS).is_relative_to(hub.cache)
    later = new_mirror(hosted=False)
    later.fetch(WHOLE, ignore)
    assert later.read(WEIGHTS) == DATA
    assert (downloaded(hub), on_disk(tmp_path)) == (len(DATA), 0)
    assert bytes_to_fetch(open_repo("acme/tiny", Access()), part) == 0
    assert bytes_to_fetch(open_repo("acme/tiny", Access(hosted=True)), part) == 10


def test_a_hosted_job_stays_out_of_the_cache_even_when_asked(hub, new_mirror, tmp_path):
    mirror = new_mirror(use_cache=True)
    assert mirror.local_path(WEIGHTS).is_relative_to(tmp_path)
    assert not hub.cache.exists()
    mirror.drop(WHOLE)
    assert on_disk(tmp_path) == 0


def test_a_folder_is_read_in_place(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / WEIGHTS).write_bytes(DATA)
    upstream = open_repo(source, Access())
    mirror = Mirror(tmp_path / "job", upstream, use_cache=True)
    mirror.fetch(WHOLE, ignore)
    mirror.drop(WHOLE)

    worker = Mirror.reopen(tmp_path / "job")
    assert (worker.read(WEIGHTS), worker.local_path(WEIGHTS)) == (DATA, source / WEIGHTS)
    assert on_disk(tmp_path / "job") == bytes_to_fetch(upstream, WHOLE) == 0
