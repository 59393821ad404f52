"""New tokens in the model: its rows, its settings, and all that a growth takes part in."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from support import same_state
from token_support import model_of, tokenizer_of
from torch import nn

import growkit
from growkit import GrowkitError, Tokens

COUNT = len(tokenizer_of())
IDS = torch.arange(5, 17).view(2, 6) * 7
MARKERS = ["<tool>", "</tool>", "<|call|>"]


class Own(nn.Module):
    """As in PyTorch's example: it flattens by a size of its own naming, and returns log-probabilities."""

    def __init__(self, rows=COUNT, is_tied=False):
        super().__init__()
        self.n, self.words, self.places = rows, nn.Embedding(rows, 8), nn.Embedding(rows + 1, 8)
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, rows)
        self.register_buffer("prior", torch.randn(rows))
        if is_tied:
            self.head.weight = self.words.weight

    def logits(self, ids):
        return (
            self.head(self.mix(self.words(ids) + self.places(torch.arange(ids.shape[1]))).tanh()) + self.prior
        )

    def forward(self, ids):
        return self.logits(ids).view(-1, self.n).log_softmax(1)


def train(model, optimizer, ids):
    optimizer.zero_grad()
    nn.functional.nll_loss(model(ids), ids.flatten()).backward()
    optimizer.step()


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("padding", [0, 2, 9])
def test_old_logits_stay_padding_goes_first_and_no_new_token_wins(padding, is_tied):
    model, tokenizer = Own(COUNT + padding, is_tied), tokenizer_of()
    grown = growkit.grow(model, IDS, Tokens(MARKERS, tokenizer))
    rows = COUNT + max(padding, 3)
    assert (len(tokenizer), grown.n, grown.head.out_features, grown.words.num_embeddings) == (
        COUNT + 3,
        *[rows] * 3,
    )
    assert grown.places.weight.shape == model.places.weight.shape
    assert (grown.head.weight is grown.words.weight) == is_tied
    old, new = model.logits(IDS), grown.logits(IDS)
    torch.testing.assert_close(new[..., :COUNT], old[..., :COUNT])
    assert (new[..., COUNT : COUNT + 3].amax(-1) < old[..., :COUNT].amax(-1)).all()
    taken = new.softmax(-1)[..., COUNT : COUNT + 3].sum(-1).mean().item()
    assert growkit.report(grown).new_token_probability == pytest.approx(taken, rel=1e-4)
    for name in ("words.weight", "head.bias"):
        new_rows = growkit.new_entries(grown)[name].view(rows, -1).all(1)
        assert new_rows.nonzero().flatten().tolist() == [COUNT, COUNT + 1, COUNT + 2]


def test_an_input_row_starts_from_its_own_pieces():
    model, pieces = Own(), tokenizer_of().encode("<tool>")
    row = growkit.grow(model, IDS, Tokens(MARKERS, tokenizer_of())).words.weight[COUNT]
    weights = torch.linalg.lstsq(model.words.weight[sorted(set(pieces))].T, row[:, None]).solution
    assert (weights > 0).all() and weights.sum().item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForMaskedLM", {"tie_word_embeddings": False}),
        ("RobertaForSequenceClassification", {"max_position_embeddings": COUNT, "num_labels": COUNT}),
        ("BartForConditionalGeneration", {}),
    ],
)
def test_a_transformers_model_grows_as_its_config_can_state(name, settings, tmp_path):
    model = model_of(name, vocab_size=COUNT, **settings).eval()
    ids = torch.cat([IDS, torch.full((2, 1), 2)], 1)
    example = {"input_ids": ids, "labels": ids if "Seq" not in name else ids[:, 0]}
    growkit.grow(model, example, Tokens(MARKERS, tokenizer_of())).save_pretrained(tmp_path)
    loaded, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert loaded.config.vocab_size == COUNT + 3 and not any(info.values())
    logits = loaded(**example).logits
    assert logits.shape[-1] == COUNT + 3 * ("Seq" not in name)
    torch.testing.assert_close(logits[..., :COUNT], model(**example).logits)


def test_an_adapter_on_the_head_and_the_embedding_grows_too():
    adapters = LoraConfig(r=2, target_modules=["lm_head", "embed_tokens"], init_lora_weights=False)
    model = get_peft_model(
        model_of("LlamaForCausalLM", vocab_size=COUNT, tie_word_embeddings=False), adapters
    ).eval()
    grown = growkit.grow(model, {"input_ids": IDS}, Tokens(MARKERS, tokenizer_of()))
    torch.testing.assert_close(grown(input_ids=IDS).logits[..., :COUNT], model(input_ids=IDS).logits)
    assert grown(input_ids=IDS * 0 + COUNT + 2).logits.shape[-1] == grown.config.vocab_size == COUNT + 3


