"""`growkit learn`, `predict` and `export` as a user runs them: accuracy, calibration, time and memory.

python benchmarks/photo_commands.py DATA WORK lessons --set cifar100 --model timm/resnet18.a1_in1k --order 0
python benchmarks/photo_commands.py DATA WORK scaling
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from photo_sets import SIZE, lessons, prepared, record
from PIL import Image
from safetensors import safe_open


class Cost(NamedTuple):
    cpu: float
    wall: float
    megabytes: float


def growkit(*arguments: object) -> Cost:
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "growkit.cli", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - began, usage.ru_maxrss / 1024)


def predicted(model: Path, folder: Path) -> tuple[list[dict[str, str]], Cost]:
    cost = growkit("predict", model, folder, "--csv", table := model.with_suffix(".csv"))
    with table.open() as file:
        return list(csv.DictReader(file)), cost


def calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    bins = np.minimum(scores * 10, 9).astype(int)
    return float(np.abs(np.bincount(bins, scores - right)).sum() / len(scores))


def run_lessons(root: Path, work: Path, model: str, order: int, onnx: bool) -> None:
    costs, source = [], [model, "--image-size", SIZE]
    for folder in lessons(root, order, work):
        out = folder.with_suffix(".safetensors")
        costs.append(growkit("learn", folder, "--model", *source, "-o", out))
        if isinstance(source[0], Path):
            source[0].unlink()
        source = [out]
    rows, predicting = predicted(out, root / "test")
    truth = np.array([Path(row["path"]).parent.name for row in rows])
    right, scores = truth == [row["label"] for row in rows], np.array([float(row["score"]) for row in rows])
    with safe_open(out, "np") as file:
        held_out = file.get_tensor("growkit.extra/classifier/held_out/was_right").mean()
    domains = {
        name: round(right[np.char.startswith(truth, name)].mean(), 4)
        for name in "123"
        if root.name == "domains"
    }
    record(
        set=root.name,
        model=model,
        method="grow",
        order=order,
        validation=float(held_out),
        test=float(right.mean()),
        by_domain=list(domains.values()),
        calibration_error=calibration_error(scores, right),
        first_lesson_cpu=round(costs[0].cpu),
        learn_cpu=round(sum(cost.cpu for cost in costs)),
        learn_wall=round(sum(cost.wall for cost in costs)),
        predict_cpu=round(predicting.cpu),
        peak_megabytes=round(max(cost.megabytes for cost in costs)),
        file_megabytes=round(out.stat().st_size / 1e6),
    )
    if onnx:
        compare_with_onnx(out, rows, model)


def compare_with_onnx(model: Path, rows: list[dict[str, str]], name: str) -> None:
    """This process never imports growkit or torch."""
    import onnxruntime

    growkit("export", model, "-o", exported := model.with_suffix(".onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported, options)
    classes, same, largest = json.loads(session.get_modelmeta().custom_metadata_map["classes"]), 0, 0.0
    for row in rows:
        image = Image.open(row["path"]).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC)
        scores = session.run(None, {"images": np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255})[
            0
        ][0]
        same += classes[scores.argmax()] == row["label"]
        largest = max(largest, abs(float(scores.max()) - float(row["score"])))
    record(check="onnx", model=name, images=len(rows), same_label=same, largest_difference=f"{largest:.0e}")


def run_scaling(root: Path, work: Path, model: str) -> None:
    """The same hundred classes with 5 and with 50 images each, after a first lesson of two classes."""
    classes = sorted((root / "train").iterdir())
    for name, chosen, count in (("first", classes[:2], 10), ("500", classes, 5), ("5000", classes, 50)):
        for folder in chosen:
            (work / name / folder.name).mkdir(parents=True)
            for image in sorted(folder.iterdir())[:count]:
                shutil.copy(image, work / name / folder.name)
    growkit("learn", work / "first", "--model", model, "--image-size", SIZE, "-o", work / "0.safetensors")
    for name in ("first", "500", "5000"):
        cost = growkit(
            "learn", work / name, "--model", work / "0.safetensors", "-o", work / f"{name}.safetensors"
        )
        images = sum(1 for _ in (work / name).glob("*/*"))
        record(
            check="scaling", model=model, images=images, **{k: round(v, 1) for k, v in cost._asdict().items()}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="has cifar100-subset.tar.xz, cifar10-subset.tar.xz and MNIST/raw"
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("what", choices=("lessons", "scaling"))
    parser.add_argument("--set", choices=("cifar100", "domains"), default="cifar100")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--order", type=int, default=0)
    parser.add_argument(
        "--onnx", action="store_true", help="also compare ONNX Runtime's labels with predict's"
    )
    options = parser.parse_args()
    root = prepared(options.set, options.data, options.work)
    work = options.work / f"{options.what}-{options.set}-{Path(options.model).name}-{options.order}"
    shutil.rmtree(work, ignore_errors=True)
    if options.what == "lessons":
        run_lessons(root, work, options.model, options.order, options.onnx)
    else:
        run_scaling(root, work, options.model)


if __name__ == "__main__":
    main()
