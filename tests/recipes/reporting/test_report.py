"""`growkit report`."""

import csv
import json
import shutil
from html.parser import HTMLParser

import pytest
from growkit.recipes.reporting.results import group_runs, read_results
from run_support import call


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


def test_details_explain_a_run(run, tmp_path):
    result = run(scenario="class-mnist", groups="0,1/2,3", tasks=2, method="sparsegrow-routed", density=0.3)
    assert [value is None for value in result["class_accuracy"]] == [False] * 4 + [True] * 6
    assert sum(result["class_accuracy"][:4]) / 4 == pytest.approx(result["aac"])
    assert [sum(row) for row in result["router"]["confusion"]] == pytest.approx([1, 1])
    assert result["free"]["hidden.0.weight"] == pytest.approx(0.4, abs=0.1)
    files = ("--markdown", tmp_path / "a.md", "--html", tmp_path / "a.html")
    shown = call("report", result["folder"], "--details", *files).stdout
    for text in (shown, *(file.read_text() for file in files[1::2])):
        assert all(part in text for part in ("After task", "by class", "router picks", "hidden.0.weight"))
    assert "2: 2, 3 {:.3f} {:.3f}".format(*result["accuracy"][1]) in " ".join(shown.split())
    assert "by class" not in call("report", result["folder"]).stdout


def test_only_other_seeds_on_the_same_data_share_a_row(run, tmp_path):
    folders = [run(tasks=1, seed=seed)["folder"] for seed in (0, 1, 1, 2)]
    for folder, edit in zip(folders[2:], ({"accuracy": [[0.123]]}, {"data": 7}), strict=True):
        (folder / "result.json").write_text(
            json.dumps(json.loads((folder / "result.json").read_text()) | edit)
        )
    shutil.copytree(folders[0], tmp_path / "run0 copy")
    sections = group_runs(read_results([tmp_path]))
    assert [[len(row.runs) for row in section.rows] for section in sections] == [[2, 1], [1]]
    assert "data 00000007" in sections[1].title


@pytest.mark.parametrize("kind", ["--markdown", "--csv", "--html"])
def test_a_report_replaces_an_earlier_one_and_nothing_else(run, tmp_path, kind):
    words = ("report", run(tasks=1)["folder"], "--details", kind, out := tmp_path / "out.txt")
    assert call(*words).exit_code == call(*words).exit_code == 0
    text = out.read_text() + "\nMy own remarks.\n" if kind == "--markdown" else "method,remark\n"
    out.write_text(text)
    assert "not a report" in call(*words).stderr
    assert out.read_text() == text
