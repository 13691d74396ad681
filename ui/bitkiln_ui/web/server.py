"""Starting the app."""

import gc
import importlib.util
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from bitkiln.compat import extras
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.storage.work_folder import sweep, work_root
from bitkiln_ui.jobs.process import launcher
from bitkiln_ui.process_settings import configure_process
from bitkiln_ui.web.site import Site

if TYPE_CHECKING:
    from bitkiln_ui.jobs.queue import JobQueue

_SWEEP_SECONDS = 600
# Gradio keeps a copy of the page for each session. This app stores nothing of its own there.
_SESSIONS_KEPT = 16
_EVENTS_WAITING = 1000
_IDLE_SECONDS = 0.025
_FOR_GPU_WORKERS = (
    "bitkiln.job.stages",
    "transformers.models.llama.modeling_llama",
    "compressed_tensors",
)


def serve(host: str | None = None, port: int | None = None, open_browser: bool = False) -> None:
    """Runs until it is interrupted."""
    extras.require("app", "The app")
    everyone = "0.0.0.0" if os.environ.get("SPACE_ID") else None
    host = host or os.environ.get("GRADIO_SERVER_NAME") or everyone or "127.0.0.1"
    site = Site.bound_to(host)
    limits()
    work_root()
    configure_process()
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    if site.hosted:
        os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    # The launcher imports the engine while this process imports Gradio.
    launcher()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="bitkiln-uploads-") as uploads:
        os.environ["GRADIO_TEMP_DIR"] = uploads
        queue = _launch(site, host, port, open_browser)
        with suppress(KeyboardInterrupt):
            _keep_tidy(queue)


def _launch(site: Site, host: str, port: int | None, open_browser: bool) -> "JobQueue":
    # spaces has to be imported before torch is used.
    importlib.import_module("spaces")
    if site.zero_gpu:
        # GPU workers are forks of this process. Importing there would use up a visitor's quota.
        for module in _FOR_GPU_WORKERS:
            importlib.import_module(module)
        importlib.import_module("bitsandbytes.functional")
        if importlib.util.find_spec("triton"):
            importlib.import_module("bitkiln.numerics.gpu.kernels")
    from starlette.middleware import Middleware

    from bitkiln_ui.compat.gradio import slow_polling
    from bitkiln_ui.jobs.queue import JobQueue
    from bitkiln_ui.web.gate import Gate
    from bitkiln_ui.web.page.layout import CSS, SCRIPT, build_page, theme
    from bitkiln_ui.web.page.status import StatusRoute

    queue = JobQueue(hosted=site.hosted)
    built = build_page(site, queue)
    page = built.blocks.queue(max_size=_EVENTS_WAITING, default_concurrency_limit=None)
    try:
        page.launch(
            server_name=host,
            server_port=port,
            inbrowser=open_browser,
            prevent_thread_lock=True,
            share=False,
            ssr_mode=False,
            mcp_server=True,
            run_history=False,
            enable_monitoring=False,
            footer_links=["api", "settings"],
            max_file_size=int(limits().max_calibration_mb * MB) or None,
            state_session_capacity=_SESSIONS_KEPT,
            blocked_paths=[str(work_root())],
            app_kwargs={
                "middleware": [Middleware(Gate, site, queue), Middleware(StatusRoute, built)]
            },
            theme=theme(),
            css=CSS,
            head=f"<script>{SCRIPT}</script>",
            quiet=True,
        )
    except OSError as error:
        raise BitkilnError(
            f"The app cannot listen on {host}. Try another --port or --host. ({error})"
        ) from None
    slow_polling(page, _IDLE_SECONDS)
    # The command line makes collections rare, which suits a short run but not a server.
    gc.freeze()
    gc.set_threshold(700, 10, 10)
    rules = (
        "hosted: visitors bring their own token" if not site.acts_as_owner else "with your login"
    )
    print(f"bitkiln is running at {page.local_url} ({rules})", flush=True)
    return queue


def _keep_tidy(queue: "JobQueue") -> None:
    from bitkiln_ui.web.uploads import sweep_uploads

    while True:
        seconds = limits().keep_work_hours * 3600
        with suppress(OSError, BitkilnError):
            sweep(seconds)
        sweep_uploads({job.order.upload for job in queue.unfinished()})
        time.sleep(_SWEEP_SECONDS)
