"""The time and memory of whole growths, each beside a plain baseline.

`shards` needs 14 GB in the scratch folder. With TMPDIR=/dev/shm, no disk hides the work.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file
from timing import GROWKIT, best_costs, best_times

COMMAND = "from growkit.cli.main import growkit; growkit({}, standalone_mode=False)"
PLAIN_RESNET = """
import torch, torchvision
from safetensors.torch import load_file, save_file
model = torchvision.models.resnet50().eval()
model.load_state_dict(load_file("model.safetensors"))
with torch.no_grad():
    model(torch.randn(1, 3, 224, 224))
save_file(model.state_dict(), "copy.safetensors")
"""
IMPORTS = "import growkit.api.checkpoint, transformers as t; t.LlamaForCausalLM"
REWRITE = """
import os, pathlib, torch, transformers
transformers.LlamaForCausalLM
from safetensors.torch import load_file, save_file
os.mkdir("new")
for shard in sorted(pathlib.Path("old").glob("*.safetensors")):
    save_file(load_file(shard), f"new/{shard.name}")
    with open(f"new/{shard.name}", "rb+") as file:
        os.fsync(file.fileno())
"""
# The kernel's own record of the largest resident size, which sampling could miss.
PEAK = """
import re, torch, transformers, growkit.api.checkpoint
transformers.LlamaForCausalLM
def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
imports = status("VmRSS")
{}
print(status("VmHWM") - imports)
"""
IN_PLACE = """
config = transformers.LlamaConfig(
    hidden_size=1024, intermediate_size=2816, num_hidden_layers=24, num_attention_heads=16, vocab_size=16000
)
model = transformers.LlamaForCausalLM._from_config(config, dtype=torch.{})
growkit.grow(model, torch.randint(100, (1, 8)), growkit.{}, inplace=True)
print(sum(parameter.nbytes for parameter in model.parameters()))
"""
ON_META = """
import torch, transformers
with torch.device("meta"):
    transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained("."))
"""
SOURCE, TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M"


def python(code: str, folder: Path) -> list[str]:
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout.splitlines()


def compared(times: dict[str, float]) -> str:
    return f"{times['expand']:.1f} s against {times['plain']:.1f} s: {times['expand'] / times['plain']:.2f}"


def resnet(folder: Path) -> None:
    from torchvision.models import resnet50

    save_file(resnet50().state_dict(), folder / "model.safetensors")
    expand = COMMAND.format(["expand", "model.safetensors", "--channels", "8", "--force"])
    times = best_times(
        {"plain": lambda: python(PLAIN_RESNET, folder), "expand": lambda: python(expand, folder)}, 5
    )
    print("ResNet-50:", compared(times))


def write_llama(
    folder: Path, layers: int = 28, width: int = 3072, inner: int = 8192, words: int = 32000, shards: int = 10
) -> None:
    import transformers

    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "vocab_size": words,
        "num_hidden_layers": layers,
    }
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=24, num_key_value_heads=8, dtype="bfloat16"
    )
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = [
            (key, tensor.shape) for key, tensor in transformers.LlamaForCausalLM(config).state_dict().items()
        ]
    noise = (torch.randn(words * width + len(shapes)) * 0.02).bfloat16()
    places, count = {}, shards
    for number in range(count):
        part = range(number * len(shapes) // count, (number + 1) * len(shapes) // count)
        tensors = {}
        for index in part:
            key, shape = shapes[index]
            tensors[key] = noise[index:][: shape.numel()].view(shape) + (len(shape) == 1)
            places[key] = f"model-{number + 1:05}-of-{count:05}.safetensors"
        save_file(tensors, folder / places[key], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    os.sync()


def shards(folder: Path) -> None:
    growths = {
        flag: [*GROWKIT, "expand", "old", flag, "-o", "new"] for flag in ("--blocks=2", "--channels=64")
    }
    plain = {"imports": [sys.executable, "-c", IMPORTS], "rewrite": [sys.executable, "-c", REWRITE]}
    for layers, count in ((13, 5), (28, 10)):
        write_llama(folder / "old", layers, shards=count)
        sizes = [shard.stat().st_size / 1e9 for shard in (folder / "old").glob("*.safetensors")]
        costs = best_costs(plain | growths, folder)
        print(f"{sum(sizes):.2f} GB, in shards of up to {max(sizes):.2f} GB")
        for name, cost in costs.items():
            above = (cost.peak_gb - costs["imports"].peak_gb) / max(sizes)
            ratio = cost.seconds / costs["rewrite"].seconds
            print(f"{name}: {cost}; {ratio:.2f} rewrites, {above:.2f} shards above the imports", flush=True)
        shutil.rmtree(folder / "old")


def dry_run(folder: Path) -> None:
    import transformers

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, **heads, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    growths = ("--blocks=8", "--channels=1024")
    commands = {flag: [*GROWKIT, "expand", "config.json", flag, "--dry-run"] for flag in growths}
    costs = best_costs({"meta": [sys.executable, "-c", ON_META], **commands}, folder)
    for flag in growths:
        print(flag, compared({"plain": costs["meta"].seconds, "expand": costs[flag].seconds}))


def like(folder: Path) -> None:
    printed = python(PEAK.format(COMMAND.format(["expand", SOURCE, "--like", TARGET, "-o", "new"])), folder)
    # The result is in bfloat16.
    peak, size = int(printed[-1]), 2 * (folder / "new" / "model.safetensors").stat().st_size
    print(f"Peak {peak / 1e9:.2f} GB, the result in float32 {size / 1e9:.2f} GB: {peak / size:.2f}")


def in_place(folder: Path) -> None:
    for step, dtype in product(("Widen(channels=64)", "Deepen(blocks=6)"), ("float32", "bfloat16")):
        grown, peak = map(int, python(PEAK.format(IN_PLACE.format(dtype, step)), folder))
        print(f"{step}, {dtype}: peak {peak / 1e9:.2f} GB, result {grown / 1e9:.2f} GB: {peak / grown:.2f}")


if __name__ == "__main__":
    parts = {"resnet": resnet, "shards": shards, "in-place": in_place, "dry-run": dry_run, "like": like}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
