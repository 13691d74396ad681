"""Sources as people type them."""

import subprocess
import sys

import pytest

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.storage.locate import hub_url, open_repo, saved_token

FILES = {"config.json": "{}", "unet/config.json": "{}", "quants/a b.gguf": b"GGUF"}
ME, STRANGER = Access(), Access(hosted=True)


def refusal(source, access=ME, *revision, **options):
    with pytest.raises(BitkilnError) as caught:
        open_repo(source, access, *revision, **options)
    assert not isinstance(caught.value, Interrupted)
    return str(caught.value)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / "Acme" / "Tiny").mkdir(parents=True)
    for name in ("config.json", "model.safetensors", "q4.gguf", "photo.png"):
        (path / name).write_text("local")
    return path


def test_every_spelling_opens_the_same_commit(hub):
    commit = hub.add_repo("Acme/Tiny", FILES, old_ids=["tiny", "old/name"])
    spellings = [
        *("Acme/Tiny", "acme/tiny", " Acme/Tiny/ \n", '"Acme/Tiny"', "\u201cAcme/Tiny\u201d"),
        *("tiny", "old/name", "Acme / Tiny", "Acme/Tiny/tree/main", "Acme/Tiny/config.json"),
        *("hf.co/Acme/Tiny", "www.huggingface.co/Acme/Tiny/", "hf://Acme/Tiny"),
        "HTTPS://HuggingFace.co/Acme/Tiny?library=transformers#usage",
        "https://huggingface.co/Acme/Tiny/blob/main/config.json",
        "https://huggingface.co/Acme/Tiny/resolve/main/config.json?download=true",
        "https://huggingface.co/Acme/Tiny/discussions/3",
        "https://huggingface.co/tiny/tree/main",
        f"https://huggingface.co/Acme/Tiny/commit/{commit}",
        *("https://huggingface.co/Acme/Tiny.git", "git@hf.co:Acme/Tiny"),
        *(hub_url("Acme/Tiny"), hub_url("Acme/Tiny").removeprefix("http://")),
    ]
    for access in (ME, STRANGER):
        opened = {text: open_repo(text, access) for text in spellings}
        found = {text: (repo.name, repo.commit, repo.focus) for text, repo in opened.items()}
        assert found == dict.fromkeys(spellings, ("Acme/Tiny", commit, ""))


def test_a_path_inside_the_repo_becomes_the_focus(hub):
    hub.add_repo("Acme/Tiny", FILES)
    expected = {
        "Acme/Tiny/unet": "unet",
        "acme/tiny/UNET/": "unet",
        "hf.co/Acme/Tiny/tree/main/unet": "unet",
        "hf.co/Acme/Tiny/blob/main/unet/config.json": "unet",
        "Acme/Tiny/quants/a b.gguf": "quants/a b.gguf",
        "hf.co/Acme/Tiny/resolve/main/quants/a%20b.gguf": "quants/a b.gguf",
    }
    assert {text: open_repo(text, ME).focus for text in expected} == expected
    assert "no file or folder vae" in refusal("Acme/Tiny/vae")


@pytest.mark.parametrize(
    ("revision", "in_url"),
    [("v2", "v2"), ("refs/pr/3", "refs/pr/3"), ("refs/pr/3", "refs%2Fpr%2F3"), ("a/b", "a%2Fb")],
)
def test_revision_comes_from_the_url_or_the_argument(hub, revision, in_url):
    hub.add_repo("Acme/Tiny", FILES)
    commit = hub.add_repo("Acme/Tiny", {"new.txt": "new"}, revision=revision)
    url = f"hf.co/Acme/Tiny/tree/{in_url}/unet"
    for repo in (open_repo(url, ME), open_repo("Acme/Tiny/unet", ME, revision)):
        assert (repo.commit, repo.focus, repo.read("new.txt")) == (commit, "unet", b"new")
    assert "Give only one" in refusal(url, ME, "main")


