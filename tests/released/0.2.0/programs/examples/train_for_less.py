"""Train a byte-level Llama from scratch under a growth schedule.

python examples/train_for_less.py BOOK.txt
"""

import argparse
from pathlib import Path

import torch
import transformers

import growkit


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args(arguments)
    passages = torch.tensor(list(options.text.read_bytes())).unfold(0, 64, 64)
    sizes = {"hidden_size": options.width, "intermediate_size": 3 * options.width, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, betas=(0.9, 0.95), weight_decay=0.1)
    rates = transformers.get_wsd_schedule(optimizer, options.steps // 10, options.steps // 4, options.steps)

    schedule = growkit.GrowthSchedule(model, passages[:2], options.steps)
    print(schedule)
    for step in range(options.steps):
        schedule.begin_step(step, optimizer)
        ids = passages[torch.randint(len(passages), (16,))]
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
        if step % max(options.steps // 10, 1) == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
