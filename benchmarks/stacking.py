"""`--blocks --init copy` beside mergekit's passthrough, on the same layers of a hub model.

python benchmarks/stacking.py PATH/TO/mergekit-yaml
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from timing import GROWKIT, best_costs

MODEL, LAYERS, ADDED = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 10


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
        options = ["--blocks", str(ADDED), "--where", "end", "--init", "copy", "-o"]
        commands = {
            "mergekit": [Path(sys.argv[1]).absolute(), "--quiet", recipe],
            "growkit": [*GROWKIT, "expand", source, *options],
        }
        for name, cost in best_costs({n: [*c, "new"] for n, c in commands.items()}, Path(scratch), 5).items():
            print(f"{name}: {cost}")
        for command, folder in zip(commands.values(), (theirs, ours), strict=True):
            subprocess.run([*command, folder], check=True, stdout=subprocess.DEVNULL)
        a, b = weights(ours), weights(theirs)
        same = sum(torch.equal(a[key], b[key]) for key in a.keys() & b.keys())
        print(f"{same} of {len(a)} tensors are equal; in one alone: {sorted(a.keys() ^ b.keys())}")
