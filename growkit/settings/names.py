"""What an attribute's name suggests, where there is no better evidence. Only whole words count."""

import re
from collections import defaultdict
from collections.abc import Iterable

WIDTH = re.compile(
    r"(.*_)?(dims?|features?|feats|channels?|chs?|chans|(in|out)?planes|widths?|filters|units|embd|hidden|classes)"
    r"(_in|_out|_list)?|dim_(in|out|model|feedforward)|d_(model|ff|inner|hidden|in|out)"
    r"|(.*_)?(hidden|intermediate|embed|embedding|feature|latent|output|input)_sizes?"
)
NO_WIDTH = re.compile(
    r"(.*_)?(head_dim|key|qk|kv|base|group|max|min|kernel|window|patch|img|image|per|rot\w*)(_.*)?"
)
INNER_WIDTH = re.compile(
    r"(hidden|inner|mid|intermediate|mlp)(_(dim|features|channels|chs))?|intermediate_size"
)
HEAD_COUNT = re.compile(r"(n(um)?_?)?(attention_|key_value_|kv_)?heads?")
BLOCK_COUNT = re.compile(r"(n|num|total)?_?(hidden_|encoder_|decoder_)?(layers?|blocks?)|depth")
BLOCK_INDEX = re.compile(r"_?((layer|block)_?(idx|id|index|number|num)|idx)")
PER_BLOCK = re.compile(
    r"(.*_)?(layers?|layerwise|block_types?|dprs?|drop_paths?|windows|attention_types)(_.*)?"
)
LAYER_NUMBERS = re.compile(
    r"(?!n_|num_|total_)(.*_)?((layer|block|attn|attention|out|hook)s?_(ids?|idxs?|index|indexes|indices)|(?<=_)(layer|block)s?)"
)
PERIOD = frozenset({"period", "interval", "every", "pattern", "step", "frequency", "freq"})
RANDOMNESS = re.compile(r"drop|stochastic|dpr")


def name_of(path: str) -> str:
    """The attribute's own name: `depths` for `config.depths.2`."""
    return next((part for part in reversed(path.split(".")) if not part.isdigit()), "")


def words(path: str) -> set[str]:
    return set(name_of(path).split("_"))


def all_words(path: str) -> set[str]:
    return set(re.split(r"[._]", path))


def guess_notes(paths: Iterable[str]) -> list[str]:
    """The report's line on attributes that were changed for their name alone, if there are any."""
    alike = defaultdict(list)
    for path in paths:
        alike[name_of(path)].append(path)
    named = [first + f" (and {len(more)} more of that name)" * bool(more) for first, *more in alike.values()]
    return [f"changed on a guess from the name: {', '.join(named)}"] if named else []
