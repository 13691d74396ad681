"""The stand-in is only worth something if the stock clients take it for the Hub."""

import subprocess
import sys
from pathlib import Path

import huggingface_hub as client
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from transformers import AutoModelForCausalLM

from support.hub import Hub


def test_stock_client_uploads_what_the_stock_loader_reads(hub, tiny_folder):
    token = hub.add_user("alice")
    client.create_repo("tiny", private=True, token=token)
    client.upload_folder(repo_id="alice/tiny", folder_path=tiny_folder(), token=token)

    loaded = AutoModelForCausalLM.from_pretrained("ALICE/Tiny", token=token).state_dict()

    original = AutoModelForCausalLM.from_pretrained(tiny_folder()).state_dict()
    torch.testing.assert_close(loaded, original, rtol=0, atol=0)
    history = client.list_repo_commits("alice/tiny", token=token)
    assert [commit.commit_id for commit in history[:-1]] == [hub.commits("alice/tiny")[0].sha]
    assert (hub.cache / "models--ALICE--Tiny").is_dir()


def test_stock_client_sees_private_and_gated_repos_as_such(hub):
    hub.add_repo("acme/private", {"a.txt": "a"}, private=True)
    hub.add_repo("acme/gated", {"a.txt": "a"}, gated=True)
    with pytest.raises(RepositoryNotFoundError):
        client.model_info("acme/private", token=hub.add_user("bob"))
    with pytest.raises(GatedRepoError):
        client.hf_hub_download("acme/gated", "a.txt")


def test_hf_command_submits_a_job(hub):
    token = hub.add_user("alice")
    words = ["jobs", "run", "--detach", "--secrets", "HF_TOKEN", "python:3.12", "echo", "hello"]
    command = [Path(sys.executable).with_name("hf"), *words]

    subprocess.run(command, env=hub.env(HF_TOKEN=token), check=True, capture_output=True)

    [job] = hub.jobs
    assert (job["command"], job["secrets"]) == (["echo", "hello"], {"HF_TOKEN": token})


def test_leaving_restores_the_client(tmp_path):
    before = client.HfApi().endpoint, client.constants.HF_HUB_CACHE
    with Hub(tmp_path) as hub, hub.connected():
        made_meanwhile = client.HfApi()
        assert made_meanwhile.endpoint == hub.url
    assert (made_meanwhile.endpoint, client.constants.HF_HUB_CACHE) == before
