"""`parameters=`."""

import pytest
import torch
import transformers
from support import images, mlp, small_cnn

import growkit


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("target", [2000, 5e4, 10**6])
def test_the_total_is_reached_from_below(target):
    grown = growkit.expand(small_cnn(), images(), parameters=target)
    assert 0.9 * target <= count(grown) <= target
    assert grown[0].out_channels / 8 == pytest.approx(grown[3].out_channels / 6, rel=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": 10}, "62 parameters already"),
        ({"parameters": 63}, "one of 68 does"),
        ({"parameters": 100, "channels": 2}, "not both"),
        ({"parameters": 10**15}, "limit"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.expand(mlp(3, 10, 2), torch.randn(4, 3), **options)


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1, "num_attention_heads": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))


def test_a_model_with_a_config_keeps_round_widths():
    grown = growkit.expand(llama(), torch.arange(5)[None], parameters=250_000)
    assert 225_000 <= count(grown) <= 250_000
    assert (grown.config.hidden_size % 64, grown.config.intermediate_size % 64) == (0, 0)
    assert growkit.report(grown).notes == []


def test_widths_that_break_quantisation_are_named_with_the_nearest_that_do_not():
    notes = growkit.report(growkit.expand(llama(), torch.arange(5)[None], 8)).notes
    assert [note for note in notes if "--multiple-of 32 gives 96, " in note and "224" in note]
