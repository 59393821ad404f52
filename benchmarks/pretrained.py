"""Grow pretrained models from the hub with the command, reload them with stock transformers, and compare."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from growkit.cli.main import growkit
from matplotlib import cbook
from PIL import Image

TEXTS = [
    "The quickest way to learn a language is",
    "Rain fell on the harbour all night, and by morning",
    "def fibonacci(n):",
    "This film was a dreary waste of a fine cast.",
    "I loved every minute of it.",
]
LANGUAGE_MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
IMAGE_MODELS = ("google/vit-base-patch16-224", "microsoft/resnet-50")
SENTIMENT, T5, WHISPER = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "google-t5/t5-small",
    "openai/whisper-tiny",
)


def grow(name: str, folder: Path, *options: str) -> tuple[Any, Any]:
    """Both models in float32, so that only what was stored differs."""
    growkit(["expand", name, "--channels", "64", "-o", str(folder), *options], standalone_mode=False)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    old, new = (kind.from_pretrained(source, dtype=torch.float32).eval() for source in (name, folder))
    before, after = old.config.to_dict(), new.config.to_dict()
    changes = [f"{key} {value} -> {after[key]}" for key, value in before.items() if value != after[key]]
    say(name, ", ".join(change for change in changes if not change.startswith("_") and "eps" not in change))
    return old, new


def say(name: str, text: str) -> None:
    print(f"RESULT {name}: {text}", flush=True)


def language_model(name: str, folder: Path) -> None:
    old, new = grow(name, folder / "stored")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "stored")
    prompts = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    options = {"max_new_tokens": 30, "do_sample": False, "use_cache": True}
    continued = [old.generate(**prompt, **options) for prompt in prompts]
    p, q = (
        torch.cat([model(ids).logits[0].double().log_softmax(-1) for ids in continued])
        for model in (old, new)
    )
    say(name, f"mean KL as stored {(p.exp() * (p - q)).sum(-1).mean():.1e} over {len(p)} positions")
    _, new = grow(name, folder / "float32", "--dtype", "float32")
    same = sum(
        torch.equal(new.generate(**prompt, **options), ids)
        for prompt, ids in zip(prompts, continued, strict=True)
    )
    say(name, f"the same greedy text for {same} of {len(prompts)} prompts")


def classifier(name: str, folder: Path) -> None:
    old, new = grow(name, folder)
    if name in IMAGE_MODELS:
        photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
        views = [photo, photo.rotate(90), photo.crop((150, 300, 400, 600)), photo.crop((0, 0, 150, 300))]
        inputs = transformers.AutoImageProcessor.from_pretrained(folder)(views, return_tensors="pt")
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, return_tensors="pt", padding=True)
    a, b = old(**inputs).logits, new(**inputs).logits
    same = int((a.argmax(1) == b.argmax(1)).sum())
    say(
        name,
        f"same class for {same} of {len(a)} inputs; logits within {(a - b).abs().max() / a.abs().max():.0e}",
    )


def transcriber(name: str, folder: Path) -> None:
    old, new = grow(name, folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if name == T5:
        inputs = processor(
            [f"translate English to German: {text}" for text in TEXTS], return_tensors="pt", padding=True
        )
    else:
        seconds = torch.arange(32000) / 16000
        tones = [(0.3 * (6.28 * pitch * seconds * (1 + seconds)).sin()).numpy() for pitch in (110, 440, 900)]
        inputs = processor(tones, sampling_rate=16000, return_tensors="pt")
    a, b = (model.generate(**inputs, max_new_tokens=20, do_sample=False) for model in (old, new))
    same = int((a == b).all(1).sum()) if a.shape == b.shape else 0
    say(name, f"the same generated tokens for {same} of {len(a)} inputs")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checks = dict.fromkeys(LANGUAGE_MODELS, language_model) | dict.fromkeys(
        (*IMAGE_MODELS, SENTIMENT), classifier
    )
    checks |= dict.fromkeys((T5, WHISPER), transcriber)
    for model_name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            checks[model_name](model_name, Path(scratch, "grown"))
