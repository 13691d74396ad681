"""A hosted app under load: many visitors at once, and then many jobs in a row.

    python benchmarks/many_visitors.py [--visitors 20] [--jobs 100]

The app is a real process, and the Hub is the tests' loopback one. Exits 1 if a job went wrong, a
plan took 2 s or more, or the server's memory grew by 10% or more.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from processes import machine

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import tiny
from support.app import App
from support.app_crowd import crowd, faults
from support.hub import Hub

SLOWEST_PLAN_SECONDS = 2
MOST_GROWTH = 0.1


def at_once(app, hub, folder, count):
    client, seconds = app.client(), []

    def plan():
        start = time.perf_counter()
        client.predict("acme/tiny", api_name="/plan")
        seconds.append(time.perf_counter() - start)
        time.sleep(0.5)

    visitors = crowd(app, hub, folder, count, plan)
    print(
        f"{count} visitors, told {sum(v.turned_away for v in visitors)} times that the queue was "
        f"full. {len(seconds)} plans meanwhile: median {statistics.median(seconds):.2f} s, "
        f"slowest {max(seconds):.2f} s."
    )
    slow = ["a plan was slow"] * (max(seconds) >= SLOWEST_PLAN_SECONDS)
    return faults(app, hub, visitors) + slow


def in_a_row(app, hub, count):
    """Each job comes from a new client, since Gradio keeps a session for each."""
    token = hub.add_user("regular")

    def job(number):
        client = app.client()
        client.predict("acme/tiny", token=token, new_repo_id=f"job{number}", api_name="/quantize")
        client.close()

    job("0")
    before, start = resident(app), time.perf_counter()
    for number in range(count):
        job(number + 1)
    each, after = (time.perf_counter() - start) / count, resident(app)
    print(f"{count} jobs in a row, {each:.1f} s each.")
    problems = []
    for name in before:
        growth = after[name] / before[name] - 1
        print(
            f"{name}: {before[name] / 1e6:.0f} MB, then {after[name] / 1e6:.0f} MB, {growth:+.1%}"
        )
        problems += [f"{name} grew"] * (growth >= MOST_GROWTH)
    return problems + [f"{folder.name} was left" for folder in app.work_folders()]


def resident(app):
    own = app.process.memory_info().rss
    children = sum(child.memory_info().rss for child in app.process.children())
    return {"The server": own, "With its fork server": own + children}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--visitors", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=100)
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name, Hub(Path(name, "hub")) as hub:
        hub.add_repo("acme/tiny", tiny.save(Path(name, "tiny")))
        with App(hub, Path(name, "app"), BITKILN_HOSTED="1") as app:
            # The first call waits for the engine to load, which is start-up and not load.
            app.client().predict("acme/tiny", api_name="/plan")
            problems = in_a_row(app, hub, options.jobs)
            problems += at_once(app, hub, Path(name), options.visitors)
    print("\n".join(problems) or "Every job ended right, and nothing crossed over or was left.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
