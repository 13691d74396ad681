"""Work that a hosted app keeps never fills its disk, and never costs another visitor a job."""

from bitkiln.storage.work_folder import bytes_in
from support.hub_jobs import Jobs


def test_paused_jobs_stay_within_the_limit_and_give_way(jobs, hub, large, work_root, monkeypatch):
    limit = 30 * 10**6
    monkeypatch.setenv("BITKILN_MAX_DISK_GB", str(limit / 10**9))
    hub.add_repo("acme/large", large.folder)
    for number in range(3):
        jobs.interrupt("card", source="acme/large", push=f"alice/try{number}", hosted=True)
        assert 15 * 10**6 < bytes_in(work_root) < limit
    bob, peaks = Jobs(hub, hub.add_user("bob")), []
    bob.run(
        "acme/large", lambda event: peaks.append(bytes_in(work_root)), push="bob/out", hosted=True
    )
    assert bob.tensors("bob/out") == large.tensors
    assert max(peaks) < limit
