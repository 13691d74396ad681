"""bitkiln leaves a caller's libraries as it found them, and says when one has changed too much."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from bitkiln import BitkilnError
from bitkiln.storage.hub import calls

CALLER = """
import csv, logging, os, sys
import huggingface_hub as hub, torch, transformers
from huggingface_hub.utils import are_progress_bars_disabled, httpx

sent = []
client = httpx.Client(timeout=123, follow_redirects=True, event_hooks={"request": [sent.append]})
hub.set_client_factory(lambda: client)
hub.utils.disable_progress_bars()
torch.backends.mkldnn.matmul.fp32_precision = "bf16"
backends = torch.backends.cuda, torch.backends.mkldnn
torch.manual_seed(5)


def settings():
    return {
        "client": (hub.get_session(), client.timeout, client.send, client.is_closed),
        "hooks": {kind: list(hooks) for kind, hooks in client.event_hooks.items()},
        "handlers": list(logging.getLogger("huggingface_hub").handlers),
        "bars": (are_progress_bars_disabled(), transformers.logging.is_progress_bar_enabled()),
        "verbosity": transformers.logging.get_verbosity(),
        "precision": [backend.matmul.fp32_precision for backend in backends],
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "seed": torch.get_rng_state().tolist(),
        "csv": csv.field_size_limit(),
    }


before = settings()
import bitkiln

bitkiln.quantize("acme/tiny", type="nf4", method="calibrated", calibration="rows.csv", push="out")
bitkiln.inspect("alice/out")
assert sent, "the caller's client was not used"
assert "diffusers" not in sys.modules, "a language model needs no diffusers"
after = settings()
assert not (changed := [name for name in before if before[name] != after[name]]), changed
hub.get_session().put(os.environ["HF_ENDPOINT"])
assert sent[-1].extensions["timeout"]["read"] == 123
"""


def test_a_job_changes_no_setting_of_the_callers(hub, tiny_folder, tmp_path):
    hub.add_repo("acme/tiny", tiny_folder())
    rows = "".join(f"The {n}th kiln holds {n * n} bricks.\n" for n in range(8))
    # The second column makes the file longer than the csv module's limit for one field.
    (tmp_path / "rows.csv").write_text("text,id\n" + rows.replace("\n", f",{'1' * 20_000}\n"))
    roots = os.pathsep.join(str(Path(__file__).parents[2] / name) for name in ("core", "ui"))
    env = hub.env(HF_TOKEN=hub.add_user("alice"), PYTHONPATH=roots)
    subprocess.run([sys.executable, "-c", CALLER], cwd=tmp_path, env=env, check=True)


def test_our_own_processes_time_out_the_clients_writes():
    code = """if True:
        from huggingface_hub import get_session
        from bitkiln_ui.process_settings import time_out_hub_calls
        time_out_hub_calls()
        print(get_session().timeout.write)
    """
    said = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    assert float(said) == calls.silence_seconds()


@pytest.mark.parametrize(
    ("library", "module", "name"),
    [
        ("torch", "torch.utils._pytree", "tree_leaves"),
        ("numba", "numba.core.registry", "cpu_target"),
        ("transformers", "transformers.core_model_loading", "rename_source_key"),
        ("huggingface_hub", "huggingface_hub.lfs", "UploadInfo"),
    ],
)
def test_a_private_name_that_has_moved_is_named(library, module, name, monkeypatch):
    origin = importlib.import_module(f"bitkiln.compat.{library}").__file__
    monkeypatch.delattr(importlib.import_module(module), name)
    with pytest.raises(BitkilnError, match=f"does not work with {library} .*{name}"):
        runpy.run_path(origin)
