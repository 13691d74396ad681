"""Publishing to the Hub: checks before any write, then exactly one commit."""

import dataclasses
import json
import random

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import validate_repo_id

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.storage.locate import open_repo
from bitkiln.storage.publish.hub import HubTarget, Uploaded, default_repo_name
from support.hub_outputs import changes, output, paths_in, write_tree

WEIGHTS = "model.safetensors"
NEW = output(["README.md", "config.json", WEIGHTS])
OUT = "alice/out"


@pytest.fixture
def token(hub):
    return hub.add_user("alice", orgs={"Acme": "write", "viewers": "read"})


@pytest.fixture
def target(token):
    def make(repo_id=OUT, token=token, private=True, sources=()):
        access = Access(token, hosted=True)
        return HubTarget(repo_id, access, private=private, sources=sources)

    return make


@pytest.fixture
def staging(tmp_path):
    return write_tree(tmp_path, NEW)


def commit(target, staging, uploaded=(), message="Add", overwrite=False):
    target.create()
    files = paths_in(staging)
    found = changes(target, [*files, *(blob.name for blob in uploaded)], overwrite)
    return target.commit(files, uploaded, found.deleted, found.contents, message)


def published(hub):
    return {name: path.read_text() for name, path in hub.files(OUT).items()}


def refusal(make, *arguments, **options):
    with pytest.raises(BitkilnError) as caught:
        make(*arguments, **options)
    assert not isinstance(caught.value, Interrupted)
    return str(caught.value)


def test_ids_are_cleaned_and_nothing_is_written(hub, target):
    for typed in ("out", " 'ALICE/out/' ", "https://hf.co/alice/out/tree/main?x=1"):
        made = target(typed)
        assert (made.repo_id, made.user, made.url) == (OUT, "alice", f"{hub.url}/{OUT}")
    assert target("acme/out").repo_id == "Acme/out"
    for typed in ("", "a b", "a--b", "a/b/c", "/out", "./out", "x" * 97):
        assert "not a valid repo id" in refusal(target, typed)
    assert "is a dataset" in refusal(target, "https://hf.co/datasets/alice/out")
    assert "main branch" in refusal(target, "https://hf.co/alice/out/tree/v2")
    assert {request.method for request in hub.requests} == {"GET"}


