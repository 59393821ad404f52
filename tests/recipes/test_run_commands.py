"""`growkit run`, `report` and `reproduce`, as a user types them."""

import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner
from growkit.cli.main import growkit
from growkit.recipes.errors import RunError
from growkit.recipes.experiments import SIZES, Experiment, experiments
from growkit.recipes.reproduction import Reproduction
from growkit.recipes.results import read_file
from growkit.recipes.settings import read_toml, resolve

from growkit import recipes

DOCS = Path(__file__).parents[2] / "docs"
TOML = (
    '# A run.\nscenario = "class-mnist"\nmethod = "ewc"\nbatch-size = 32\nlr = 1\ngroups = [[0, 1], [2, 3]]\n'
)


def call(*words):
    return CliRunner().invoke(growkit, [str(word) for word in words], catch_exceptions=False)


@pytest.fixture
def command(digits, tmp_path):
    small = ("--tasks", 2, "--width", 16, "--data-dir", digits, "--out", tmp_path / "run")
    return lambda *more: call("run", "permuted-mnist", *small, *more)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_writes_its_result_and_is_never_overwritten(command, tmp_path):
    assert "AAC" in command().stdout
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert {"accuracy", "aac", "bwt", "fwt", "params", "just_learned", "epochs", "growth"} <= result.keys()
    assert result["config"]["method"] == "sparsegrow"
    before = contents(tmp_path / "run")
    assert command("--resume").exit_code == call("run", "--resume", "--out", tmp_path / "run").exit_code == 0
    for more, message in [
        ((), "pass --resume"),
        (("--resume", "--lr", 0.5), "lr is 0.01 there and 0.5 here"),
    ]:
        refused = command(*more)
        assert (refused.exit_code, message in refused.stderr) == (1, True)
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("more", "status", "message"),
    [
        (("--method", "sparsgrow"), 2, "sparsegrow"),
        (("--data-dir", "nowhere"), 1, "MNIST is not in"),
        (("--tasks", 0), 1, "tasks must be at least 1"),
        (("--lr", "nan"), 1, "lr must be"),
        (("--alpha", 1, "--density", 0.1), 1, "not both"),
        (("--method", "sgd", "--channels", 4), 1, "set growth to widen"),
        (("--method", "sgd", "--growth", "auto"), 1, "free capacity"),
        (("--grow-after", 7), 1, "task 7 of 2"),
        (("--device", "abacus"), 1, "abacus"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(command, tmp_path, more, status, message):
    refused = command(*more)
    assert (refused.exit_code, message in refused.stderr) == (status, True), refused.stderr
    assert not (tmp_path / "run").exists()


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_epoch(command, tmp_path):
    refused = command("--method", "ewc", "--strength", 2e9, "--batch-size", 16)
    assert (refused.exit_code, "NaN or infinite in task 2" in refused.stderr) == (1, True)
    assert sorted(contents(tmp_path / "run")) == ["checkpoint.safetensors", "config.json"]
    assert "has not finished" in call("report", tmp_path / "run").stderr


def test_moved_data_is_found_and_other_data_is_refused(run, digits, tmp_path):
    folder = run(tasks=1)["folder"]
    raw = shutil.copytree(digits, tmp_path / "moved") / "MNIST" / "raw"
    assert len(recipes.load_test_sets(folder, raw)) == 1
    for kind in ("images-idx3", "labels-idx1"):
        shutil.copy(raw / f"train-{kind}-ubyte.gz", raw / f"t10k-{kind}-ubyte.gz")
    with pytest.raises(RunError, match="not what the run"):
        recipes.load_test_sets(folder, raw)


@pytest.mark.parametrize("name", ["config.json", "result.json"])
def test_a_newer_run_format_is_refused(command, tmp_path, name):
    command()
    file = tmp_path / "run" / name
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    assert "upgrade" in command("--resume").stderr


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
    ],
)
def test_a_mistake_in_a_toml_file_is_named(tmp_path, data, message):
    (tmp_path / "run.toml").write_bytes(data)
    refused = call("run", tmp_path / "run.toml")
    assert (refused.exit_code, message in refused.stderr) == (1, True), refused.stderr


