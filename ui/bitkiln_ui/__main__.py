"""The `bitkiln` command, and `python -m bitkiln_ui`."""

import atexit
import os
import sys
from contextlib import suppress

from bitkiln_ui.cli import main


def run() -> None:
    """`main`, after which the process ends without taking its two thousand modules apart."""
    succeeded = False

    # The first to be registered runs last, when threads have ended and files are cleaned up.
    @atexit.register
    def leave() -> None:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            if succeeded:
                os._exit(0)

    try:
        main()
    except SystemExit as end:
        succeeded = not end.code
        raise


# CPython maps room for frames 16 kB at a time and unmaps it on return, thousands of times in deep
# imports. A frame of 1 MB gets 2 MB, and the rest of that holds all the frames above it.
run.__code__ = run.__code__.replace(co_stacksize=1 << 17)

if __name__ == "__main__":
    run()
