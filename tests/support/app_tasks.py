"""Work for a job's process that no real model would do as cheaply."""

import time

from bitkiln.storage.work_folder import claim


def hold(megabytes, line):
    """Fill that much memory, with a work folder, and wait to be noticed."""
    with claim("held", {}):
        block = b"x" * (megabytes * 10**6)
        time.sleep(60 if block else 0)
        return len(block)
