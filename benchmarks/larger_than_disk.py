"""Pushing a model that is larger than the disk, from and to a loopback Hub with a slow link.

    python benchmarks/larger_than_disk.py [--layers 60] [--disk-gb 2] [--link-mb 80]

Each stage is first timed alone: the download and the upload as bare transfers of the same bytes
over the same link, and quantizing as a whole process from a folder to a folder. At its default
size it needs 15 GB of scratch space, for the Hub's side.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_session, hf_hub_url
from huggingface_hub.utils import disable_progress_bars

from processes import BITKILN, machine, run
from synthetic import write_llama

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.hub import Hub
from support.hub_jobs import disk_use, tensor_bytes

SOURCE, TARGET = "acme/large", "alice/large-nf4"
MOST_MEMORY, MOST_RATIO = 1.5e9, 1.3


def download_alone(hub):
    start = time.perf_counter()
    for name in hub.files(SOURCE):
        with get_session().stream("GET", hf_hub_url(SOURCE, name)) as response:
            for _ in response.raise_for_status().iter_bytes():
                pass
    return time.perf_counter() - start


def upload_alone(token, files):
    disable_progress_bars()
    api = HfApi(token=token)
    repo_id = api.create_repo("alone").repo_id
    start = time.perf_counter()
    api.preupload_lfs_files(repo_id, [CommitOperationAdd(path.name, path) for path in files])
    return time.perf_counter() - start


@contextmanager
def sampled_disk(*folders):
    sizes, over = [0], threading.Event()

    def sample():
        while not over.wait(0.1):
            sizes.append(sum(map(disk_use, folders)))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield sizes
    finally:
        over.set()
        thread.join()


def main(options, scratch):
    source = write_llama(scratch / "source", options.layers, shard_bytes=options.shard_gb * 1e9)
    shards = [f"{path.stat().st_size / 1e9:.2f}" for path in sorted(source.glob("*.safetensors"))]
    print(f"{machine()}; shards of {', '.join(shards)} GB; {options.link_mb:g} MB/s each way")
    (own := scratch / "job").mkdir()
    with Hub(scratch / "hub") as hub, hub.connected():
        token = hub.add_user("alice")
        hub.add_repo(SOURCE, source, link=True)
        env = hub.env(HF_TOKEN=token, BITKILN_WORK_DIR=str(own / "work"), TMPDIR=str(own))
        quantize = [*BITKILN, "quantize", "--no-measure", "--device", "cpu", "--json"]
        local = run([*quantize, source, "--out", scratch / "out"], env)
        written = sorted(scratch.glob("out/*.safetensors"))
        hub.down.rate = hub.up.rate = options.link_mb * 1e6
        alone = {
            "download": download_alone(hub),
            "quantize": local.seconds,
            "upload": upload_alone(token, written),
        }
        print("alone:", ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in alone.items()))
        env["BITKILN_MAX_DISK_GB"] = str(options.disk_gb)
        with sampled_disk(own, hub.home) as sizes:
            job = run([*quantize, SOURCE, "--push", TARGET], env)
        files = hub.files(TARGET)
        parts = [
            files[name] for name in json.loads(job.stdout)["files"] if name.endswith(".safetensors")
        ]
        ratio = job.seconds / max(alone.values())
        print(f"job: {job} of memory, {max(sizes) / 1e9:.2f} GB of disk, {len(parts)} parts")
        print(f"{ratio:.2f} times the slowest stage")
        checks = {
            "time": ratio <= MOST_RATIO,
            "memory": job.peak_bytes < MOST_MEMORY,
            "disk": max(sizes) <= options.disk_gb * 1e9,
            "one commit": len(hub.commits(TARGET)) == 1,
            "the tensors of the local run": tensor_bytes(parts) == tensor_bytes(written),
        }
    if missed := [name for name, holds in checks.items() if not holds]:
        raise SystemExit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=60)
    parser.add_argument("--shard-gb", type=float, default=4)
    parser.add_argument("--disk-gb", type=float, default=2)
    parser.add_argument("--link-mb", type=float, default=80)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
