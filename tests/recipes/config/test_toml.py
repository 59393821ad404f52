"""Settings in a TOML file."""

import json

import pytest
from growkit.recipes.config.files import read_toml
from growkit.recipes.training.configuration import resolve
from run_support import call

TOML = (
    '# A run.\nscenario = "class-mnist"\nmethod = "ewc"\nbatch-size = 32\nlr = 1\ngroups = [[0, 1], [2, 3]]\n'
)


@pytest.mark.parametrize("text", [TOML, "\ufeff" + TOML.replace("\n", "\r\n"), TOML.replace("\n", " \n\n\t")])
def test_toml_as_people_save_it(tmp_path, text):
    (tmp_path / "my run.toml").write_bytes((text + 'data_dir = "my data"').encode())
    config = resolve(read_toml(tmp_path / "my run.toml"))
    assert (config.method, config.batch_size, config.lr, config.groups) == ("ewc", 32, 1.0, "0,1/2,3")
    assert config.data_dir == str(tmp_path / "my data")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((TOML + "epoch = 2").encode(), "did you mean 'epochs'"),
        ((TOML + 'epochs = "2"').encode(), "epochs must be a whole number"),
        ((TOML + "[training]\nepochs = 2").encode(), "in no [table]"),
        ((TOML + "batch_size = 8").encode(), "twice"),
        ((TOML + 'data_dir = "C:\\Users"').encode(), "line 7"),
        (TOML.replace("ewc", "EWC").encode(), "did you mean 'ewc'"),
        (TOML.encode("utf-16"), "not UTF-8"),
        pytest.param(f"{TOML}name = {'[' * 5000}{']' * 5000}".encode(), "run.toml is not", id="deep"),
        pytest.param(f"{TOML}seed = {'9' * 5000}".encode(), "run.toml is not", id="long"),
        (TOML.replace("lr = 1", "lr = 1" + "0" * 400).encode(), "lr must be"),
    ],
)
def test_a_mistake_in_a_toml_file_is_named(tmp_path, data, message):
    (tmp_path / "run.toml").write_bytes(data)
    refused = call("run", tmp_path / "run.toml")
    assert (refused.exit_code, message in refused.stderr) == (1, True), refused.stderr


def test_flags_override_the_file(digits, tmp_path):
    (tmp_path / "run.toml").write_text(TOML + 'out = "here"\nwidth = 8')
    assert call("run", tmp_path / "run.toml", "--lr", 0.02, "--data-dir", digits).exit_code == 0
    config = json.loads((tmp_path / "here" / "config.json").read_text())["config"]
    assert (config["lr"], config["width"]) == (0.02, 8)
