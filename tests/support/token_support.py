"""Small tokenizers of each kind, trained on a few sentences, and tiny models for them."""

import json
from functools import cache

import transformers
from sweep_transformers import tiny
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

TEXT = """The old man went down to the sea, and the ship's crew rowed after the whale. A harbour is where
ships rest; quick boxes of jam, and a dozen vexed sailors - 1 2 3 4 5 6 7 8 9 0 <user> /tool_call + café
ABCDEFGHIJKLMNOPQRSTUVWXYZ"""
TEMPLATE = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


LETTERS = sorted(set("".join(TEXT.split())))


@cache
def _trained(is_byte_level):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if is_byte_level else pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=290 if is_byte_level else 110,
        special_tokens=["<pad>", "</s>", "<unk>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() * is_byte_level,
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(TEXT.split())] * 3 + ["the"] * 20, trainer)
    return json.loads(backend.to_str())["model"]


def tokenizer_of(kind="bytes", cls=None):
    """A tokenizer of transformers' class for `kind`: bytes, wordpiece, sentencepiece or unigram."""
    if kind == "wordpiece":
        letters = sorted(set(normalizers.BertNormalizer().normalize_str("".join(LETTERS))))
        entries = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            "the",
            *letters,
            *(f"##{c}" for c in letters),
        ]
        return transformers.BertTokenizer({entry: index for index, entry in enumerate(entries)})
    if kind == "unigram":
        entries = ["<pad>", "</s>", "<unk>", "▁", "▁the", "▁ma", "st", "ster", "oon", *LETTERS]
        return transformers.T5Tokenizer([(entry, -3.0) for entry in entries], extra_ids=2)
    model, specials = (
        _trained(kind == "bytes"),
        {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    )
    cls = cls or (transformers.GPT2Tokenizer if kind == "bytes" else transformers.LlamaTokenizer)
    merges = list(map(tuple, model["merges"]))
    return cls(
        vocab=dict(model["vocab"]), merges=merges, bos_token="</s>", chat_template=TEMPLATE, **specials
    )


def model_of(name, **settings):
    model = tiny(name)
    model.config.update(settings)
    return type(model)(model.config).eval()
