"""Programs that follow a release's manual still run. tests/test_examples.py runs its examples/ too."""

import json

from manual import run_page
from pinned_interface import interface
from releases import pinned

# Each has its upgrade step in CHANGELOG.md. An argument is named as `function(argument)`.
REMOVED = {
    "growkit run --config",
    "growkit run --reading",
    "growkit run --validation",
    "growkit run --no-validation",
    "growkit.SparseGrow(reading)",
}


@pinned("programs/*.py")
def test_the_programs_of_the_manual_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(path, path.read_text())


def broken_arguments(old, new):
    """Those that moved, went, got another default, or are new and required."""
    defaults = {name: default for name, _, default in new}
    places = [name for name, by_position, _ in new if by_position]
    for place, (name, by_position, default) in enumerate(old):
        now = defaults.pop(name, None)
        has_moved = by_position and places[place : place + 1] != [name]
        # A default of None stands for a value that is chosen later.
        keeps_default = not default or now == default or (now and "None" in (now, default))
        if now is None or has_moved or not keeps_default:
            yield name
    yield from (name for name, default in defaults.items() if not default)


@pinned("interface.json")
def test_every_name_argument_and_flag_is_still_there(path):
    today, broken = interface(), set()
    for name, old in json.loads(path.read_text()).items():
        if (new := today.get(name)) is None:
            broken.add(name)
        elif isinstance(old, list):
            broken |= {f"{name}({argument})" for argument in broken_arguments(old, new)}
        elif old["takes"] != new["takes"] or (new["choices"] and set(old["choices"]) - set(new["choices"])):
            broken.add(name)
    assert broken - REMOVED == set()
