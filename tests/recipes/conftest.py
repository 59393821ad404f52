import os
from pathlib import Path

import pytest
from pin_continual import write_digits

from growkit import recipes


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("digits"))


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
