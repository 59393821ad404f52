"""Shards are written a tensor at a time, and must be what safetensors reads."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from growkit import GrowkitError
from growkit.progress import listening
from growkit.store.stored_tensors import tensors_in
from growkit.store.writing import INDEX, check_shards, write_shards

TENSORS = {
    "mask": torch.tensor([True, False, True]),
    "half": torch.randn(3, 5).bfloat16(),
    "größe": torch.randn(4, 3, dtype=torch.float64).T,
    "count": torch.tensor(7),
    "empty": torch.zeros(0, 2),
    "last": torch.randn(2, requires_grad=True),
}
PLACES = dict.fromkeys(TENSORS, "a.safetensors") | {"last": "b.safetensors"}


def test_tensors_of_any_dtype_and_layout_read_back(tmp_path):
    heard = []
    with listening(lambda *progress: heard.append(progress[1:])):
        write_shards(tmp_path, PLACES, TENSORS, TENSORS.get)
    found = load_file(tmp_path / "a.safetensors") | load_file(tmp_path / "b.safetensors")
    torch.testing.assert_close(found, TENSORS, rtol=0, atol=0)
    assert json.loads((tmp_path / INDEX).read_text())["metadata"]["total_size"] == 3 + 30 + 96 + 8 + 8
    assert set(heard) == {(0, 1)}


@pytest.mark.parametrize("kernel", ["copies", "copies a little", "can't"])
def test_a_tensor_that_stays_is_copied_from_file_to_file(kernel, tmp_path, monkeypatch):
    def copy(source, target, size, start, offset):
        if kernel == "can't" or offset != places.setdefault(target, offset):
            raise OSError("another file system")
        return os.pwrite(target, os.pread(source, 3, start), offset)

    if kernel != "copies":
        monkeypatch.setattr(os, "copy_file_range", copy, raising=False)
    tensors, places = {key: torch.randn(50, 41) for key in "abc"}, {}
    save_file(tensors, tmp_path / "old.safetensors")
    mixed = tensors_in(tmp_path / "old.safetensors") | {"b": tensors["b"]}
    shards = dict.fromkeys("cba", "new.safetensors")
    check_shards(tmp_path, shards, write_shards(tmp_path, shards, tensors, mixed.get))
    torch.testing.assert_close(load_file(tmp_path / "new.safetensors"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("place", [-1, -5000, -9000])
def test_one_wrong_bit_in_a_shard_is_found(place, tmp_path):
    tensors, shards = {"a": torch.randn(50, 50)}, {"a": "a.safetensors"}
    sums = write_shards(tmp_path, shards, tensors, tensors.get)
    data = bytearray((tmp_path / "a.safetensors").read_bytes())
    data[place] ^= 1
    (tmp_path / "a.safetensors").write_bytes(data)
    with pytest.raises(GrowkitError, match="read back"):
        check_shards(tmp_path, shards, sums)


def test_a_failure_on_another_thread_is_raised(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="no space"):
        write_shards(tmp_path, PLACES, TENSORS, TENSORS.get)
    assert not (tmp_path / INDEX).exists()


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_any_number_of_shards_is_written_side_by_side(count, tmp_path):
    tensors = {f"t{n}": torch.randn(n * 37 % 101, 40) for n in range(40)}
    shards = {key: f"{n * count // 40}.safetensors" for n, key in enumerate(tensors)}
    check_shards(tmp_path, shards, write_shards(tmp_path, shards, tensors, tensors.get))
    found = {key: t for shard in set(shards.values()) for key, t in load_file(tmp_path / shard).items()}
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
