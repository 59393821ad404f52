"""The command, as a user types it."""

from click.testing import CliRunner
from growkit.cli.main import growkit


def call(*words):
    return CliRunner().invoke(growkit, [str(word) for word in words], catch_exceptions=False)
