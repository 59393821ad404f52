"""Store what a release writes and offers: `python tools/pin_release.py tests/released/VERSION`.

Run it in the root of the release's clone, with that release installed. The tests open these files, and run
these programs, with every later one. The folder must be new, so no earlier release is written over.
"""

import json
import re
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import diffusers
import timm
import torch
import transformers
from growkit.cli.main import growkit as command
from pin_classifier import pin_classifiers
from pin_continual import pin_runs, pin_states
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import growkit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "released"))
from pinned_interface import interface
from pinned_models import DEEPENINGS, GROWTHS, PIXELS, ROWS, Lit, Residual, fit, network, new_entries, train

SIZES = {"vocab_size": 12, "hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 8, "initializer_range": 0.5}


def expand(*words):
    command(["expand", *map(str, words)], standalone_mode=False)


def own_class(folder, results):
    for name, growths in GROWTHS.items():
        model, x = network(), torch.randn(3, 2, 4, 4)
        for options in growths:
            model = growkit.expand(model, x, **options)
        x = torch.randn(3, model[0].in_channels, 4, 4)
        train(model, torch.optim.SGD(model.parameters(), 0.01), x)
        growkit.save(model, folder / f"{name}.safetensors")
        results |= {f"{name}/input": x, f"{name}/output": model(x), f"{name}/new": new_entries(model)}
    growkit.save(model, folder / "chain")
    model.zero_grad()
    torch.save(model, folder / "chain.pickle")
    growkit.save(model.bfloat16(), folder / "bfloat16.safetensors")
    results["bfloat16/output"] = model.float()(x)


def optimizer_state(folder, results):
    model, x = network(), torch.randn(3, 2, 4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, x)
    model = growkit.expand(model, x, 2, optimizer=optimizer)
    growkit.save(model, folder / "training.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    train(model, optimizer, x)
    results |= {"training/input": x, "training/output": model(x)}


def new_blocks(folder, results):
    for name, growths in DEEPENINGS.items():
        model = Residual().eval()
        for options in growths:
            grow = growkit.deepen if "blocks" in options else growkit.expand
            model = grow(model, [growkit.Example(ROWS), growkit.Example(ROWS, method="score")], **options)
        train(model, torch.optim.SGD(model.parameters(), 0.01), ROWS)
        growkit.save(model, folder / f"{name}.safetensors")
        results |= {f"{name}/output": model(ROWS), f"{name}/new": new_entries(model)}
    model.zero_grad()
    torch.save(model, folder / "long-chain.pickle")


def frozen_model(folder, results):
    model = growkit.expand(growkit.deepen(Residual().eval(), ROWS, 1), ROWS, 1)
    growkit.freeze_old(model)
    train(model.train(), torch.optim.SGD(model.parameters(), 0.01), ROWS)
    model.eval().zero_grad()
    growkit.save(model, folder / "frozen.safetensors")
    torch.save(model, folder / "frozen.pickle")
    results |= {"frozen/output": model(ROWS), "frozen/new": new_entries(model)}


def language_models(folder, results):
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()
    llama.save_pretrained("whole")
    llama.save_pretrained("shards", max_shard_size=600)
    ids = results["ids"] = torch.randint(12, (2, 5))
    results["logits"] = llama(ids).logits
    for source, target, *options in (
        ("whole", "native", "-n", 2),
        ("whole", "llama.safetensors", "-n", 2),
        ("whole", "not-native", "--strategy", "lateral"),
        ("shards", "sharded", "-n", 2),
        ("whole", "native-deeper", "--blocks", 1, "-n", 2),
        ("whole", "llama-deeper.safetensors", "--blocks", 1, "-n", 2),
        ("shards", "sharded-deeper", "--blocks", 1),
    ):
        expand(source, *options, "-o", folder / target)
        results[f"{target}/new"] = new_entries(growkit.load(folder / target))

    settings = transformers.TrainingArguments(".", max_steps=2, save_steps=2, use_cpu=True, report_to=[])
    transformers.Trainer(llama, settings, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}] * 8).train()
    for name in ("training_args.bin", "rng_state.pth"):
        Path("checkpoint-2", name).unlink()
    expand("checkpoint-2", "--blocks", 1, "-n", 2, "-o", folder / "trainer")
    results["trainer/output"] = llama.eval()(ids).logits


