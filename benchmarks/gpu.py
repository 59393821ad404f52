"""Everything that needs a GPU, in parts that resume: `make gpu DATA=folder`.

DATA has MNIST/raw, cifar10/{train,test} as image folders, and gutenberg/. Each finished part leaves its
output in OUT/PART.txt, and is not run again. The paper's tables end in OUT/paper/results.md.
"""

import argparse
import io
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import growth_saving
import schedule_search
import torch
import torchvision
import trainer_epoch
from growkit.recipes.errors import DataError
from growkit.recipes.paper.experiments import experiments
from growkit.recipes.paper.reproduction import Reproduction
from growkit.recipes.paper.results_page import write_results_page

import growkit
from growkit.models import ResNet18

ROOT = Path(__file__).parents[1]
TOY = {"width": 2, "epochs": 1, "train_size": 32, "test_size": 8, "image_size": 8, "batch_size": 16}


def tests(options):
    files = [file for file in (ROOT / "tests").rglob("test_*.py") if "mark.cuda" in file.read_text()]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "cuda", *files], cwd=ROOT, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}The CUDA tests fail.")
    print(done.stdout)


def trainer(options):
    trainer_epoch.loop(str(options.data), *((64, 2) if options.rehearse else (60000, 64)))


def growth(options):
    for dtype in (torch.float32, torch.bfloat16):
        model = ResNet18(3, width=2) if options.rehearse else torchvision.models.resnet50()
        model.to(options.device, dtype)
        x = torch.randn(2, 3, *[8 if options.rehearse else 224] * 2).to(options.device, dtype)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for grow in (growkit.expand, growkit.deepen, None):
            model(x).sum().backward()
            optimizer.step()
            if grow:
                began = time.perf_counter()
                model = grow(model, x, 2, optimizer=optimizer)
                assert {(p.device.type, p.dtype) for p in model.parameters()} == {(options.device, dtype)}
                seconds, found = time.perf_counter() - began, growkit.report(model).difference
                print(f"{grow.__name__}, {dtype}: {seconds:.1f} s, difference {found:.1e}")


def fsdp(options):
    """The example, on every GPU."""
    ranks = ["--standalone", f"--nproc-per-node={max(torch.cuda.device_count(), 1)}"]
    script = [ROOT / "examples" / "grow_under_fsdp.py", ROOT / "README.md", *["--steps=4"] * options.rehearse]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *ranks, *script], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}Growth under FSDP2 fails.")
    print(done.stdout)


def paper(experiment, options):
    if options.rehearse:
        first = dict(list(experiment.rows.items())[:1])
        experiment = replace(experiment, protocol=experiment.protocol | TOY, rows=first, trials={})
    shared = {"data_dir": options.data, "device": options.device}
    Reproduction(options.out / "paper", shared, lambda *_: None, print).run(experiment)
    write_results_page(options.out / "paper", "paper")


def saving(task, options):
    size = ["toy", "--arms", "schedule", "--trials", 1, "--seeds", 1] if options.rehearse else ["gpu"]
    files = ["--results", options.out / "growth.jsonl", "--picture", options.out / f"growth-{task}.png"]
    growth_saving.main(list(map(str, [options.data, "--task", task, *files, "--size", *size])))


def stages(options):
    size = "toy" if options.rehearse else "gpu"
    schedule_search.main(
        [str(options.data), "--size", size, "--results", str(options.out / "schedule.jsonl")]
    )


PARTS = {
    "tests": tests,
    "trainer": trainer,
    "growth": growth,
    "fsdp": fsdp,
    **{experiment.key: partial(paper, experiment) for experiment in experiments("paper")},
    **{f"saving-{task}": partial(saving, task) for task in ("text", "images")},
    "stages": stages,
}


class Echo(io.StringIO):
    def write(self, text):
        sys.__stderr__.write(text)
        return super().write(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=0, help="stop after this long; call again to go on")
    parser.add_argument("--rehearse", action="store_true", help="at toy size, and on the CPU if need be")
    options = parser.parse_args(arguments)
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.device == "cpu" and not options.rehearse:
        sys.exit("torch finds no CUDA GPU here, so nothing was run. --rehearse tries the parts on the CPU.")
    options.out /= "rehearsal" * options.rehearse
    options.out.mkdir(parents=True, exist_ok=True)
    if options.minutes:
        signal.signal(signal.SIGALRM, lambda *_: sys.exit("Time is up. The same command goes on from here."))
        signal.setitimer(signal.ITIMER_REAL, 60 * options.minutes)
    for name in options.only:
        if (file := options.out / f"{name}.txt").exists():
            continue
        print(f"== {name}", flush=True)
        try:
            with redirect_stdout(Echo()) as output:
                PARTS[name](options)
            file.write_text(output.getvalue())
        except DataError as error:
            print(f"{name} is passed over: {error}")


if __name__ == "__main__":
    main()
