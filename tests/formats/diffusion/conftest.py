import pytest
import torch

from support import pipelines


@pytest.fixture(scope="session")
def pipeline_folder(tmp_path_factory):
    """A saved tiny pipeline. Shared between tests, so never change it."""
    made = {}

    def folder(name="flux", dtype=torch.float32):
        if (name, dtype) not in made:
            place = tmp_path_factory.mktemp("pipelines") / f"tiny-{name}"
            made[name, dtype] = pipelines.save(place, name, dtype)
        return made[name, dtype]

    return folder


@pytest.fixture
def any_device(monkeypatch):
    """diffusers insists on a GPU for bitsandbytes, whose layers run on a CPU all the same."""
    from diffusers.quantizers import bitsandbytes

    for kind in (bitsandbytes.BnB4BitDiffusersQuantizer, bitsandbytes.BnB8BitDiffusersQuantizer):
        if not torch.cuda.is_available():
            monkeypatch.setattr(kind, "validate_environment", lambda *_, **__: None)
            monkeypatch.setattr(kind, "update_device_map", lambda *_: {"": "cpu"})
