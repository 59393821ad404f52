"""A model that takes images or sound beside text is verified on them, though its example has text only."""

import pytest
import torch
from checks import idle_blocks, output_difference
from sweep_multimodal import media_of, tiny
from torch import nn

import growkit

TEXT = {"input_ids": torch.tensor([[5, 9, 4, 11]])}


def test_no_new_block_comes_before_the_layers_that_get_image_features():
    model = tiny("Qwen3VL")
    deep = growkit.deepen(model, TEXT, 4, only="model.language_model")
    assert {"the model on an image", "the model on a video"} < set(growkit.report(deep).paths)
    examples = list(media_of(model).values())
    assert [output_difference(model, deep, example) for example in examples] == [0, 0]
    assert idle_blocks(deep, growkit.report(deep).layers, examples) == []


def test_widening_is_checked_on_sound():
    model = tiny("Qwen2Audio")
    wide = growkit.expand(model, TEXT, 8)
    assert wide.config.text_config.hidden_size > model.config.text_config.hidden_size
    assert output_difference(model, wide, media_of(model)["sound"]) < 1e-5


def test_an_image_that_cannot_be_made_is_asked_for():
    model = tiny("Llava")
    model.config.vision_config.image_size = 3  # The tower keeps the size that it was built with.
    with pytest.raises(growkit.GrowkitError, match=r"also takes an image.*growkit\.Example"):
        growkit.expand(model, TEXT, 8)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.vision = nn.Embedding(12, 4), nn.Linear(3, 4)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 1, 4, 0, norm_first=True) for _ in range(3))

    def forward(self, input_ids, images=None):
        x = self.words(input_ids)
        for number, layer in enumerate(self.layers):
            x = layer(x) + (self.vision(images["rgb"]) if images and number < 2 else 0)
        return x


def test_the_users_own_tower_needs_an_example_which_then_decides_the_places():
    model, both = Captioner().eval(), TEXT | {"images": {"rgb": torch.randn(1, 1, 3)}}
    with pytest.raises(growkit.GrowkitError, match="also takes an image"):
        growkit.deepen(model, TEXT, 3)
    deep = growkit.deepen(model, [growkit.Example(TEXT), growkit.Example(both)], 3)
    assert output_difference(model, deep, both) < 1e-6 and len(deep.layers) == 6
