"""Adapt a language model to new text by training only new blocks, beside LoRA and full fine-tuning.

    python examples/adapt_with_new_blocks.py NEW.txt OLD.txt

Each method tries the same number of learning rates, and the validation part of the new text picks one. The
losses are those of test parts. OLD.txt is never trained on: it shows what the model forgets.
"""

import argparse
import copy
from pathlib import Path

import peft
import torch
import transformers

import growkit


def new_blocks(model, example):
    deep = growkit.deepen(model, example, blocks=2)
    growkit.freeze_old(deep)
    return deep


def lora(model, example):
    return peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=16, target_modules="all-linear"))


def everything(model, example):
    return copy.deepcopy(model)


METHODS = {
    "new blocks": (new_blocks, (3e-4, 1e-3)),
    "LoRA": (lora, (1e-3, 4e-3)),
    "full fine-tuning": (everything, (5e-5, 2e-4)),
}


def passages(file, tokenizer, length):
    """In a fixed random order."""
    ids = tokenizer(" ".join(file.read_text(errors="replace").split()), return_tensors="pt").input_ids[0]
    rows = ids[: len(ids) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def train(model, batches, rate):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, len(batches), cycle_momentum=False)
    for ids in batches:
        model.train()(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@torch.no_grad()
def loss(model, rows):
    return torch.stack([model.eval()(ids, labels=ids).loss for ids in rows.split(4)]).mean().item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("new", type=Path)
    parser.add_argument("old", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30, help="of 4 passages each")
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
    options = parser.parse_args(arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    new, old = (passages(file, tokenizer, options.length) for file in (options.new, options.old))
    validation, test, batches = new[:12], new[12:36], new[36:].split(4)[: options.steps]

    print("| method | trained parameters | rate | loss on new text | loss on old text |")
    print("| --- | ---: | ---: | ---: | ---: |")
    print(f"| none | 0 | | {loss(model, test):.3f} | {loss(model, old[:24]):.3f} |")
    for name, (prepare, rates) in METHODS.items():
        torch.manual_seed(0)
        tried = {rate: train(prepare(model, {"input_ids": test[:1]}), batches, rate) for rate in rates}
        rate, best = min(tried.items(), key=lambda item: loss(item[1], validation))
        count = sum(p.numel() for p in best.parameters() if p.requires_grad)
        print(
            f"| {name} | {count:,} | {rate:g} | {loss(best, test):.3f} | {loss(best, old[:24]):.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
