"""The scripts in examples/, at toy size."""

import runpy
from pathlib import Path

import pytest
from sweep_transformers import tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.filterwarnings("ignore")
def test_every_way_to_adapt_lowers_the_loss_on_the_new_text(tmp_path, capsys):
    words = Tokenizer(models.WordLevel({"?": 3, "new": 4, "old": 5, "text": 6}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tiny("LlamaForCausalLM").save_pretrained(tmp_path)
    for name in ("new", "old"):
        (tmp_path / name).write_text(f"{name} text " * 300)
    main = runpy.run_path(str(EXAMPLES / "adapt_with_new_blocks.py"))["main"]
    main([str(tmp_path / "new"), str(tmp_path / "old"), "--model", str(tmp_path), "--steps=5", "--length=8"])
    before, *after = (float(line.split("|")[4]) for line in capsys.readouterr().out.splitlines()[2:])
    assert len(after) == 3 and max(after) < before
