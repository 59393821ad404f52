"""The benchmarks that take hours, at toy size."""

import json
from dataclasses import replace
from pathlib import Path

import gpu
import growth_arms
import growth_saving
import pytest
import torch
from growth_tasks import SIZES
from PIL import Image
from pin_continual import write_digits


@pytest.fixture
def data(tmp_path):
    (tmp_path / "gutenberg").mkdir()
    (tmp_path / "gutenberg" / "book.txt").write_text(Path(__file__).read_text())
    for split in ("train", "test"):
        for label in range(10):
            (folder := tmp_path / "cifar10" / split / str(label)).mkdir(parents=True)
            for number in range(3):
                Image.effect_noise((8, 8), 20 + 5 * label).save(folder / f"{number}.png")
    return write_digits(tmp_path)


@pytest.mark.parametrize("task", ["text", "images"])
def test_every_arm_of_the_growth_benchmark_spends_the_same_flops(task, data, capsys):
    file = data / "growth.jsonl"
    options = [data, "--size", "toy", "--task", task, "--trials", 1, "--seeds", 1, "--results", file]
    for _ in range(2):
        growth_saving.main([*map(str, options), "--longer", "2"])
    runs = [json.loads(line) for line in file.read_text().splitlines()]
    assert len(runs) == len(growth_arms.ARMS) + len(SIZES["toy"][task].rates)
    for run in runs:
        assert run["flops"] / run["key"]["budget"] == pytest.approx(runs[0]["flops"], rel=0.1)
    assert "| hypercloning | 1 |" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["text", "images"])
def test_the_benchmarks_hypercloning_keeps_the_function(task, data):
    task = replace(SIZES["toy"][task], data=data)
    small = task.build(task.width // 2, task.depth)
    wide, _ = growth_arms._clone(task, small, None)
    assert task.score(wide, "test") == pytest.approx(task.score(small, "test"), abs=1e-5)
    assert not torch.equal(*list(wide.parameters())[3].chunk(2))


def test_a_saving_is_read_off_between_budgets():
    scratch = {4: 1.6, 16: 1.4}
    assert [growth_saving.saving(loss, scratch) for loss in (1.7, 1.5, 1.3)] == ["below 1", "2.00", "above 4"]


def test_the_gpu_parts_say_when_there_is_no_gpu(data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu.main([str(data), "--out", str(data / "out")])
    assert not (data / "out").exists()


def test_the_gpu_parts_are_rehearsed_and_not_repeated(data, capsys):
    done = ["tests", "trainer", "growth", "table4-mnist", "split-cifar10", "saving-text"]
    arguments = [str(data), "--rehearse", "--out", str(data), "--only", "table3-domainnet", *done]
    gpu.main(arguments)
    assert sorted(file.stem for file in data.glob("rehearsal/*.txt")) == sorted(done)
    assert "[Split CIFAR-10]" in (data / "rehearsal" / "paper" / "results.md").read_text()
    assert "table3-domainnet is passed over" in capsys.readouterr().out
    gpu.main(arguments)
    assert capsys.readouterr().out.count("== ") == 1
