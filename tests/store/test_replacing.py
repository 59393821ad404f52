"""What a write does to the file that was there, and to what lies beside it."""

import os
import stat

import pytest
import torch
from support import images, mlp, small_cnn

import growkit
from growkit.reporting.picture import draw
from growkit.store.files import as_private_as, atomic


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_mask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("wanted", [0o640, 0o664, 0o400])
def test_a_replaced_file_keeps_its_permissions(wanted, tmp_path):
    growkit.save(mlp(3, 4), file := tmp_path / "model.safetensors")
    assert mode(file) == 0o644
    file.chmod(wanted)
    (link := tmp_path / "latest.safetensors").symlink_to(file)
    growkit.save(mlp(3, 5), link)
    assert mode(file) == wanted


def test_an_empty_private_folder_stays_private(tmp_path):
    (folder := tmp_path / "model").mkdir(0o700)
    growkit.save(mlp(3, 4), folder)
    assert (mode(folder), mode(folder / "growkit.safetensors")) == (0o700, 0o644)


def test_what_is_made_from_a_private_file_is_private(tmp_path):
    (source := tmp_path / "source").touch(0o640)
    with as_private_as(source, tmp_path.parents[-1]):
        growkit.save(mlp(3, 4), tmp_path / "first.safetensors")
    growkit.save(mlp(3, 4), tmp_path / "second.safetensors")
    assert [mode(tmp_path / f"{name}.safetensors") for name in ("first", "second")] == [0o640, 0o644]


def test_a_write_removes_what_dead_writers_left_and_not_what_live_ones_have(tmp_path):
    (dead := tmp_path / ".growkit-abc.partial" / "unfinished").mkdir(parents=True)
    (dead / "model.safetensors").write_bytes(b"half")
    (tmp_path / "notes.partial").mkdir()
    with atomic(tmp_path / "slow.txt") as slow:
        slow.write_text("whole")
        growkit.save(mlp(3, 4), tmp_path / "quick.safetensors")
    assert sorted(os.listdir(tmp_path)) == ["notes.partial", "quick.safetensors", "slow.txt"]


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_picture_replaces_only_an_earlier_picture(suffix, tmp_path):
    (photo := tmp_path / f"photo.{suffix}").write_bytes(b"a holiday")
    graph = growkit.analyze(mlp(3, 4, 2), torch.randn(2, 3))
    with pytest.raises(growkit.GrowkitError, match="did not draw"):
        draw(graph, "first", photo)
    assert photo.read_bytes() == b"a holiday"
    draw(graph, "first", picture := tmp_path / f"groups.{suffix}")
    first = picture.read_bytes()
    draw(growkit.analyze(small_cnn(), images()), "second", picture)
    assert picture.read_bytes() != first
