"""Tell which token ids one stored model has that another has not, where no plan says so."""

import filecmp
from typing import Any

from growkit.integrations import tokenizers
from growkit.pipeline.history import History, history_of
from growkit.pipeline.new_entries import mask_of
from growkit.sources.opening import Source
from growkit.verify.old_tokens import on_old_tokens
from growkit.verify.reference import Reference


def without_new_tokens(reference: Reference, before: Source, after: Source) -> Reference:
    """Return the reference of `before` on the tokens that it shares with `after`."""
    (old, old_head), (new, new_head) = (tokenizers.token_weights(each.model) for each in (before, after))
    if old is None or new is None or new.ndim != 2:
        return reference
    ids = [*range(len(old), len(new)), *(_by_tokenizers(before, after) or _by_record(before, after, new))]
    if not ids or not min(ids):
        return reference
    logits = [len(head) for head in (old_head, new_head) if head is not None]
    return on_old_tokens(reference, before.model, range(min(ids), max(ids) + 1), logits)


def _by_tokenizers(before: Source, after: Source) -> range:
    folders = [source.path.parent for source in (before, after) if source.has_folder]
    if len(folders) < 2 or not all(map(tokenizers.has_tokenizer, folders)):
        return range(0)
    old, new = (folder / "tokenizer.json" for folder in folders)
    if not new.is_file() or (old.is_file() and filecmp.cmp(old, new, shallow=False)):
        return range(0)
    return range(*(tokenizers.id_count(tokenizers.open_tokenizer(folder)) for folder in folders))


def _by_record(before: Source, after: Source, table: Any) -> list[int]:
    """The rows that the last growth of `after` made wholly new, unless `before` has been through it too."""
    earlier, later = ((history_of(source.model) or History()).new for source in (before, after))
    name = next(name for name, parameter in after.model.named_parameters() if parameter is table)
    if name not in later or later == earlier:
        return []
    return mask_of(name, table, later).all(1).nonzero().flatten().tolist()
