"""`growkit reproduce`."""

import shutil
from pathlib import Path

import pytest
from growkit.recipes.paper.experiments import SIZES, Experiment, experiments
from growkit.recipes.paper.reproduction import Reproduction
from growkit.recipes.reporting.results import read_file
from growkit.recipes.training.configuration import resolve
from run_support import call

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize("size", SIZES)
def test_every_experiment_is_valid_and_tunes_all_methods_alike(size):
    for experiment in experiments(size):
        assert len({len(trials) for trials in experiment.trials.values()}) <= 1
        for row in experiment.rows.values():
            for trial in experiment.trials.get(row["method"], [{}]):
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
    shutil.copytree(DOCS / "results", tmp_path / "results", ignore=shutil.ignore_patterns("*.md"))
    assert call("reproduce", "cpu", "--page-only", "--out", tmp_path).exit_code == 0
    for page in tmp_path.rglob("*.md"):
        assert page.read_text() == (DOCS / page.relative_to(tmp_path)).read_text()


def test_a_page_of_the_users_own_is_not_written_over(tmp_path):
    shutil.copytree(DOCS / "results", tmp_path / "results")
    (tmp_path / "results.md").write_text("# Results\n\nOf my thesis.\n")
    assert "written over" in call("reproduce", "cpu", "--page-only", "--out", tmp_path).stderr
    assert "thesis" in (tmp_path / "results.md").read_text()