def test_flags_override_the_file(digits, tmp_path):
    (tmp_path / "run.toml").write_text(TOML + 'out = "here"\nwidth = 8')
    assert call("run", "--config", tmp_path / "run.toml", "--lr", 0.02, "--data-dir", digits).exit_code == 0
    config = json.loads((tmp_path / "here" / "config.json").read_text())["config"]
    assert (config["lr"], config["width"]) == (0.02, 8)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_report_averages_seeds_and_keeps_names_as_text(run, tmp_path):
    name = "=1+1 <script>$\\x$</script> | [/b]"
    seeds = [run(name=name, seed=seed)["aac"] for seed in (0, 1)]
    for channels in (1, 3):
        run(channels=channels, grow_after=1)
    files = {kind: tmp_path / f"report.{kind}" for kind in ("markdown", "csv", "html")}
    shown = call("report", tmp_path, *(word for kind, file in files.items() for word in (f"--{kind}", file)))
    assert "<script>" in shown.stdout
    rows = list(csv.DictReader(files["csv"].read_text().splitlines()))
    assert [row["method"] for row in rows][::2] == [f"'{name}", "sparsegrow + widen + warm-up (channels 3)"]
    assert float(rows[0]["aac"]) == pytest.approx(sum(seeds) / 2, abs=1e-6)
    assert float(rows[0]["aac_sd"]) == pytest.approx(abs(seeds[0] - seeds[1]) / 2**0.5, abs=1e-6)
    assert r"\<script\>\$\\x\$\</script\> \| \[/b\]" in files["markdown"].read_text()
    page = Page(files["html"].read_text())
    assert name in page.texts
    assert [found["src"][:10] for tag, found in page.tags if "src" in found or tag == "script"] == [
        "data:image"
    ] * 6


def test_runs_of_other_protocols_get_tables_of_their_own(run, tmp_path):
    run(tasks=1), run(tasks=2), run(tasks=2, validate=True)
    assert call("report", tmp_path).stdout.count("permuted-mnist") == 3
    (tmp_path / "run0" / "result.json").write_text('{"version": 1, "config": {}}')
    assert "not a whole result" in call("report", tmp_path).stderr


@pytest.mark.parametrize("size", SIZES)
def test_every_experiment_is_valid_and_tunes_all_methods_alike(size):
    for experiment in experiments(size):
        assert len({len(trials) for trials in experiment.trials.values()}) <= 1
        for row in experiment.rows.values():
            for trial in experiment.trials[row["method"]] if experiment.trials else [{}]:
                assert resolve({**experiment.protocol, **trial, **row}).method == row["method"]


def test_a_reproduction_tunes_on_validation_and_repeats_nothing(small, tmp_path):
    trials = {"sgd": [{"lr": 1e-6}, {"lr": 0.03}, {"lr": 1e9}]}
    experiment, said = Experiment("demo", "Demo", small, {"SGD": {"method": "sgd"}}, (0, 1), trials), []
    for _ in range(2):
        Reproduction(tmp_path, {}, lambda *_: None, said.append).run(experiment)
    assert len(said) == 5
    results = read_file(tmp_path / "results" / "demo.jsonl")
    assert [(r["config"]["seed"], r["config"]["lr"], r["config"]["validate"]) for r in results] == [
        (0, 0.03, False),
        (1, 0.03, False),
    ]
    assert results[0]["tuning"][2]["aac"] is None
    assert all(
        read_file(file)[0]["config"]["validate"] for file in tmp_path.glob("demo/tuning/*/result.json")
    )


def test_the_results_page_in_the_docs_is_what_its_result_files_give(tmp_path):
    shutil.copytree(DOCS / "results", tmp_path / "results")
    assert call("reproduce", "cpu", "--page-only", "--out", tmp_path).exit_code == 0
    assert (tmp_path / "results.md").read_text() == (DOCS / "results.md").read_text()