def test_reused_rows_start_afresh_in_the_optimizer_and_in_carried_tensors_and_alone_are_trained():
    model = Own(COUNT + 2, is_tied=True)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, IDS)
    momentum, average = optimizer.state[model.words.weight]["exp_avg"], copy.deepcopy(model)
    grown = growkit.grow(model, IDS, Tokens(MARKERS, tokenizer_of()), optimizer=optimizer)
    carried = optimizer.state[grown.words.weight]["exp_avg"]
    assert (
        momentum[COUNT:].any()
        and not carried[COUNT:].any()
        and torch.equal(carried[:COUNT], momentum[:COUNT])
    )
    assert growkit.carry(grown, {"head.bias": torch.ones(COUNT + 2)})["head.bias"].sum() == COUNT
    assert same_state(growkit.carry(grown, average).state_dict(), grown.state_dict())
    growkit.freeze_old(grown, optimizer)
    before = grown.words.weight.detach().clone()
    train(grown, optimizer, IDS * 0 + COUNT)
    assert (grown.words.weight != before).any(1).nonzero().flatten().tolist() == [COUNT, COUNT + 1, COUNT + 2]


@pytest.mark.parametrize("place", [0, 1])
def test_it_joins_a_list_in_16_bits_and_is_saved_and_loaded(place, tmp_path):
    model, steps = Own(COUNT + 200).bfloat16(), [growkit.Widen(channels=2)]
    steps.insert(place, Tokens([f"<{n}>" for n in range(201)], tokenizer_of().backend_tokenizer))
    # The example has ids of padding rows, whose meaning changes.
    grown = growkit.grow(model, IDS * 4, steps)
    assert grown.words.weight.shape == (COUNT + 201, 10) and grown.words.weight.dtype == torch.bfloat16
    assert steps[place].tokenizer.encode("<200>").ids == [COUNT + 200]
    assert growkit.report(grown).stored_difference < 0.02
    growkit.save(grown, tmp_path / "grown.safetensors")
    loaded = growkit.load(tmp_path / "grown.safetensors", Own(COUNT + 200))
    assert same_state(loaded.state_dict(), grown.state_dict())
    assert growkit.new_entries(loaded)["words.weight"].all(1).sum() == 201


def test_tokens_that_the_tokenizer_got_earlier_get_their_rows():
    (tokenizer := tokenizer_of()).add_tokens(MARKERS[:2])
    grown = growkit.grow(model := Own(), IDS, Tokens(MARKERS, tokenizer))
    assert same_state(
        grown.state_dict(), growkit.grow(model, IDS, Tokens(MARKERS, tokenizer_of())).state_dict()
    )


def test_a_padding_row_that_the_model_gives_a_meaning_is_left_alone():
    model, tokenizer = Own(COUNT + 3), tokenizer_of()
    model.image_token_id = COUNT + 1
    grown = growkit.grow(model, IDS, Tokens(MARKERS, tokenizer))
    assert tokenizer.encode("<tool>") == [COUNT + 2] and grown.n == COUNT + 5
    assert torch.equal(grown.words.weight[COUNT + 1], model.words.weight[COUNT + 1])


def test_a_tokenizer_from_before_a_growth_can_not_take_its_rows_again():
    grown = growkit.grow(Own(), IDS, Tokens(MARKERS, tokenizer := tokenizer_of()))
    with pytest.raises(GrowkitError, match="that this tokenizer lacks"):
        growkit.grow(grown, IDS, Tokens(["<more>"], tokenizer_of()))
    assert growkit.grow(grown, IDS, Tokens(["<more>"], tokenizer)).n == COUNT + 4


class Checked(Own):
    def forward(self, ids):
        assert max(ids.flatten().tolist()) < COUNT
        return self.logits(ids)


class Cut(Own):
    def forward(self, ids):
        return self.logits(ids)[..., :COUNT]


@pytest.mark.parametrize(
    ("model", "steps", "message"),
    [
        (Own(50), lambda t: Tokens(MARKERS, t), "no embedding with rows"),
        (Own(5000), lambda t: Tokens(MARKERS, t), "may be trained"),
        (Cut(), lambda t: Tokens(MARKERS, t), "fixes its logits"),
        (Checked(), lambda t: Tokens(MARKERS, t), "fails on a new token"),
        (Own(), lambda t: Tokens(["the"], t), "has these already: 'the'"),
        (Own(), lambda t: [Tokens(["<a>"], t), Tokens(["<b>"], t)], "in one Tokens step"),
        (Own(), lambda t: [Tokens(["mast"], t), growkit.Deepen(1)], "block"),
        (Own(), lambda t: Tokens(MARKERS), "needs the model's tokenizer"),
        (Own(), lambda t: Tokens(MARKERS, "gpt2"), "tokenizer must be"),
        (Own(), lambda t: Tokens([""], t), "from 1 to"),
    ],
)
def test_a_refusal_leaves_the_model_and_the_tokenizer(model, steps, message):
    tokenizer, state = tokenizer_of(), copy.deepcopy(model.state_dict())
    with pytest.raises(GrowkitError, match=message):
        growkit.grow(model, IDS % 50, steps(tokenizer), inplace=True)
    assert len(tokenizer) == COUNT and type(tokenizer) is transformers.GPT2Tokenizer
    assert same_state(model.state_dict(), state)
