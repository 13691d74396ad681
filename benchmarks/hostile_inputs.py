"""How long, and how much memory, it takes to refuse a config or header that claims too much.

python benchmarks/hostile_inputs.py [CASE...]
"""

import sys
import tempfile
from functools import cache
from pathlib import Path

from processes import BITKILN, machine, run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import hub_hostile, tiny

MOST_SECONDS, MOST_BYTES = 15, 1e9


def main(cases):
    print(f"{machine()}\n\n| Claim | Whole process | Refusal |\n|---|---|---|")
    missed = []
    with tempfile.TemporaryDirectory() as scratch:
        source_of = cache(lambda name: tiny.save(Path(scratch, "sound", name), name))
        for case in cases:
            words = hub_hostile.write(folder := Path(scratch, case), case, source_of)
            done = run([*BITKILN, "quantize", folder, "--out", Path(scratch, "out")], check=False)
            print(f"| {case} | {done} | {done.stderr.strip()[:70]} |", flush=True)
            refused = done.status == 2 and words in done.stderr
            if not refused or done.seconds > MOST_SECONDS or done.peak_bytes > MOST_BYTES:
                missed.append(case)
    if missed:
        raise SystemExit(f"Not refused in {MOST_SECONDS} s and 1 GB: {', '.join(missed)}")


if __name__ == "__main__":
    main(sys.argv[1:] or hub_hostile.CASES)
