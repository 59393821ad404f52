"""Shards are written a tensor at a time, and must be what safetensors reads."""

import json

import pytest
import torch
from safetensors.torch import load_file

from growkit.progress import listening
from growkit.store.writing import INDEX, write_shards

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
    assert heard == [(0, 2), (1, 2)]


def test_a_failure_on_another_thread_is_raised(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="no space"):
        write_shards(tmp_path, PLACES, TENSORS, TENSORS.get)
    assert not (tmp_path / INDEX).exists()