def image_models(folder, results):
    sizes = {"img_size": 8, "patch_size": 2, "embed_dim": 4, "depth": 1, "num_heads": 2}
    vit = timm.create_model("test_vit", num_classes=2, **sizes).eval()
    for parameter in vit.parameters():
        nn.init.normal_(parameter, std=0.5)
    about = {"label_names": ["cat", "dog"]}
    vit.pretrained_cfg["input_size"] = (3, 8, 8)
    timm.models.save_for_hf(vit, "vit", about, sizes, safe_serialization=True)
    results["timm/output"] = vit(PIXELS)
    expand("vit", "--blocks", 1, "-o", folder / "timm")
    expand("vit", "--blocks", 1, "-n", 2, "-o", folder / "timm-not-native")
    expand("vit", "--labels", "fox", "-o", folder / "timm-labels.safetensors")

    edited = growkit.load(folder / "timm-not-native")
    edited.head, edited.pos_drop.p = (
        nn.Sequential(nn.Dropout(0.25), nn.Linear(edited.head.in_features, 3)),
        0.125,
    )
    growkit.save(edited.eval(), folder / "edited.safetensors")
    results["edited/output"] = edited(PIXELS)

    sizes = {"block_out_channels": (2,), "norm_num_groups": 1, "latent_channels": 1, "sample_size": 8}
    autoencoder = diffusers.AutoencoderKL(**sizes, mid_block_add_attention=False).eval()
    autoencoder.save_pretrained("autoencoder")
    results["diffusers/output"] = autoencoder(PIXELS).sample
    expand("autoencoder", "-n", 2, "-o", folder / "diffusers")


def training_checkpoints(folder, results):
    model = Residual().eval()
    optimizer, average = torch.optim.AdamW(model.parameters()), AveragedModel(model)
    train(model, optimizer, ROWS)
    parts = {"model": model, "optimizer": optimizer, "ema": average}
    torch.save({key: part.state_dict() for key, part in parts.items()} | {"epoch": 3}, "last.pt")
    expand("last.pt", "--model", "pinned_models:Residual", "--blocks", 1, "-n", 2, "-o", folder / "last.pt")
    results |= {"last/output": model(ROWS), "last/average": average(ROWS)}

    fit(module := Lit(), 1).save_checkpoint("last.ckpt")
    options = ["--model", "pinned_models:Lit", "--blocks", 1, "-n", 2, "--only", "net.stem"]
    expand("last.ckpt", *options, "-o", folder / "lightning.ckpt")
    results["lightning/output"] = module.eval()(ROWS)


def programs(folder, pages):
    """The Python that the manual shows, a file for each page, and the scripts of examples/."""
    shutil.copytree("examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    for page in pages:
        if code := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
            (folder / f"{page.stem}.py").write_text("\n".join(code))


def main(out):
    out.mkdir(parents=True)
    pages = [Path("README.md"), *(page for page in Path("docs").glob("*.md") if page.stem != "architecture")]
    programs(out / "programs", pages)
    torch.manual_seed(0)
    results = {}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for pin in (
            own_class,
            optimizer_state,
            new_blocks,
            frozen_model,
            language_models,
            image_models,
            training_checkpoints,
        ):
            pin(out, results)
        pin_states(out / "states")
        pin_runs(out / "runs", Path(scratch))
        pin_classifiers(out / "classifiers")
    save_file({key: tensor.detach().clone() for key, tensor in results.items()}, out / "results.safetensors")
    names = interface(shown_in="\n".join(page.read_text() for page in pages))
    lines = [f"{json.dumps(name)}: {json.dumps(about)}" for name, about in sorted(names.items())]
    (out / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
