import shutil

import pytest
import transformers as tf

from support import adapters


@pytest.fixture
def source(tiny_folder, tmp_path):
    """A copy of the tiny Llama, to change."""
    return shutil.copytree(tiny_folder(), tmp_path / "source")


@pytest.fixture
def tuned(source, tmp_path):
    return adapters.save(tmp_path / "adapter", source)


@pytest.fixture
def own_code(monkeypatch, tmp_path):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
