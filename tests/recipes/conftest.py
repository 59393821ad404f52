import gzip
import os
import struct
from pathlib import Path

import pytest
import torch

from growkit import recipes


def write_idx(path, tensor):
    header = struct.pack(f">{tensor.ndim + 1}I", 0x800 + tensor.ndim, *tensor.shape)
    path.write_bytes(gzip.compress(header + tensor.to(torch.uint8).numpy().tobytes()))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """Ten noisy 8×8 patterns, in MNIST's files."""
    root, generator = tmp_path_factory.mktemp("digits"), torch.Generator().manual_seed(0)
    (folder := root / "MNIST" / "raw").mkdir(parents=True)
    patterns = (torch.rand(10, 8, 8, generator=generator) < 0.25) * 200
    for part, count in (("train", 400), ("t10k", 100)):
        labels = torch.arange(count) % 10
        noise = torch.randint(56, (count, 8, 8), generator=generator)
        write_idx(folder / f"{part}-images-idx3-ubyte.gz", patterns[labels] + noise)
        write_idx(folder / f"{part}-labels-idx1-ubyte.gz", labels)
    return root


@pytest.fixture(scope="session")
def small(digits):
    """The settings of a run that takes a fraction of a second."""
    sizes = {"tasks": 3, "width": 32, "epochs": 2, "batch_size": 32, "samples": 64, "generator_width": 4}
    return {"scenario": "permuted-mnist", "data_dir": str(digits), "lr": 0.03, "device": "cpu", **sizes}


@pytest.fixture
def run(small, tmp_path):
    """Each call is a new run, unless it names a folder."""

    def run(out=None, **settings):
        out = out or tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        return {**recipes.run(out=out, **{**small, **settings}), "folder": out}

    return run


@pytest.fixture(scope="session")
def real_data():
    if "GROWKIT_TEST_DATA" not in os.environ:
        pytest.skip("needs real data; set GROWKIT_TEST_DATA to a folder with MNIST/raw")
    return Path(os.environ["GROWKIT_TEST_DATA"])
