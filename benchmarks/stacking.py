"""`--blocks --init copy` beside mergekit's passthrough, on the same layers of a hub model.

python benchmarks/stacking.py PATH/TO/mergekit-yaml
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

MODEL, LAYERS, ADDED = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 10


def cost(*arguments: object) -> str:
    began = time.perf_counter()
    process = subprocess.Popen([*map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    seconds = (
        f"{time.perf_counter() - began:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of processor time)"
    )
    return f"{seconds}, {usage.ru_maxrss / 1e6:.2f} GB"


def weights(folder: Path) -> dict[str, torch.Tensor]:
    return {key: t for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}


if __name__ == "__main__":
    source = snapshot_download(
        MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs, recipe = (Path(scratch, name) for name in ("ours", "theirs", "recipe.yaml"))
        slices = [
            {"sources": [{"model": source, "layer_range": [first, LAYERS]}]} for first in (0, LAYERS - ADDED)
        ]
        recipe.write_text(json.dumps({"slices": slices, "merge_method": "passthrough", "dtype": "bfloat16"}))
        print("mergekit:", cost(sys.argv[1], recipe, theirs, "--quiet"))
        options = ["--blocks", ADDED, "--where", "end", "--init", "copy", "-o", ours]
        print("growkit:", cost(sys.executable, "-m", "growkit.cli", "expand", source, *options))
        a, b = weights(ours), weights(theirs)
        same = sum(torch.equal(a[key], b[key]) for key in a.keys() & b.keys())
        print(f"{same} of {len(a)} tensors are equal; in one alone: {sorted(a.keys() ^ b.keys())}")
