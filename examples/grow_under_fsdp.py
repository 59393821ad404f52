"""Train a byte-level Llama under FSDP2, and make it deeper and wider halfway. It uses GPUs if there are any.

torchrun --standalone --nproc-per-node 2 examples/grow_under_fsdp.py BOOK.txt
"""

import argparse
import os
from pathlib import Path

import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import growkit

LENGTH = 64


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    passages = torch.tensor(list(options.text.read_bytes()), device=device).unfold(0, LENGTH, LENGTH)

    torch.manual_seed(0)
    sizes = {"hidden_size": options.width, "intermediate_size": 3 * options.width, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    )
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    torch.manual_seed(distributed.get_rank())
    say = print if distributed.get_rank() == 0 else lambda *_: None
    for step in range(options.steps):
        ids = passages[torch.randint(len(passages), (8,))]
        if step == options.steps // 2:
            steps = [growkit.Deepen(blocks=2), growkit.Widen(ratio=1.5)]
            say(growkit.report(growkit.grow(model, ids, steps, inplace=True, optimizer=optimizer)))
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % max(options.steps // 10, 1) == 0:
            say(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
    distributed.destroy_process_group()
