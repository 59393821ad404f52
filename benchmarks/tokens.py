"""Add the 200 most frequent words of Moby Dick that distilgpt2 cuts into pieces, and measure bits per byte.

    python benchmarks/tokens.py search BOOK     how new rows should start, on the validation passages
    python benchmarks/tokens.py compare BOOK    against resize_token_embeddings, on the test passages

BOOK is melville-moby_dick.txt of NLTK's selection from Project Gutenberg. Each line of output is a result.
"""

import argparse
import copy
import itertools
import json
import math
import random
import re
import textwrap
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import growkit
from growkit.apply.token_rows import Start, new_rows
from growkit.integrations.tokenizer_extension import extension_for

MODEL, WORDS, PASSAGE, HELD_OUT = "distilbert/distilgpt2", 200, 240, 64
STEPS, BATCH, RATE = 100, 2, 5e-5
RATIOS, SHARES = (0.25, 1.0, 4.0), (0.5, 0.75, 1.0)


def splits(book):
    passages = textwrap.wrap(" ".join(book.read_text("utf-8").split()), PASSAGE, break_on_hyphens=False)
    random.Random(0).shuffle(passages)
    return passages[:HELD_OUT], passages[HELD_OUT : 2 * HELD_OUT], passages[2 * HELD_OUT :]


def frequent_words(passages, tokenizer):
    counts = Counter(re.findall(r"\b[A-Za-z]+\b", " ".join(passages)))
    cut = (
        w for w, _ in counts.most_common() if all(len(tokenizer.encode(form)) > 1 for form in (w, f" {w}"))
    )
    return list(itertools.islice(cut, WORDS))


def encoded(tokenizer, passage):
    return torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(passage)])


def nats(model, tokenizer, passage):
    ids = encoded(tokenizer, passage)
    return F.cross_entropy(model(ids[None, :-1], use_cache=False).logits[0], ids[1:], reduction="sum")


def bits_per_byte(total, passages):
    return round(float(total) / math.log(2) / len("".join(passages).encode()), 4)


@torch.no_grad()
def search(model, tokenizer, words, passages):
    """Every start of the input rows with every start of the head's. Where they agree, the two can be tied."""
    extension = extension_for(tokenizer, words, len(tokenizer), model.config)
    extension.apply(tokenizer)
    old, texts = model.get_input_embeddings().weight, [encoded(tokenizer, passage) for passage in passages]
    rows = {
        s: new_rows(old, extension.pieces, s)
        for s in itertools.starmap(Start, itertools.product(RATIOS, SHARES))
    }
    targets = torch.cat([ids[1:] for ids in texts])
    for reading, inputs in rows.items():
        table = torch.cat([old, inputs])
        states = [
            model.transformer(inputs_embeds=table[ids[None, :-1]]).last_hidden_state[0] for ids in texts
        ]
        old_total, states = torch.cat([(each @ old.T).logsumexp(1) for each in states]), torch.cat(states)
        for scoring, outputs in rows.items():
            total = torch.logaddexp(old_total, (states @ outputs.T).logsumexp(1))
            loss = (total - (states * torch.cat([old, outputs])[targets]).sum(1)).sum()
            taken = 1 - (old_total - total).exp()
            yield {
                "input": reading,
                "output": scoring,
                "bits_per_byte": bits_per_byte(loss, passages),
                "probability": round(float(taken.mean()), 5),
                "highest_probability": round(float(taken.max()), 3),
            }


def arms(model, tokenizer, words):
    """Each rival's name, model and tokenizer, and whether it is trained too."""
    extended, stock = copy.deepcopy(tokenizer), copy.deepcopy(tokenizer)
    example = encoded(tokenizer, "Call me early, said the old man.")[None]
    grown = growkit.grow(model, example, growkit.Tokens(words, extended))
    for text in (*words, *(f" {word}" for word in words)):
        assert len(ids := extended.encode(text)) == 1 and extended.decode(ids) == text, text
    yield "growkit", grown, extended, True
    stock.add_tokens(words)
    for name, own in (
        ("resize_token_embeddings, growkit's tokenizer", extended),
        ("resize_token_embeddings, add_tokens", stock),
    ):
        torch.manual_seed(0)
        (resized := copy.deepcopy(model)).resize_token_embeddings(len(own))
        yield name, resized, own, own is extended
    yield "no new tokens", model, tokenizer, True


def compare(model, tokenizer, words, test, train):
    for name, own, own_tokenizer, is_trained in arms(model, tokenizer, words):

        @torch.no_grad()
        def score(model=own, tokenizer=own_tokenizer):
            return bits_per_byte(sum(nats(model.eval(), tokenizer, passage) for passage in test), test)

        result = {"arm": name, "tokens": sum(len(own_tokenizer.encode(p)) for p in test), "at_once": score()}
        if is_trained:
            optimizer = torch.optim.AdamW(own.parameters(), RATE, fused=True)
            for step in range(STEPS):
                for passage in train[step * BATCH : (step + 1) * BATCH]:
                    (nats(own, own_tokenizer, passage) / (BATCH * PASSAGE)).backward()
                optimizer.step()
                optimizer.zero_grad()
            result["trained"] = score()
        yield result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["search", "compare"])
    parser.add_argument("book", type=Path)
    arguments = parser.parse_args()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    validation, test, train = splits(arguments.book)
    words = frequent_words(train, tokenizer)
    if arguments.what == "search":
        results = search(model, tokenizer, words, validation)
    else:
        results = compare(model, tokenizer, words, test, train)
    for result in results:
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
