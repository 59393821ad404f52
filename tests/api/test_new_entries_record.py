"""The record of new entries, in models that other libraries have saved, loaded, wrapped or adapted."""

import copy
import json

import pytest
import torch
import transformers
from support import Net, mlp
from torch import nn

import growkit

IDS = torch.arange(3, 11)[None]
SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def llama():
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=2)
    return growkit.deepen(transformers.LlamaForCausalLM(config).eval(), IDS, where="model.layers.0")


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    llama.save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def trained(model, **options):
    """The layers that train, with the new block, which is number 1, as "new"."""
    growkit.freeze_old(model, **options)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {"new" if "layers.1." in name or "layer.1." in name else name.rpartition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("AutoModelForCausalLM", []),
        ("AutoModel", []),
        ("AutoModelForTokenClassification", ["score"]),
        ("AutoModelForQuestionAnswering", ["qa_outputs"]),
    ],
)
def test_under_any_head_and_after_saving_that_again(folder, kind, head, tmp_path):
    getattr(transformers, kind).from_pretrained(folder).save_pretrained(tmp_path)
    assert trained(getattr(transformers, kind).from_pretrained(tmp_path)) == {"new", *head}


@pytest.mark.parametrize("target", ["again", "again.safetensors"])
def test_through_growkits_own_files(folder, target, tmp_path):
    growkit.save(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path / target)
    assert trained(growkit.load(tmp_path / target)) == {"new"}


def test_a_folder_of_the_second_release_under_another_head(llama, folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    del model.config._growkit_new_entries
    model.save_pretrained(tmp_path / "old")
    new = {name: [] for name, mask in growkit.new_entries(llama).items() if mask.any()}
    (tmp_path / "old" / "growkit.json").write_text(json.dumps({"version": 1, "new": new}))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "old")
    assert trained(model) == {"new", "score"}
    model.save_pretrained(tmp_path / "later")
    assert trained(type(model).from_pretrained(tmp_path / "later")) == {"new", "score"}


def test_a_frozen_model_with_statistics_is_saved_as_an_ordinary_folder(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[2], layer_type="basic")
    growkit.expand(transformers.ResNetModel(config).eval(), torch.randn(2, 3, 8, 8), 2).save_pretrained(
        tmp_path / "a"
    )
    growkit.freeze_old(model := transformers.ResNetModel.from_pretrained(tmp_path / "a"))
    growkit.save(model, tmp_path / "b")
    again = transformers.ResNetModel.from_pretrained(tmp_path / "b")
    torch.testing.assert_close(growkit.new_entries(again), growkit.new_entries(model))


def test_rows_of_later_tokens_are_new_and_a_head_of_another_size_is(llama):
    (model := copy.deepcopy(llama)).resize_token_embeddings(23, mean_resizing=False)
    masks = growkit.new_entries(model)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert masks[name].all(1).tolist() == masks[name].any(1).tolist() == [False] * 20 + [True] * 3
    wide = growkit.expand(mlp(4, 6, 3), torch.randn(2, 4), 2)
    wide[-1] = nn.Linear(8, 5)
    assert [bool(mask.all()) for mask in growkit.new_entries(wide).values()] == [False, False, True, True]


def test_peft_trains_the_adapters_of_new_blocks_and_nothing_that_it_would_not_save(folder):
    peft = pytest.importorskip("peft")

    def adapted(**options):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["o_proj"], **options))

    model = adapted(task_type="SEQ_CLS")
    assert len(trained(model)) == 2
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert len(names) == len(peft.get_peft_model_state_dict(model)) - 2 * 2 == 3
    growkit.unfreeze(model)
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 7
    assert len(trained(adapted(), also="model.norm")) == 2
    with pytest.raises(growkit.GrowkitError, match="nothing would train"):
        growkit.freeze_old(adapted(layers_to_transform=[0]))


def test_a_layer_in_a_wrapper_written_by_hand_stays_old_with_its_adapter(llama):
    model = copy.deepcopy(llama)
    for layer in model.model.layers:
        layer.mlp.up_proj = nn.ModuleDict({"extra": nn.Linear(16, 8), "inner": layer.mlp.up_proj})
    model.model.norm = nn.Sequential(model.model.norm)
    assert trained(model) == {"new"}


def test_the_users_own_layers_around_it_train_and_pretrained_ones_do_not(folder, tmp_path):
    transformers.LlamaModel(transformers.LlamaConfig(**SIZES, num_hidden_layers=1)).save_pretrained(tmp_path)
    parts = [transformers.AutoModel.from_pretrained(path) for path in (folder, tmp_path)]
    model = nn.ModuleList([*parts, nn.Linear(16, 2), nn.Linear(16, 2).requires_grad_(False)])
    assert trained(model) == {"new", "2"}


def test_a_model_that_grew_with_layers_around_it_knows_them_after_loading_its_part(tmp_path):
    def around(encoder):
        return Net(lambda m, ids: m.dense(m.encoder(ids)[0]), encoder=encoder, dense=nn.Linear(16, 3)).eval()

    model = around(transformers.BertModel(transformers.BertConfig(**SIZES, num_hidden_layers=1)))
    growkit.deepen(model, IDS, 1).encoder.save_pretrained(tmp_path)
    encoder = transformers.AutoModel.from_pretrained(tmp_path)
    assert trained(around(encoder)) == {"new"}
    assert trained(encoder) == {"new"}


def test_a_part_that_grew_last_has_the_say():
    model = growkit.expand(nn.Sequential(mlp(4, 6, 4), nn.Linear(4, 2)), x := torch.randn(2, 4), 1)
    growkit.expand(model[0], x, 2, inplace=True)
    masks = growkit.new_entries(model)
    assert masks["0.0.bias"].tolist() == [False] * 7 + [True] * 2 and not masks["1.weight"].any()


def test_a_diffusers_model_keeps_it_through_its_own_saving_and_growkits(tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    sizes = {"num_attention_heads": 1, "attention_head_dim": 8, "sample_size": 4, "num_embeds_ada_norm": 2}
    example = {
        "hidden_states": torch.randn(1, 4, 4, 4),
        "timestep": IDS[0, :1],
        "class_labels": IDS[0, :1] * 0,
    }
    deep = growkit.deepen(kind(num_layers=1, **sizes).eval(), example, 1)
    growkit.save(deep, tmp_path / "a")
    kind.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    for model in (kind.from_pretrained(tmp_path / "b"), growkit.load(tmp_path / "b")):
        torch.testing.assert_close(growkit.new_entries(model), growkit.new_entries(deep))


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), ('{"version": 2}', "upgrade"), ('{"version": 1}', "damaged")]
)
def test_a_bad_record_is_refused(folder, text, message):
    model = transformers.AutoModel.from_pretrained(folder)
    model.config._growkit_new_entries = text
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.freeze_old(model)


def test_a_model_whose_names_are_past_recognition_is_refused():
    wide = growkit.expand(mlp(4, 6, 6, 3), torch.randn(2, 4), 2)
    wide.first, wide.second = wide._modules.pop("0"), wide._modules.pop("2")
    with pytest.raises(growkit.GrowkitError, match="can't tell the old ones"):
        growkit.freeze_old(wide)
