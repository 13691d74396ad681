"""Publishing to a folder: all or nothing, and never at the cost of the user's own files."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.publish.folder import FolderTarget
from bitkiln.storage.repo import FolderRepo
from support.hub_outputs import output, read_tree, write_tree

NEW = output(["config.json", "model.safetensors", "vae/config.json"])
SHARDS = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
OLD = output(["config.json", "unet/config.json", *SHARDS], "old")
MINE = {"notes.txt": "mine", "my_lora.safetensors": "mine", "runs/model.safetensors": "mine"}


def target(path, overwrite=True, source=None):
    return FolderTarget(path, overwrite=overwrite, sources=[FolderRepo(source)] if source else [])


@pytest.fixture
def staging(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("job") / "staging", NEW)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_new_folder_appears_only_on_publishing(tmp_path, staging, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = target(" '~/deep/out/' ", overwrite=False)
    folder.check_names(list(NEW))
    assert not list(tmp_path.iterdir())
    folder.publish(staging)
    assert read_tree(folder.path) == NEW
    assert list((tmp_path / "deep").iterdir()) == [folder.path]


def test_an_empty_folder_is_filled_and_not_replaced(out, staging):
    out.mkdir()
    inode = out.stat().st_ino
    target(out, overwrite=False).publish(staging)
    assert (read_tree(out), out.stat().st_ino) == (NEW, inode)


def test_unusable_places_are_refused(tmp_path, out, monkeypatch):
    write_tree(out, MINE)
    cached = tmp_path / "models--acme--tiny" / "snapshots" / "abc" / "nf4"
    with pytest.raises(BitkilnError, match="overwrite=True"):
        target(out, overwrite=False)
    expected = {
        out / "notes.txt": "is a file",
        out / "notes.txt" / "below": "is a file",
        cached: "Hugging Face cache",
        "": "has no name",
        "a\0b": "cannot be used",
        3: "must be text",
    }
    for path, words in expected.items():
        with pytest.raises(BitkilnError, match=words):
            target(path)
    # Modes do not bind root, whom CI may run as.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(BitkilnError, match="cannot be written"):
        target(out / "below")


def test_the_source_is_refused_by_any_route(tmp_path):
    source = write_tree(tmp_path / "vae", {"config.json": "source", "unet/config.json": "source"})
    (tmp_path / "link").symlink_to(source)
    for path in (source, tmp_path / "link", source / "unet" / ".."):
        with pytest.raises(BitkilnError, match="is the source"):
            target(path, source=source)
    for path in (tmp_path, source / "unet"):
        with pytest.raises(BitkilnError, match="part of the source"):
            target(path, source=source).check_names(list(NEW))


def test_an_earlier_output_inside_the_source_can_be_overwritten(tmp_path, out, staging):
    write_tree(out, OLD)
    target(out, source=tmp_path).publish(staging)
    assert read_tree(out) == NEW


def test_overwriting_removes_our_old_files_and_no_others(out, staging):
    write_tree(out, OLD | MINE)
    target(out).publish(staging)
    assert read_tree(out) == NEW | MINE
    assert not (out / "unet").exists()


def test_an_edited_report_deletes_nothing_outside(tmp_path, out, staging):
    precious = write_tree(tmp_path / "precious", {"file": "kept"})
    names = ["../precious/file", str(precious / "file"), "link/file", "runs", ".git/HEAD", "", 4]
    write_tree(out, MINE | {".git/HEAD": "main", REPORT_FILE: json.dumps({"files": names})})
    (out / "link").symlink_to(precious)
    target(out).publish(staging)
    assert read_tree(precious) == {"file": "kept"}
    assert read_tree(out) == NEW | MINE | {".git/HEAD": "main"}


def test_a_replaced_link_is_not_written_through(tmp_path, out, staging):
    blobs = write_tree(tmp_path / "blobs", {"weights": "kept"})
    out.mkdir()
    (out / "model.safetensors").symlink_to(blobs / "weights")
    target(out).publish(staging)
    assert (read_tree(out), read_tree(blobs)) == (NEW, {"weights": "kept"})


@pytest.mark.parametrize("name", [*SHARDS, "adapter_config.json", "pytorch_model.bin"])
def test_foreign_weights_that_a_loader_would_take_are_refused(out, name):
    write_tree(out, {name: "mine"})
    with pytest.raises(BitkilnError, match=f"holds {name}"):
        target(out).check_names(list(NEW))
    target(out).check_names([*NEW, name])
    target(out).check_names(["model-q4_0.gguf", REPORT_FILE])


@pytest.mark.parametrize("name", ["config.json/inner", "vae"])
def test_something_in_the_way_is_refused(out, name):
    write_tree(out, {name: "mine"})
    with pytest.raises(BitkilnError, match="in the way"):
        target(out).check_names(list(NEW))


def test_a_folder_filled_meanwhile_is_left_alone_and_the_work_kept(out, staging):
    folder = target(out, overwrite=False)
    write_tree(out, OLD)
    with pytest.raises(Interrupted, match="overwrite=True"):
        folder.publish(staging)
    assert (read_tree(out), read_tree(staging)) == (OLD, NEW)


def test_a_failure_at_any_move_changes_nothing(out, staging, monkeypatch):
    write_tree(out, OLD | MINE)
    rename = Path.rename
    for failing in itertools.count():

        def flaky(source, to, moves=itertools.count(), failing=failing):  # noqa: B008
            if next(moves) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return rename(source, to)

        monkeypatch.setattr(Path, "rename", flaky)
        try:
            target(out).publish(staging)
            break
        except Interrupted:
            assert (read_tree(out), read_tree(staging)) == (OLD | MINE, NEW)
    assert failing > len(OLD) + len(NEW)
    assert read_tree(out) == NEW | MINE


def test_another_filesystem_takes_a_copy_and_may_be_full(tmp_path, out, staging, monkeypatch):
    rename = Path.rename

    def within_one(source, to):
        if source.is_relative_to(tmp_path) != to.is_relative_to(tmp_path):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, to)

    def full(source, to):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "rename", within_one)
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="disk is full"):
        patch.setattr(shutil, "copyfile", full)
        target(out).publish(staging)
    assert not list(tmp_path.iterdir())
    target(out).publish(staging)
    assert read_tree(out) == NEW
