"""What the tests of the files that tools/pin_release.py stored share."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from growkit.cli.main import growkit as command

HERE = Path(__file__).parent


def pinned(*patterns):
    """Run a test on each `path` that matches a pattern in a release's folder."""
    found = [sorted(HERE.glob(f"[0-9]*/{pattern}")) for pattern in patterns]
    assert all(found), f"no release has one of {patterns}"
    paths = [path for matches in found for path in matches]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.relative_to(HERE).as_posix())


def succeeds(*words):
    done = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output