def test_what_is_no_model_is_refused_without_a_request(hub):
    expected = {
        "https://huggingface.co/datasets/acme/text": "is a dataset, not a model",
        "datasets/acme/text": "is a dataset, not a model",
        "https://huggingface.co/spaces/acme/demo": "is a Space, not a model",
        "https://acme-demo.hf.space": "is a Space",
        "https://example.com/acme/tiny": "example.com is not the Hugging Face Hub",
        "example.com/acme/tiny": "example.com is not the Hugging Face Hub",
        "https://huggingface.co.example.com/acme/tiny": "is not the Hugging Face Hub",
        "https://huggingface.co/models?sort=trending": "names no repo",
        "https://[": "malformed",
        "my model": "not a valid Hub id",
        "acme/" + "x" * 300: "not a valid Hub id",
        "acme/a\0b": "not a valid Hub id",
        "hf_" + "a" * 34: "That is a token",
        "  ": "No model was given",
        7: "source must be text, not int",
    }
    for source, words in expected.items():
        assert words in refusal(source)
    assert not hub.requests


def test_each_hub_refusal_names_the_next_step(hub):
    hub.add_repo("acme/open", FILES)
    hub.add_repo("acme/private", FILES, private=True)
    hub.add_repo("acme/gated", FILES, gated=True)
    hub.add_repo("acme/off", FILES)
    hub.repo("acme/off").disabled = True
    bob, expired = Access(hub.add_user("bob")), Access(hub.add_user("bob"))
    hub.expire(expired.token)

    assert "Check the spelling" in refusal("acme/none")
    assert "If it is private, give a token" in refusal("acme/private")
    assert "this token cannot read it" in refusal("acme/private", bob)
    assert "has no revision v9" in refusal("acme/open", ME, "v9")
    assert "disabled" in refusal("acme/off")
    assert "expired or revoked" in refusal("acme/open", expired)
    for access in (ME, bob):
        assert f"Accept its terms at {hub.url}/acme/gated" in refusal("acme/gated", access)
    hub.repo("acme/gated").accepted.add("bob")
    assert open_repo("acme/gated", bob).restricted
    assert not open_repo("acme/open", bob).restricted


def test_datasets_open_when_asked_for(hub):
    hub.add_repo("acme/text", {"data/train.txt": "words"}, dataset=True)
    for source in ("acme/text", "https://huggingface.co/datasets/acme/text/viewer/default"):
        assert open_repo(source, ME, dataset=True).read("data/train.txt") == b"words"
    assert open_repo("acme/text/data/train.txt", ME, dataset=True).focus == "data/train.txt"
    assert "is a model, not a dataset" in refusal("hf.co/acme/text", dataset=True)


def test_local_spellings_give_the_folder(folder):
    inside = ("Acme/Tiny/config.json", folder / "model.safetensors", folder.as_uri())
    for source in (folder, f"'{folder}/'", "~/Acme/Tiny", "Acme/Tiny", "./Acme/Tiny", *inside):
        repo = open_repo(source, ME)
        assert (repo.folder, repo.focus) == (folder, "")
    repo = open_repo("~/Acme/Tiny/q4.gguf", ME)
    assert (repo.folder, repo.focus) == (folder, "q4.gguf")


def test_local_mistakes_are_named(folder):
    for source in ("./none", "~/none", "~nobody-here/x", folder / "none", "none.gguf", "C:\\none"):
        assert "does not exist" in refusal(source)
    assert "is not a model" in refusal(folder / "photo.png")
    assert "only Hub repos have a revision" in refusal(folder, ME, "main")


def test_a_hosted_request_never_reads_the_disk(hub, folder):
    for source in (folder, str(folder), "./Acme/Tiny", "~/Acme/Tiny", "..", folder.as_uri()):
        assert "reads no local paths" in refusal(source, STRANGER)
    assert "not found on the Hub" in refusal("Acme/Tiny", STRANGER)
    hub.add_repo("Acme/Tiny", FILES)
    assert open_repo("Acme/Tiny", STRANGER).read("config.json") == b"{}"
    assert "no file or folder" in refusal("Acme/Tiny/../../Acme/Tiny", STRANGER)


def test_saved_token_is_the_variable_or_else_the_login(hub, monkeypatch):
    assert saved_token() is None
    hub.home.mkdir(exist_ok=True)
    (hub.home / "token").write_text("hf_login\n")
    assert saved_token() == "hf_login"
    monkeypatch.setenv("HF_TOKEN", "hf_variable")
    assert saved_token() == "hf_variable"


def test_the_hub_and_disk_side_needs_no_torch():
    modules = "locate hub.repo mirror.mirror work_folder publish.folder publish.hub"
    imports = ", ".join(f"bitkiln.storage.{name}" for name in modules.split())
    code = f"import sys, {imports}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "bitkiln.storage.mirror.mirror" in loaded
    assert "torch" not in loaded
