"""A rank's peak memory while a Llama and its AdamW grow under FSDP2, on CPUs.

MALLOC_MMAP_THRESHOLD_=65536 torchrun --standalone --nproc-per-node 3 benchmarks/sharded_growth.py

That setting has the C library hand freed tensors back, so that the resident size follows what is in use.
"""

import gc
import os
import re
from pathlib import Path

import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import growkit

STEPS = [growkit.Deepen(blocks=2), growkit.Widen(channels=64)]


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def started(mesh, width, depth):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=depth, **sizes)
    )
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(8)[None]
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, ids, optimizer


def grow(model, ids, optimizer):
    growkit.grow(model, ids, STEPS, inplace=True, optimizer=optimizer)


def size(tensors):
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors if torch.is_tensor(tensor))


if __name__ == "__main__":
    ranks = init_device_mesh("cpu", (count := int(os.environ["WORLD_SIZE"]),))
    grow(*started(ranks, 64, 1))  # So that the imports are done.
    gc.collect()
    empty, run = resident("VmRSS"), started(ranks, 512, 14)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    grow(*run)
    peak, (grown, _, adam) = resident("VmHWM") - empty, run
    share = (
        size([*grown.parameters(), *(value for state in adam.state.values() for value in state.values())])
        / count
    )
    block = size(grown.model.layers[0].parameters())
    print(
        f"rank {distributed.get_rank()}: peak {peak / 1e6:.0f} MB; its share of the result {share / 1e6:.0f} "
        f"MB; the rest is {(peak - share) / block:.1f} blocks of {block / 1e6:.0f} MB"
    )
    distributed.destroy_process_group()
