"""`growkit expand --tokens`."""

import pytest
import torch
from click.testing import CliRunner
from growkit.cli.main import growkit as command
from token_support import TEMPLATE, model_of, tokenizer_of
from transformers import AutoModelForCausalLM, AutoTokenizer

import growkit
from growkit.steps.tokens import read_tokens

COUNT = len(tokenizer_of())


def run(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokens.txt").write_text("<tool>\nthe\nmast\n")
    return model_of("LlamaForCausalLM", vocab_size=COUNT + 2, num_hidden_layers=1).eval()


@pytest.mark.parametrize(("shard", "flags"), [("1GB", ["--blocks", 1]), ("20KB", [])])
def test_the_folder_opens_without_growkit_and_passes_verify(model, shard, flags, tmp_path):
    model.save_pretrained("small", max_shard_size=shard)
    tokenizer_of().save_pretrained("small")
    (tmp_path / "small" / "merges.txt").write_text("#version: 0.2\n")
    done = run("expand", "small", "--tokens", "tokens.txt", *flags, "-o", "big")
    for text in ("Added 3 tokens", "2 in padding rows", "of the probability", "already: 'the'", "merges.txt"):
        assert text in done.output
    assert "into memory" not in done.output and "no tokens" not in done.output
    grown, tokenizer = AutoModelForCausalLM.from_pretrained("big"), AutoTokenizer.from_pretrained("big")
    assert tokenizer.encode("<tool>mast mast") == [COUNT, COUNT + 1, COUNT + 2]
    assert tokenizer.chat_template == TEMPLATE and grown.config.vocab_size == COUNT + 3
    assert "small/" not in (tmp_path / "big" / "tokenizer_config.json").read_text()
    ids = torch.tensor([tokenizer.encode("the old ship")])
    torch.testing.assert_close(grown(ids).logits[..., :COUNT], model(ids).logits[..., :COUNT])
    same = growkit.grow(model, ids, growkit.Tokens(["<tool>", "mast"], tokenizer_of()))
    assert torch.equal(grown.lm_head.weight, same.lm_head.weight)
    assert run("verify", "small", "big").exit_code == 0
    grown.lm_head.weight.data[COUNT - 1] += 1
    grown.save_pretrained("big", max_shard_size=shard)
    assert "not compute the same" in run("verify", "small", "big").output


def test_a_tokenizer_from_elsewhere_is_written_beside_a_file(model, tmp_path):
    model.save_pretrained("small")
    tokenizer_of().save_pretrained("words")
    flags = ["expand", "small", "--tokens", "tokens.txt", "-o", "big.safetensors"]
    assert "name one with --tokenizer" in run(*flags).output
    assert "Added 3 tokens" in run(*flags, "--tokenizer", "words", "--dry-run").output
    assert not list(tmp_path.glob("big*"))
    assert "big-tokenizer" in run(*flags, "--tokenizer", "words").output
    assert (
        len(AutoTokenizer.from_pretrained("big-tokenizer"))
        == growkit.load("big.safetensors").config.vocab_size
    )
    assert run("verify", "small", "big.safetensors").exit_code == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_as_people_save_it(encoding, tmp_path):
    (file := tmp_path / "tokens.txt").write_bytes(
        "<tool> \r\n\r\n\u00a0cafe\u0301\t\rNew York".encode(encoding)
    )
    assert read_tokens(file) == ["<tool>", "café", "New York"]


@pytest.mark.parametrize(
    ("data", "message"), [(b"caf\xe9\n", "not UTF-8"), (b"a\nmast\t12\n", "line 2"), (b" \n", "no tokens")]
)
def test_a_file_that_is_no_list_of_tokens_is_refused(data, message, tmp_path):
    (file := tmp_path / "tokens.txt").write_bytes(data)
    assert message in run("expand", "anything", "--tokens", file).output
