"""New tokens in each kind of tokenizer, also after saving and loading it."""

import pickle
import random

import pytest
import transformers
from token_support import TEXT, tokenizer_of
from transformers import AutoTokenizer

from growkit import GrowkitError
from growkit.integrations.tokenizer_extension import extension_for
from growkit.integrations.tokenizers import id_count

KINDS = ["bytes", "wordpiece", "sentencepiece", "unigram"]
WORDS = ["harpoon", "harpoons", "mast", "forecastle"]


def extend(tokenizer, tokens, config=None):
    extension = extension_for(tokenizer, tokens, id_count(tokenizer), config)
    extension.apply(tokenizer)
    return extension


def reloaded(tokenizer, folder, config=None):
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, config=config or transformers.PreTrainedConfig())


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("kind", KINDS)
def test_words_are_whole_tokens_and_other_text_stays_as_it_was(kind, tmp_path):
    old, tokenizer = tokenizer_of(kind), tokenizer_of(kind)
    # In two rounds, since the second builds on the edits of the first.
    first = extend(tokenizer, ["<tool>", *WORDS[:2]]).first
    extend(tokenizer, WORDS[2:])
    others = [*TEXT.split(), "harpooner", "masts", "topmast", "master", "forecastles", "fore", "<too>"]
    for new in (pickle.loads(pickle.dumps(tokenizer)), reloaded(tokenizer, tmp_path)):
        assert [encode(new, token) for token in ("<tool>", *WORDS[:2])] == [[first], [first + 1], [first + 2]]
        assert (new.chat_template, new.special_tokens_map) == (old.chat_template, old.special_tokens_map)
        assert new("the ship", "a whale") == old("the ship", "a whale")
        generator = random.Random(0)
        for _ in range(30):
            plain = " ".join(generator.choices(others, k=6))
            assert new.encode(plain) == old.encode(plain)
            word, ending = generator.choice(WORDS), generator.choice(["", ",", "'s", " the"])
            text = f"{plain} {word}{ending}"
            ids = encode(new, text)
            assert ids[: len(encode(old, plain))] == encode(old, plain)
            assert new.decode([ids[len(encode(old, plain))]]).strip() == word
            assert new.decode(ids) == old.decode(encode(old, text))


@pytest.mark.parametrize("kind", KINDS)
def test_a_marker_takes_one_id_matches_anywhere_and_leaves_the_class(kind):
    old, tokenizer = tokenizer_of(kind), tokenizer_of(kind)
    extension = extend(tokenizer, ["<Tool>", "the", "<Tool>", old.pad_token])
    assert list(extension.ids) == [len(old)] and type(tokenizer) is type(old)
    assert extension.notes == [f"the tokenizer has these already: 'the', {old.pad_token!r}"]
    assert len(old) in encode(tokenizer, "a<Tool>b")
    assert tokenizer.decode([len(old)], skip_special_tokens=True) == "<Tool>"


def test_accents_and_phrases_survive_a_byte_level_decoder(tmp_path):
    extend(tokenizer := tokenizer_of(), tokens := ["naïveté", "São Paulo", "<é>", "鲸鱼", "C++"])
    new = reloaded(tokenizer, tmp_path)
    assert [len(encode(new, token)) for token in tokens] == [1] * 5
    assert new.decode(encode(new, text := " ".join(tokens))) == text
    assert encode(new, "ABC++") == encode(tokenizer_of(), "ABC++")


def test_unigram_takes_a_word_of_a_script_without_spaces():
    extend(tokenizer := tokenizer_of("unigram"), ["鲸鱼"])
    assert tokenizer.decode(encode(tokenizer, "鲸鱼鲸鱼 the鲸鱼s")) == "鲸鱼鲸鱼 the鲸鱼s"


def test_a_word_keeps_its_old_entry_after_a_space_where_no_space_is_put_first():
    old, new = (tokenizer_of("sentencepiece", transformers.GemmaTokenizer) for _ in range(2))
    extension = extend(new, ["the", "mast"])
    assert encode(new, "the the mast") == [extension.first, *encode(old, " the"), extension.first + 2]


def test_a_bare_tokenizer_keeps_its_padding():
    (tokenizer := tokenizer_of().backend_tokenizer).enable_padding(length=3)
    first = extend(tokenizer, ["mast"]).first
    assert tokenizer.encode("mast mast").ids == [first, first + 1, 0]


def test_an_uncased_tokenizer_gets_a_word_once():
    assert len(extend(tokenizer := tokenizer_of("wordpiece"), ["Ahab", "AHAB", "THE"]).ids) == 1
    assert encode(tokenizer, "ahab") == [len(tokenizer) - 1]


def test_words_are_added_tokens_where_the_model_insists_on_a_class(tmp_path):
    config = transformers.Qwen2Config()
    extension = extend(tokenizer := tokenizer_of(cls=transformers.Qwen2Tokenizer), ["mast", "and"], config)
    new = reloaded(tokenizer, tmp_path, config)
    assert encode(new, "mast") == [extension.first] and extension.first not in encode(new, "masts")
    assert new.decode(encode(new, "the mast, too")) == "the mast, too"
    assert len(extension.ids) == len(encode(new, " and")) == 1 < len(encode(new, "and"))


def test_a_tokenizer_that_is_written_in_python_takes_markers():
    extension = extend(tokenizer := transformers.ByT5Tokenizer(extra_ids=0), ["<tool>"])
    assert encode(tokenizer, "<tool>") == [extension.first] and len(extension.pieces[0]) == 6


def test_what_would_lose_spaces_is_refused_and_changes_nothing():
    with pytest.raises(GrowkitError, match="'old man' would lose or gain spaces"):
        extend(tokenizer := tokenizer_of("unigram"), ["mast", "old man"])
    assert tokenizer.get_vocab() == tokenizer_of("unigram").get_vocab()
