"""A forward and backward pass of growkit's mixture layer, beside transformers' Mixtral block."""

import argparse
import time

import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import growkit

# Tokens, channels, hidden units, experts and top-k.
SIZES = [(2048, 64, 176, 8, 2), (512, 576, 1536, 8, 2), (1024, 512, 128, 64, 8), (16, 576, 1536, 8, 2)]
KERNELS = ("grouped_mm", "eager")


def layers(width, hidden, experts, top_k):
    """Ours, and a Mixtral block with the same weights for each of its kernels."""
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": 1}
    dense = LlamaMLP(transformers.LlamaConfig(**sizes))
    ours = growkit.grow(dense, torch.randn(1, 4, width), growkit.Experts(experts, top_k))
    state = {
        "gate.weight": ours.gate_proj.router.weight,
        "experts.gate_up_proj": torch.cat([ours.gate_proj.weight, ours.up_proj.weight], 1),
        "experts.down_proj": ours.down_proj.weight,
    }
    found = {"growkit": ours}
    for kernel in KERNELS:
        counts = {"num_local_experts": experts, "num_experts_per_tok": top_k}
        config = transformers.MixtralConfig(**sizes, **counts, experts_implementation=kernel)
        found[kernel] = MixtralSparseMoeBlock(config)
        found[kernel].load_state_dict(state)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    for tokens, width, *others in SIZES:
        x, found = torch.randn(1, tokens, width, requires_grad=True), layers(width, *others)
        torch.testing.assert_close(found["growkit"](x), found["eager"](x))
        times = {name: [] for name in found}
        for _ in range(rounds):
            for name, layer in found.items():
                layer.zero_grad()
                start = time.process_time()
                layer(x).square().sum().backward()
                times[name].append(time.process_time() - start)
        best = {name: min(each) for name, each in times.items()}
        ratio = best["growkit"] / min(best[kernel] for kernel in KERNELS)
        listed = ", ".join(f"{name} {1000 * each:.1f} ms" for name, each in best.items())
        print(f"{(tokens, width, *others)}: {listed}; {ratio:.2f} of the faster kernel")


if __name__ == "__main__":
    main()
