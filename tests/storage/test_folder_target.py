"""Publishing to a folder: all or nothing, and never at the cost of the user's own files."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.publish.folder import FolderTarget
from bitkiln.storage.repo import FolderRepo
from support.hub_outputs import changes, output, paths_in, read_tree, without_manifest, write_tree

NEW = output(["config.json", "model.safetensors", "vae/config.json"])
SHARDS = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
OLD = output(["config.json", "unet/config.json", *SHARDS], "old")
MINE = {"notes.txt": "mine", "my_lora.safetensors": "mine", "runs/model.safetensors": "mine"}


def target(path, source=None):
    return FolderTarget(path, [FolderRepo(source)] if source else [])


def publish(folder, staging, overwrite=True):
    files = paths_in(staging)
    found = changes(folder, files, overwrite)
    folder.publish(files, found.deleted, found.contents)


@pytest.fixture
def staging(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("job") / "staging", NEW)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_new_folder_appears_only_on_publishing(tmp_path, staging, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = target(" '~/deep/out/' ")
    folder.check_names(list(NEW))
    assert not list(tmp_path.iterdir())
    publish(folder, staging, overwrite=False)
    assert read_tree(folder.path) == NEW
    assert list((tmp_path / "deep").iterdir()) == [folder.path]


def test_an_empty_folder_is_filled_and_not_replaced(out, staging):
    out.mkdir()
    inode = out.stat().st_ino
    publish(target(out), staging, overwrite=False)
    assert (read_tree(out), out.stat().st_ino) == (NEW, inode)


def test_unusable_places_are_refused(tmp_path, out, monkeypatch):
    write_tree(out, MINE)
    cached = tmp_path / "models--acme--tiny" / "snapshots" / "abc" / "nf4"
    with pytest.raises(BitkilnError, match="overwrite=True"):
        changes(target(out), NEW, overwrite=False)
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
    for path in (tmp_path, source / "unet" / ".." / ".."):
        with pytest.raises(BitkilnError, match="part of the source"):
            target(path, source=source).check_names(list(NEW))


def test_an_earlier_output_inside_the_source_can_be_overwritten(tmp_path, out, staging):
    write_tree(out, OLD)
    publish(target(out, source=tmp_path), staging)
    assert read_tree(out) == NEW


def test_overwriting_removes_our_old_files_and_no_others(out, staging):
    write_tree(out, OLD | MINE)
    publish(target(out), staging)
    assert read_tree(out) == NEW | MINE
    assert not (out / "unet").exists()


def test_a_forged_report_deletes_nothing_outside(tmp_path, out, staging):
    precious = write_tree(tmp_path / "precious", {"file": "old link/file"})
    names = ["../precious/file", str(precious / "file"), "link/file", "runs", ".git/HEAD", ""]
    forged = output(names, "old")[REPORT_FILE]
    write_tree(out, MINE | {".git/HEAD": "old .git/HEAD", REPORT_FILE: forged})
    (out / "link").symlink_to(precious)
    publish(target(out), staging)
    assert read_tree(precious) == {"file": "old link/file"}
    assert read_tree(out) == NEW | MINE | {".git/HEAD": "old .git/HEAD"}


@pytest.mark.parametrize("name", ["config.json", SHARDS[0], REPORT_FILE])
@pytest.mark.parametrize("manifest", [True, False])
def test_a_file_of_ours_that_was_edited_is_in_the_way(out, staging, name, manifest):
    old = OLD if manifest else without_manifest(OLD)
    edit = old[name].replace("old", "new").replace("nf4", "fp4")
    write_tree(out, old | {name: edit if manifest or name != REPORT_FILE else "Notes"})
    if not manifest:
        os.utime(out / name, (4e9, 4e9))
    with pytest.raises(BitkilnError, match="never replaced or deleted"):
        publish(target(out), staging)


def test_an_edited_file_that_the_new_output_does_not_need_stays(out, staging):
    write_tree(out, OLD | {"unet/config.json": "mine"})
    publish(target(out), staging)
    assert read_tree(out) == NEW | {"unet/config.json": "mine"}


def test_a_link_in_place_of_our_file_is_the_owners(tmp_path, out, staging):
    write_tree(out, OLD)
    (out / "config.json").rename(tmp_path / "moved")
    (out / "config.json").symlink_to(tmp_path / "moved")
    with pytest.raises(BitkilnError, match="holds config"):
        publish(target(out), staging)


@pytest.mark.parametrize("name", [*SHARDS, "adapter_config.json", "model.safetensors"])
def test_foreign_weights_that_a_loader_would_take_are_refused(out, name):
    write_tree(out, {name: "mine"})
    with pytest.raises(BitkilnError, match=f"holds {name}, which bitkiln did not write"):
        changes(target(out), NEW)
    assert not changes(target(out), ["model-q4_0.gguf", REPORT_FILE]).deleted


@pytest.mark.parametrize("name", ["config.json/inner", "vae"])
def test_something_in_the_way_is_refused(out, name):
    write_tree(out, {name: "mine"})
    with pytest.raises(BitkilnError, match="in the way"):
        target(out).check_names(list(NEW))


def test_a_file_that_appears_at_the_last_moment_is_left_alone(out, staging):
    found = changes(target(out), NEW)
    write_tree(out, {"config.json": "mine"})
    with pytest.raises(Interrupted, match="changed while"):
        target(out).publish(paths_in(staging), found.deleted, found.contents)
    assert (read_tree(out), read_tree(staging)) == ({"config.json": "mine"}, NEW)


def test_a_failure_at_any_move_changes_nothing(out, staging, monkeypatch):
    write_tree(out, OLD | MINE)
    rename = Path.replace
    for failing in itertools.count():

        def flaky(source, to, moves=itertools.count(), failing=failing):  # noqa: B008
            if next(moves) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return rename(source, to)

        monkeypatch.setattr(Path, "replace", flaky)
        try:
            publish(target(out), staging)
            break
        except Interrupted:
            assert (read_tree(out), read_tree(staging)) == (OLD | MINE, NEW)
    assert failing > len(OLD) + len(NEW)
    assert read_tree(out) == NEW | MINE


def test_another_filesystem_takes_a_copy_and_may_be_full(tmp_path, out, staging, monkeypatch):
    rename = Path.replace

    def within_one(source, to):
        if source.is_relative_to(tmp_path) != to.is_relative_to(tmp_path):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, to)

    def full(source, to):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", within_one)
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="disk is full"):
        patch.setattr(shutil, "copyfile", full)
        publish(target(out), staging)
    assert not list(tmp_path.iterdir())
    publish(target(out), staging)
    assert read_tree(out) == NEW
