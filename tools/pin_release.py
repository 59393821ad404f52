"""Store a small file of every kind that growth writes: `python tools/pin_release.py tests/released/VERSION`.

Run it with the released growkit installed. The tests open these files with every later one.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from growkit.cli.main import growkit as command
from safetensors.torch import save_file

import growkit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "released"))
from pinned_models import GROWTHS, interface, network, train

SIZES = {"vocab_size": 12, "hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 8, "initializer_range": 0.5}


def own_class(folder, results):
    for name, growths in GROWTHS.items():
        model, x = network(), torch.randn(3, 2, 4, 4)
        for options in growths:
            model = growkit.expand(model, x, **options)
        x = torch.randn(3, model[0].in_channels, 4, 4)
        train(model, torch.optim.SGD(model.parameters(), 0.01), x)
        growkit.save(model, folder / f"{name}.safetensors")
        results |= {f"{name}/input": x, f"{name}/output": model(x)}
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


def language_models(folder, results, scratch):
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()
    llama.save_pretrained(scratch / "whole")
    llama.save_pretrained(scratch / "shards", max_shard_size=600)
    ids = results["ids"] = torch.randint(12, (2, 5))
    results["logits"] = llama(ids).logits
    for source, target, *options in (
        ("whole", "native", "-n", "2"),
        ("whole", "llama.safetensors", "-n", "2"),
        ("whole", "not-native", "--strategy", "lateral"),
        ("shards", "sharded", "-n", "2"),
    ):
        command(
            ["expand", str(scratch / source), *options, "-o", str(folder / target)], standalone_mode=False
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    (out := Path(sys.argv[1])).mkdir(parents=True)
    found = {}
    own_class(out, found)
    optimizer_state(out, found)
    with tempfile.TemporaryDirectory() as temporary:
        language_models(out, found, Path(temporary))
    save_file({key: tensor.detach().clone() for key, tensor in found.items()}, out / "results.safetensors")
    (out / "interface.json").write_text(json.dumps(interface()) + "\n")
