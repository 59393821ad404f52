"""Grow pretrained models with the command, and hand each to the tool that its user would turn to next.

Needs sentence-transformers, llama.cpp's programs on the PATH, and LLAMA_CPP to name the folder of its
source, whose converter imports sentencepiece.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
import transformers
from growkit.cli.main import growkit as command
from pretrained import TEXTS, say

import growkit

TOKENS = 20
QUESTION = "What is the capital of France?"


def expand(name: str, folder: Path, *options: str) -> None:
    command(["expand", name, "-o", str(folder), *options], standalone_mode=False)


def output_of(*arguments: object) -> str:
    return subprocess.run([*map(str, arguments)], capture_output=True, text=True, check=True).stdout


def llama_cpp(name: str, folder: Path) -> None:
    expand(name, folder, "--blocks", "2", "--channels", "64", "--multiple-of", "256", "--dtype", "float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = []
    for source in (name, folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        prompts = (tokenizer(text, return_tensors="pt") for text in TEXTS)
        outputs = (
            model.generate(**p, max_new_tokens=TOKENS, do_sample=False, use_cache=True) for p in prompts
        )
        texts.append([tokenizer.decode(ids[0], skip_special_tokens=True).strip() for ids in outputs])
    say(name, f"the same greedy text for {sum(map(str.__eq__, *texts))} of {len(TEXTS)} prompts")
    converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    output_of(sys.executable, converter, folder, "--outtype", "f16", "--outfile", folder / "F16.gguf")
    for kind in ("Q8_0", "Q4_K_M"):
        output_of("llama-quantize", folder / "F16.gguf", folder / f"{kind}.gguf", kind, 1)
    for file in sorted(folder.glob("*.gguf")):
        options = ["-m", file, "-n", TOKENS, "--temp", 0, "-t", 1, "-c", 128, "-no-cnv", "--no-warmup"]
        written = [output_of("llama-completion", *options, "-p", text) for text in TEXTS]
        written = [text.replace("[end of text]", "").strip() for text in written]
        say(name, f"{file.stem}: {sum(map(str.__eq__, texts[0], written))} the same; {written[0]!r}")
    chat = ["-m", folder / "F16.gguf", "-n", 40, "--temp", 0, "-t", 1, "-c", 256, "--single-turn", "--jinja"]
    say(name, f"in a chat: {output_of('llama-completion', *chat, '-p', QUESTION).strip()!r}")


def to_a_size(name: str, folder: Path) -> None:
    expand(name, folder, "--parameters", "110M")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    before, masks = (
        {key: p.detach().clone() for key, p in model.named_parameters()},
        growkit.new_entries(model),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
    growkit.freeze_old(model, optimizer)
    for text in TEXTS[:3]:
        ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    moved = {key: parameter != before[key] for key, parameter in model.named_parameters()}
    old, new = (sum(int((moved[key] & (masks[key] == is_new)).sum()) for key in moved) for is_new in (0, 1))
    say(name, f"{model.num_parameters():,} parameters; AdamW moved {old:,} old and {new:,} new entries")


def sentences(name: str, folder: Path) -> None:
    from sentence_transformers import SentenceTransformer

    expand(name, folder, "--channels", "64")
    old, new = (SentenceTransformer(str(source), device="cpu").encode(TEXTS) for source in (name, folder))
    say(name, f"SentenceTransformer's embeddings differ by {abs(old - new).max():.0e}")


def images(name: str, folder: Path) -> None:
    expand(name, folder, "--blocks", "2")
    x = torch.randn(2, 3, 224, 224)
    old, new = (
        timm.create_model(at, pretrained=True).eval() for at in (f"hf-hub:{name}", f"local-dir:{folder}")
    )
    say(name, f"timm's logits differ by {(old(x) - new(x)).abs().max():.0e}")


CHECKS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": llama_cpp,
    "distilbert/distilgpt2": to_a_size,
    "sentence-transformers/all-MiniLM-L6-v2": sentences,
    "timm/resnet18.a1_in1k": images,
}

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for model_name in sys.argv[1:] or CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            CHECKS[model_name](model_name, Path(scratch, "grown"))
