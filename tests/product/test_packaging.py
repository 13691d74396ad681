"""The Space's files, and installs outside the checkout."""

import ast
import io
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
import sentencepiece
from gradio_client import Client
from huggingface_hub import SpaceCard
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bitkiln.compat import extras
from support import stock, tiny

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
HEAVY = ("gradio", "pyarrow", "matplotlib", "skimage")
SOURCES = [*ROOT.glob("core/**/*.py"), *ROOT.glob("ui/**/*.py")]


def test_the_spaces_requirements_are_the_packages():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    wanted = {*PROJECT["dependencies"], *(line for name in extras.MODULES for line in EXTRAS[name])}
    from_the_platform = ("gradio", "spaces", "starlette")
    assert sorted(line for line in lines if not line.startswith("#")) == sorted(
        line for line in wanted if Requirement(line).name not in from_the_platform
    )


def test_make_run_installs_every_extra():
    assert EXTRAS["all"] == [f"bitkiln[{','.join(extras.MODULES)}]"]
    assert '--editable ".[all]"' in (ROOT / "Makefile").read_text()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_imported_library_is_declared():
    lines = [*PROJECT["dependencies"], *(line for name in extras.MODULES for line in EXTRAS[name])]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    # torch brings triton where it runs, and huggingface_hub chooses the HTTP library.
    given = {*sys.stdlib_module_names, "bitkiln", "bitkiln_ui", "triton", "httpx2"}
    packages = metadata.packages_distributions()
    for module in {name.partition(".")[0] for path in SOURCES for name in imports(path)} - given:
        assert declared & set(map(canonicalize_name, packages[module])), module


def test_private_names_of_libraries_are_imported_in_compat_alone():
    for path in (path for path in SOURCES if path.parent.name != "compat"):
        for name in imports(path):
            assert name.startswith(("bitkiln", "__future__")) or "._" not in name, (path, name)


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


def link_requirements(lines, site):
    """Fill `site` with this environment's copies of these packages and what they require."""
    seen, waiting = set(), [(Requirement(line), "") for line in lines]
    while waiting:
        wanted, extra = waiting.pop()
        if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
            continue
        package = metadata.distribution(wanted.name)
        for key in {(canonicalize_name(wanted.name), e) for e in ("", *wanted.extras)} - seen:
            seen.add(key)
            waiting += [(Requirement(line), key[1]) for line in package.requires or ()]
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))


def with_only_a_tokenizer_model(folder):
    lines = (ROOT / "README.md").read_text().splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(written := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 512, "byte_fallback": True, "minloglevel": 2},
    )
    tiny.build(vocab_size=512).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return folder


BASE_JOBS = """
import sys, bitkiln

source, rows = sys.argv[1:]
for name in ("q4_k_m", "mlx4", "w4a16"):
    assert bitkiln.quantize(source, type=name, out=name, method="nearest", measure=True).quality.kl
try:
    bitkiln.plan(source, method="calibrated", calibration=rows)
except bitkiln.BitkilnError as error:
    print(error)
"""


@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_a_base_install_quantizes_and_names_its_extras(package, tiny_folder, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment)
    (site,) = environment.glob("lib/*/site-packages")
    link_requirements([*PROJECT["dependencies"], "hatchling"], site)
    assert not [name for name in HEAVY if (site / name).exists()]
    installed = package(project_copy(tmp_path / "project"))
    flags = ("--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed")
    python, command = environment / "bin/python", environment / "bin/bitkiln"
    run(sys.executable, "-m", "pip", "--python", python, "install", *flags, installed)
    shutil.rmtree(tmp_path / "project")
    elsewhere = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}

    source = with_only_a_tokenizer_model(tmp_path / "source")
    run(command, "quantize", source, "--type", "nf4", "--measure", "--out", "out", **elsewhere)
    card = (tmp_path / "out/README.md").read_text()
    assert "Mean KL" in card and ".png" not in card
    assert str(tmp_path) not in card + (tmp_path / "out/bitkiln-report.json").read_text()
    assert stock.load(tmp_path / "out").is_loaded_in_4bit
    assert list(site.glob("bitkiln/numerics/__pycache__/*.nbi"))
    assert len(list(site.glob("bitkiln/inputs/media/pictures/*.jpg"))) == 16

    (rows := tmp_path / "rows.parquet").write_bytes(b"PAR1")
    said = subprocess.check_output([python, "-c", BASE_JOBS, source, rows], text=True, **elsewhere)
    pip_line = shlex.split(said.partition("Install it with: ")[2])
    url = installed.as_uri() if package is wheel else installed
    assert pip_line[:4] == [str(python), "-m", "pip", "install"]
    assert pip_line[4].startswith(f"bitkiln[parquet] @ {url}")
    refused = subprocess.run([command, "serve"], capture_output=True, text=True, **elsewhere)
    assert refused.returncode == 2 and "bitkiln[app] @ " in refused.stderr

    link_requirements(EXTRAS["app"], site)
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
