"""The Space's files, and installs outside the checkout."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import tomllib
import venv
from pathlib import Path

import pytest
from gradio_client import Client
from huggingface_hub import SpaceCard
from packaging.requirements import Requirement

from support import stock

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_spaces_requirements_are_the_packages():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    wanted = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["diffusers"]
    from_the_platform = ("gradio", "spaces")
    assert sorted(line for line in lines if not line.startswith("#")) == sorted(
        line for line in wanted if Requirement(line).name not in from_the_platform
    )


def test_the_readme_starts_with_a_spaces_front_matter():
    data = SpaceCard.load(ROOT / "README.md").data.to_dict()
    assert (data["sdk"], data["python_version"], data["hf_oauth"]) == ("gradio", "3.12", True)
    assert f"gradio[oauth,mcp]=={data['sdk_version']}" in PROJECT["optional-dependencies"]["dev"]
    assert (ROOT / data["app_file"]).is_file()
    assert len(data["short_description"]) <= 60


def run(*words, **options):
    subprocess.run([str(word) for word in words], check=True, **options)


def project_copy(folder):
    for name in ("core", "ui"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(project):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
    return next(project.glob("dist/*.whl"))


def git_url(project):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "Start")):
        run("git", *words, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_install_outside_the_checkout_quantizes_and_serves(package, tiny_folder, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment)
    # Dependencies come from this environment. A plain path does not bring its editable installs.
    (site,) = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    installed = package(project_copy(tmp_path / "project"))
    flags = ("--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(environment / "bin/python", "-m", "pip", "install", *flags, installed)
    shutil.rmtree(tmp_path / "project")
    command = environment / "bin/bitkiln"
    elsewhere = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(command, "quantize", tiny_folder(), "--out", "out", **elsewhere)
    assert "Mean KL" in (tmp_path / "out/README.md").read_text()
    assert stock.load(tmp_path / "out").is_loaded_in_4bit
    assert (site / "bitkiln_ui/web/page/style.css").is_file()
    assert list(site.glob("bitkiln/numerics/__pycache__/*.nbi"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([command, "serve", "--port", str(port)], **elsewhere) as server:
        try:
            plan = client_of(server, port).predict(repo_id=str(tiny_folder()), api_name="/plan")
        finally:
            server.terminate()
    assert plan["architecture"] == "LlamaForCausalLM"


def client_of(server, port):
    for _ in range(600):
        assert server.poll() is None
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return Client(f"http://127.0.0.1:{port}", verbose=False)
        time.sleep(0.2)
    raise TimeoutError("the server did not start")
