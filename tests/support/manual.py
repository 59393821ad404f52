"""Runs the Python of a page of the manual, in the working directory."""

from growkit.cli.main import growkit as command
from sweep_transformers import tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def write_language_model(folder):
    """Stands in for the folder that the guide's first command makes from a model on the hub."""
    words = Tokenizer(models.WordLevel({"?": 3, "model": 4, "learn": 5}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("small")
    tiny("LlamaForCausalLM").save_pretrained("small")
    command(["expand", "small", "--channels", "64", "-o", folder], standalone_mode=False)


def run_page(page, code):
    if page.stem in ("language-models", "tokens"):
        write_language_model("wide")
    namespace = {"__name__": "example"}
    exec(compile(code, str(page), "exec"), namespace)
    assert "growkit" in namespace
