"""`--device`, with the meta device standing in for a GPU."""

import pytest
import torch
from sweep_transformers import tiny

import growkit
from growkit.api.checkpoint import expand_source
from growkit.sources.devices import move_to
from growkit.sources.locating import locate
from growkit.sources.sharded import open_lazily
from growkit.store.stored_tensors import StoredTensor
from growkit.trace.lazy import LazyTensor, values_of
from growkit.trace.tensors import named_tensors


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_streamed_weights_stay_on_disk_and_arrive_on_the_device(name, tmp_path):
    tiny(name).bfloat16().save_pretrained(tmp_path, max_shard_size="8KB")
    model = open_lazily(locate(tmp_path)).model
    move_to(model, meta := torch.device("meta"))
    for tensor in named_tensors(model).values():
        assert tensor.device == values_of(tensor).device == values_of(tensor.to(torch.float32)).device == meta
        assert isinstance(tensor, LazyTensor) == (tensor.ndim > 1)
    assert isinstance(model.model.embed_tokens.weight.make, StoredTensor)
    hidden = model.model.embed_tokens(torch.zeros(1, 3, dtype=torch.long, device=meta))
    assert model.model.layers[0].self_attn.q_proj(hidden).is_meta


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_device_that_does_not_work_is_refused_before_the_source_is_read(device):
    with pytest.raises(growkit.GrowkitError, match=f"the device '{device}' can't be used"):
        expand_source("missing", [growkit.Widen(channels=1)], None, device=device)
