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
