"""Learn which book a passage is from, two books at a time, with a small transformer on padded batches.

python examples/continual_text.py OUT BOOK.txt BOOK.txt BOOK.txt BOOK.txt ...
"""

import re
import sys
import zlib
from pathlib import Path

import transformers

from growkit import recipes

out, books, WORDS, PASSAGES = sys.argv[1], sys.argv[2:], 4096, 500


def passages(label):
    """Runs of whole sentences, of 30 to 64 words. A word's id is its hash, and 0 is for padding."""
    found, words = [], []
    for sentence in re.split(r"[.!?]", Path(books[label]).read_text("latin-1").lower()):
        words += [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in re.findall("[a-z]+", sentence)]
        if len(words) >= 30:
            found.append({"input_ids": words[:64], "attention_mask": [1] * len(words[:64]), "labels": label})
            words = []
    return found[:PASSAGES]


tasks = []
for first in range(0, len(books) - 1, 2):
    samples = passages(first) + passages(first + 1)
    tasks.append(([sample for number, sample in enumerate(samples) if number % 5], samples[::5]))


def make_model():
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=WORDS, num_labels=len(books), **sizes)
    return transformers.BertForSequenceClassification(config)


for method in ("sparsegrow-routed", "joint"):
    result = recipes.run(tasks, f"{out}/{method}", model=make_model, method=method, epochs=5, resume=True)
    print(f"{method}: {result['aac']:.3f}, or {result['task_incremental']['aac']:.3f} if the task is given")
