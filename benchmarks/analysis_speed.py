"""`analyze` against a plain forward pass and against Torch-Pruning (pip install torch-pruning)."""

import statistics
from typing import Any

import torch
import torch_pruning
import transformers
from timing import best_times
from torchvision import models

import growkit

PEERED = ("resnet50", "convnext_tiny", "efficientnet_b0", "regnet_y_400mf", "densenet121")
ROUNDS = 15


def measure(model: Any, x: torch.Tensor, with_peer: bool) -> dict[str, float]:
    def peer() -> list[Any]:
        return list(torch_pruning.DependencyGraph().build_dependency(model, x).get_all_groups())

    tasks = {"forward": torch.no_grad()(lambda: model(x)), "analyze": lambda: growkit.analyze(model, x)}
    return best_times(tasks | ({"peer": peer} if with_peer else {}), ROUNDS)


def llama(layers: int) -> Any:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def main() -> None:
    torch.set_num_threads(1)
    image, tokens = torch.randn(1, 3, 64, 64), torch.randint(256, (1, 64))
    print(
        "| model | forward, ms | analyze, in forward passes | Torch-Pruning, in forward passes | speed-up |"
    )
    print("| --- | ---: | ---: | ---: | ---: |")
    speedups, depths = [], {}
    for name in (*PEERED, "swin_t", 32, 320):
        is_llama = isinstance(name, int)
        model = llama(name) if is_llama else models.get_model(name).eval()
        times = measure(model, tokens if is_llama else image, name in PEERED)
        cells = [f"Llama, {name} layers" if is_llama else name, f"{times['forward'] * 1e3:.0f}"]
        cells.append(f"{times['analyze'] / times['forward']:.1f}")
        depths[name] = times["analyze"]
        if name in PEERED:
            speedups.append(times["peer"] / times["analyze"])
            cells += [f"{times['peer'] / times['forward']:.1f}", f"{speedups[-1]:.1f}"]
        print("|", " | ".join([*cells, "", ""][:5]), "|", flush=True)
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(speedups):.2f}")
    print(f"Ten times the layers: {depths[320] / depths[32]:.1f} times the time")


if __name__ == "__main__":
    main()