def test_each_unfit_token_has_its_own_message(hub, target, token, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    narrow = hub.add_user("alice", "fineGrained", scopes={"alice": "read", "Acme": "write"})
    assert "needs a token" in refusal(target, token=None)
    assert "does not accept the token" in refusal(target, token="hf_wrong")
    assert "read-only" in refusal(target, token=hub.add_user("alice", "read"))
    assert "fine-grained token lacks" in refusal(target, token=narrow)
    for owner in ("viewers", "bob"):
        assert f"alice cannot write to {owner}" in refusal(target, f"{owner}/out")
    target("acme/out", token=narrow).create()
    target(token=hub.add_user("alice", "oauth")).create()
    assert hub.repo("Acme/out").private and hub.repo(OUT).private


def test_the_source_is_refused_under_any_name(hub, target):
    hub.add_repo("alice/Model", NEW, old_ids=["alice/before"])
    options = {"sources": [open_repo("alice/model", Access())], "private": False}
    for typed in ("alice/Model", "ALICE/MODEL", "model", "alice/before"):
        assert "is the source" in refusal(target, typed, **options)


def test_an_existing_repo_needs_overwrite_and_the_right_visibility(hub, target):
    hub.add_repo(OUT)
    assert "is public" in refusal(target)
    target(private=False)
    hub.add_repo(OUT, {"notes.txt": "mine"})
    assert "overwrite=True" in refusal(changes, target(private=False), NEW, overwrite=False)


def test_create_notices_what_the_token_and_the_first_look_did_not_show(hub, target):
    hub.fail("POST", "/repos/create", 403, message="Not allowed")
    assert "may not write" in refusal(target().create)
    late = target()
    hub.add_repo(OUT)
    assert "is public" in refusal(late.create)
    late.abandon()
    assert hub.repo(OUT)
    hub.fail("GET", "/auth-check/write", 403)
    assert "may not write" in refusal(target, private=False)


def test_abandon_deletes_only_an_empty_repo_of_its_own_making(hub, target, staging):
    hub.fail("POST", "/repos/create", drop="after")
    first = target()
    first.create()
    second = target()
    second.create()
    second.abandon()
    assert hub.repo(OUT)
    first.abandon()
    assert hub.repo(OUT) is None
    commit(first, staging)
    first.abandon()
    assert published(hub) == NEW


def test_a_conflict_that_never_ends_is_given_up_on(hub, target):
    busy = "Cannot create repo: another conflicting operation is in progress"
    hub.fail("POST", "/repos/create", 409, message=busy, times=None)
    with pytest.raises(Interrupted):
        target().create()


def test_files_uploaded_by_an_earlier_process_join_one_commit(hub, target, staging):
    earlier = target()
    assert earlier.upload(staging / "config.json", "config.json") is None
    saved = json.dumps(dataclasses.asdict(earlier.upload(staging / WEIGHTS, WEIGHTS)))
    (staging / WEIGHTS).unlink()
    assert not hub.commits(OUT)

    sha = commit(target(), staging, [Uploaded(**json.loads(saved))], "Add the model")

    assert [(c.sha, c.message) for c in hub.commits(OUT)] == [(sha, "Add the model")]
    assert published(hub) == NEW
    assert len(hub.seen("PUT")) == 1


def test_an_upload_that_the_hub_lost_starts_the_job_afresh(hub, target, staging):
    uploaded = target().upload(staging / WEIGHTS, WEIGHTS)
    (staging / WEIGHTS).unlink()
    hub.repo(OUT).uploads.clear()
    assert "Run the job again" in refusal(commit, target(), staging, [uploaded])
    assert not hub.commits(OUT)


def test_overwriting_removes_stale_weights_and_our_old_files(hub, target, staging):
    ours = output(["config.json", "chat_template.jinja", "unet/config.json"], "old")
    shards = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    stale = dict.fromkeys([*shards, "pytorch_model.bin"], "old")
    mine = {"training_args.bin": "mine", "runs/model.safetensors": "mine", ".gitignore": "*.json"}
    mine |= {"mmproj-F16.gguf": "mine", "voice.safetensors": "mine"}
    hub.add_repo(OUT, ours | stale | mine, private=True)
    commit(target(), staging, overwrite=True)
    assert published(hub) == NEW | mine
    assert len(hub.commits(OUT)) == 2


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json"])
def test_overwriting_spares_an_edited_config_and_an_adapter(hub, target, name):
    hub.add_repo(OUT, output(["config.json", WEIGHTS], "old") | {name: "mine"}, private=True)
    assert f"holds {name}" in refusal(changes, target(), NEW)


@pytest.mark.parametrize(
    "fault",
    [{"status": 429}, {"status": 500}, {"drop": "before"}, {"drop": "middle"}, {"drop": "after"}],
)
def test_a_failure_of_every_call_still_ends_in_one_commit(hub, target, staging, fault, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    calls = ("whoami", "/create", "/auth-check", "/tree/", "/preupload/", "/batch", "^/lfs/")
    faults = [hub.fail("*", call, **fault) for call in (*calls, "validate-yaml", "/commit/")]
    sha = commit(target(), staging)
    assert [fault.hits for fault in faults] == [1] * len(faults)
    assert [commit.sha for commit in hub.commits(OUT)] == [sha]
    assert published(hub) == NEW


@pytest.mark.parametrize("call", ["/preupload/", "^/lfs/", "validate-yaml", "/commit/"])
def test_a_lasting_failure_leaves_the_repo_empty_and_usable(hub, target, staging, call):
    hub.fail("*", call, 500, times=None)
    with pytest.raises(Interrupted, match="error 500"):
        commit(target(), staging)
    assert not hub.commits(OUT)
    hub.faults.clear()
    commit(target(), staging)
    assert published(hub) == NEW


@pytest.mark.parametrize("call", ["/preupload/", "/batch", "/resolve/", "/commit/"])
def test_a_token_that_expires_midway_interrupts(hub, target, token, staging, call):
    hub.add_repo(OUT, output(["config.json"], "old"), private=True)
    hub.fail("*", call, call=lambda request: hub.expire(token))
    with pytest.raises(Interrupted, match="expired"):
        commit(target(), staging, overwrite=True)
    assert len(hub.commits(OUT)) == 1


@pytest.mark.parametrize("moment", ["/preupload/", "/commit/"])
def test_someone_elses_commit_is_not_overwritten(hub, target, staging, moment):
    hub.fail("POST", moment, call=lambda request: hub.add_repo(OUT, {"config.json": "theirs"}))
    with pytest.raises(Interrupted):
        commit(target(), staging)
    assert published(hub) == {"config.json": "theirs"}


def test_a_repo_made_public_meanwhile_gets_no_private_weights(hub, target, staging):
    private = target()
    private.create()
    hub.repo(OUT).private = False
    with pytest.raises(BitkilnError, match="is public"):
        commit(private, staging)
    assert not hub.commits(OUT)


def test_a_card_that_the_hub_rejects_is_a_refusal(target, staging):
    (staging / "README.md").write_text("---\n- a list\n---\n")
    assert "must be a mapping" in refusal(commit, target(), staging)


def test_a_failing_xet_upload_interrupts(hub, target, staging, monkeypatch):
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.fail("GET", "xet-write-token", 500, times=None)
    with pytest.raises(Interrupted, match="Could not upload"):
        target().upload(staging / WEIGHTS, WEIGHTS)
    assert hub.seen("GET", "xet-write-token")


def test_default_names_are_always_valid():
    assert default_repo_name("HuggingFaceTB/SmolLM2-1.7B", "nf4") == "SmolLM2-1.7B-nf4"
    assert default_repo_name("my model (v2)", "q4_0") == "my-model-v2-q4_0"
    chance = random.Random(0)
    for _ in range(2000):
        name = "".join(chance.choices("ab1-._ /é", k=chance.choice([0, 1, 5, 200])))
        validate_repo_id(default_repo_name(name, "w4a16"))
