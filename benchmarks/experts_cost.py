"""The time and memory of `growkit expand --experts`, beside mergekit-moe. Needs 8 GB in the scratch folder.

python benchmarks/experts_cost.py PATH/TO/mergekit-moe
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from expand_cost import write_llama
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

IMPORTS = "import growkit.api.checkpoint, transformers as t; t.LlamaForCausalLM, t.MixtralForCausalLM"


# A process starts with its parent's peak, so a small one stands between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
"""


def cost(command, folder):
    """Run a command. Return its CPU seconds, its wall seconds, and its peak of resident memory in GB."""
    start = time.perf_counter()
    cpu, peak = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command], cwd=folder).split()
    return float(cpu), time.perf_counter() - start, float(peak)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mergekit", type=Path)
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_llama(folder / "dense", options.layers, width=1536, inner=4864, shards=2)
        words = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, unk_token="<unk>"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
        tokenizer.save_pretrained(folder / "dense")
        shard = max(file.stat().st_size for file in (folder / "dense").glob("*.safetensors"))
        recipe = {"base_model": "dense", "gate_mode": "random", "experts": [{"source_model": "dense"}] * 8}
        (folder / "recipe.yaml").write_text(
            json.dumps(recipe | {"dtype": "bfloat16", "experts_per_token": 2})
        )
        mergekit = [
            options.mergekit.absolute(),
            "recipe.yaml",
            "out",
            "--i-understand-this-is-not-useful-without-training",
        ]
        commands = {
            "growkit's imports": [sys.executable, "-c", IMPORTS],
            "growkit": [sys.executable, "-m", "growkit.cli", "expand", "dense", "--experts=8", "-o", "out"],
            "mergekit-moe": mergekit,
            "mergekit-moe, with shards of that size": [*mergekit, f"--out-shard-size={shard}"],
        }
        for name, command in commands.items():
            cpu, wall, peak = cost(command, folder)
            sizes = [file.stat().st_size / 1e9 for file in folder.glob("out/*.safetensors")]
            wrote = f"; wrote {sum(sizes):.2f} GB, in shards of up to {max(sizes):.2f} GB" if sizes else ""
            print(f"{name}: {cpu:.1f} s of CPU, {wall:.1f} s in all, peak {peak:.2f} GB{wrote}", flush=True)
            shutil.rmtree(folder / "out", ignore_errors=True)


if __name__ == "__main__":
    main()
