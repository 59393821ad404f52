"""Train on after growing into a sibling's shape, beside training that shape from scratch and HyperCloning.

The source is a byte-level Llama with SmolLM2-135M's heads and an eighth of its widths. Each arm gets the rate
with the best validation loss on the first seed. A run that is stopped goes on where it was.
"""

import argparse
import copy
import json
import statistics
from functools import cache
from pathlib import Path

import torch
import transformers
from growth_arms import hyperclone
from growth_tasks import Text

import growkit

RESULTS = Path(__file__).parent / "results" / "like_training.jsonl"
# Blocks, and groups of one key head and three query heads: 135M has 3 of those, and 360M has 5.
SHAPES = {"source": (4, 3), "360M": (5, 5), "double": (4, 6)}
ARMS = [
    ("360M", "scratch"),
    ("360M", "preserve"),
    ("360M", "split"),
    ("double", "hypercloning"),
    ("double", "preserve"),
    ("double", "split"),
]
RATES, SEEDS = (0.003, 0.001), (0, 1, 2)
SOURCE_STEPS, STEPS, BATCH = 1200, 300, 16


def build(shape):
    blocks, groups = SHAPES[shape]
    sizes = {"hidden_size": 24 * groups, "intermediate_size": 64 * groups, "num_hidden_layers": blocks}
    heads = {"num_attention_heads": 3 * groups, "num_key_value_heads": groups}
    config = transformers.LlamaConfig(
        vocab_size=256, tie_word_embeddings=True, use_cache=False, **sizes, **heads
    )
    return transformers.LlamaForCausalLM(config)


def train(task, model, steps, rate, seed):
    optimizer, order = task.optimizer(model), torch.Generator().manual_seed(seed)
    for step in range(steps):
        task.step(model, optimizer, rate * min(1, (step + 1) / 30, (1 - step / steps) / 0.3), order)
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with gutenberg/*.txt")
    task = Text(0, 0, BATCH, STEPS, data=parser.parse_args().data)

    @cache
    def source(seed):
        torch.manual_seed(seed)
        return train(task, build("source"), SOURCE_STEPS, RATES[0], 100 + seed)

    def start(shape, arm, seed):
        torch.manual_seed(seed)
        if arm == "scratch":
            return build(shape)
        if arm == "hypercloning":
            return hyperclone(copy.deepcopy(source(seed)), build(shape))
        return growkit.grow(
            source(seed), task.example(), growkit.Like(build(shape).config, init=arm, seed=seed)
        )

    def run(shape, arm, rate, seed):
        key = {"shape": shape, "arm": arm, "rate": rate, "seed": seed}
        stored = map(json.loads, RESULTS.read_text().splitlines()) if RESULTS.exists() else ()
        if not (row := next((row for row in stored if row["key"] == key), None)):
            first = task.score(model := start(shape, arm, seed), "test")
            train(task, model, STEPS, rate, seed)
            scores = {split: round(task.score(model, split), 4) for split in ("validation", "test")}
            row = {"key": key, "start": round(first, 4), **scores}
            with RESULTS.open("a") as file:
                file.write(json.dumps(row) + "\n")
        return row

    rates = {arm: min(RATES, key=lambda rate: run(*arm, rate, SEEDS[0])["validation"]) for arm in ARMS}
    for arm, rate in rates.items():
        rows = [run(*arm, rate, seed) for seed in SEEDS]
        first, losses = statistics.mean(row["start"] for row in rows), [row["test"] for row in rows]
        print(
            *arm,
            f"rate {rate}: {first:.3f} -> {statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}",
        )


if __name__ == "__main__":
    main()
