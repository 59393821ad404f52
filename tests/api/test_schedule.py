"""`GrowthSchedule` in a plain loop."""

import copy
import pickle

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from schedule_support import IDS, STAGES, STEPS, llama
from support import same_state
from sweep_transformers import tiny
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.flop_counter import FlopCounterMode

import growkit
from growkit.models import ResNet18
from growkit.verify.freshness import looks_trained


def loop(model, optimizer, schedule, steps, average=None):
    for step in steps:
        schedule.begin_step(step, optimizer)
        model.train()(IDS.roll(step, 1), labels=IDS.roll(step, 1)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if average:
            average.update_parameters(model)


def start(**options):
    model = llama()
    schedule = growkit.GrowthSchedule(model, IDS, STEPS, stages=STAGES, **options)
    return model, torch.optim.AdamW(model.parameters(), 0.01), schedule


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def test_waiting_blocks_cost_nothing_and_the_model_ends_as_it_was_built():
    model, optimizer, schedule = start()
    assert "After 25% of the steps: model.layers.1\n" in str(schedule)
    costs = []
    for step in range(STEPS):
        loop(model, optimizer, schedule, [step])
        costs.append(flops(model, IDS))
    one, two, four = costs[0], costs[5], costs[10]
    assert costs == [one] * 5 + [two] * 5 + [four] * 10
    assert four - two == 2 * (two - one) > 0 and four == flops(llama(), IDS)
    assert not any("forward" in vars(module) for module in model.modules())
    assert all(parameter.any() and optimizer.state[parameter] for parameter in model.parameters())


def test_growth_keeps_the_function_of_the_model_and_its_average():
    model = llama()
    average, optimizer = AveragedModel(model), torch.optim.AdamW(model.parameters(), 0.01)
    schedule = growkit.GrowthSchedule(model, IDS, STEPS, stages=STAGES, averages=[average])
    loop(model, optimizer, schedule, range(10), average)
    before = [each.train()(IDS).logits for each in (model, average.module)]
    schedule.begin_step(10, optimizer)
    for each, expected in zip((model, average.module), before, strict=True):
        assert torch.equal(each(IDS).logits, expected)
        for new, source in ((0, 1), (2, 3)):
            assert torch.equal(*(each.model.layers[i].mlp.up_proj.weight for i in (new, source)))


@pytest.mark.parametrize("stages", [None, {0: 0.25, 0.2: 0.5, 0.55: 1}], ids=["today's", "release 0.2's"])
def test_a_deep_model_resumes_on_the_stages_that_it_began_with(stages):
    def begin(stages):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 12}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=int(IDS.max()) + 1, **sizes)
        )
        schedule = growkit.GrowthSchedule(model, IDS, 25, stages=stages)
        return model, torch.optim.AdamW(model.parameters(), 0.01), schedule

    model, optimizer, schedule = begin(stages)
    assert ("After 92% of the steps" in str(schedule)) == (stages is None)
    # As blocks join; and while the last ones open, when no block waits.
    stops, saved = (14, 24), {}
    for step in range(25):
        saved |= {step: copy.deepcopy([model.state_dict(), optimizer.state_dict()])} if step in stops else {}
        loop(model, optimizer, schedule, [step])
    for step, (weights, state) in saved.items():
        again, optimizer, schedule = begin(None)
        again.load_state_dict(weights), optimizer.load_state_dict(state)
        loop(again, optimizer, schedule, range(step, 25))
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_copy_opens_until_it_equals_its_source():
    model, _, schedule = start()
    second, first = (layer.mlp.down_proj.weight for layer in model.model.layers[1::2])
    schedule.begin_step(0)
    for step, share in ((5, 0), (6, 0.5), (6, 0.5), (7, 1), (8, 1)):
        schedule.begin_step(step)
        torch.testing.assert_close(second, share * first)


def test_a_copy_has_the_scale_of_its_source_and_no_momentum():
    model, optimizer, schedule = start()
    loop(model, optimizer, schedule, range(5))
    schedule.begin_step(5, optimizer)
    new, source = (optimizer.state[layer.mlp.up_proj.weight] for layer in model.model.layers[1::2])
    assert torch.equal(new["exp_avg_sq"], source["exp_avg_sq"]) and not new["exp_avg"].any()
    assert new["step"] == 5 and new["step"] is not source["step"] and source["exp_avg"].any()


def test_the_blocks_that_train_are_spread_over_the_list():
    model = Branches(12)
    stages = {0: 0.25, 0.2: 0.5, 0.55: 1}
    assert str(growkit.GrowthSchedule(model, torch.randn(2, 6), 10, stages=stages)).splitlines() == [
        "After 20% of the steps: blocks.1, blocks.5, blocks.9",
        "After 55% of the steps: " + ", ".join(f"blocks.{index}" for index in range(0, 12, 2)),
        "This saves 33% of the FLOPs of as many steps of the whole model",
    ]


def test_a_model_saved_midway_is_a_plain_one_that_computes_the_same(tmp_path):
    model, optimizer, schedule = start()
    loop(model, optimizer, schedule, range(3))
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in (stock, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.train()(IDS).logits, model(IDS).logits)
        assert flops(other, IDS) > flops(model, IDS)


def test_a_run_resumes_to_the_same_weights_around_a_growth():
    model, optimizer, schedule = start()
    saved = {}
    for step in range(14):
        saved[step] = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        loop(model, optimizer, schedule, [step])
    for step in (9, 10, 11, 12):
        again, optimizer, schedule = start()
        again.load_state_dict(saved[step][0])
        optimizer.load_state_dict(saved[step][1])
        loop(again, optimizer, schedule, range(step, 14))
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_weights_of_another_run_are_refused_and_kept():
    model, optimizer, schedule = start()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(growkit.GrowkitError, match="not the weights of step 5"):
        schedule.begin_step(5, optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_compiled_model_follows_the_schedule():
    (model, optimizer, schedule), (plain, *rest) = start(), start()
    loop(torch.compile(model, backend="eager"), optimizer, schedule, range(12))
    loop(plain, *rest, range(12))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


class Branches(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)) for _ in range(count)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: ResNet18(width=4), (4, 1, 16, 16)), (Branches, (4, 6))],
    ids=["resnet", "sum"],
)
def test_other_kinds_of_block_join_and_learn_under_fused_sgd(build, shape):
    model, x = build(), torch.randn(shape)
    full, optimizer = flops(model, x), torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)
    schedule = growkit.GrowthSchedule(model, x, 8)
    schedule.begin_step(0, optimizer)
    assert flops(model, x) < 0.6 * full
    for step in range(8):
        schedule.begin_step(step, optimizer)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_block_that_other_code_depends_on_is_refused():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = nn.Linear(6, 6), nn.Linear(6, 6)

        def forward(self, x, notes):
            notes.append(hidden := self.inner(x).tanh())
            return x + self.outer(hidden)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(4))

        def forward(self, x):
            notes = []
            for block in self.blocks:
                x = block(x, notes)
            return x + notes[0]

    with pytest.raises(growkit.GrowkitError, match="skipping the waiting blocks changes"):
        growkit.GrowthSchedule(Net(), torch.randn(3, 6), 10)


@pytest.mark.parametrize("is_read", [False, True])
def test_a_second_result_keeps_a_block_from_waiting_only_if_it_is_read(is_read):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = nn.Linear(6, 9), nn.Linear(9, 6)

        def forward(self, x):
            return x + self.outer(weights := self.inner(x).softmax(-1)), weights

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(4))

        def forward(self, x):
            kept = []
            for block in self.blocks:
                x, weights = block(x)
                kept += [weights] * (is_read and block is self.blocks[0])
            return x, kept

    model, x = Net(), torch.randn(3, 6)
    whole, schedule = flops(model, x), growkit.GrowthSchedule(model, x, 10)
    schedule.begin_step(0)
    assert ("blocks.0" in str(schedule)) != is_read and flops(model, x) == whole / 4
    torch.testing.assert_close(model(x), model.eval()(x))


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 6, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **sizes, **dropouts))
    return (
        model,
        torch.optim.AdamW(model.parameters(), 0.01),
        growkit.GrowthSchedule(model, IDS, STEPS, stages=STAGES),
    )


def test_post_norm_blocks_join_without_a_jump_and_resume():
    (model, optimizer, schedule), saved = bert(), {}
    for step in range(13):
        saved[step], before = (
            copy.deepcopy((model.state_dict(), optimizer.state_dict())),
            model.eval()(IDS).logits,
        )
        schedule.begin_step(step, optimizer)
        torch.testing.assert_close(model.eval()(IDS).logits, after := model.train()(IDS).logits)
        if step in (5, 10):
            torch.testing.assert_close(after, before)
        loop(model, optimizer, schedule, [step])
    assert all(layer.output.LayerNorm.bias.any() for layer in model.bert.encoder.layer)
    for step in (4, 10):
        again, optimizer, schedule = bert()
        again.load_state_dict(saved[step][0])
        optimizer.load_state_dict(saved[step][1])
        loop(again, optimizer, schedule, range(step, 13))
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def without_biases():
    model = Branches()
    for block in model.blocks:
        block[0], block[2] = nn.Linear(6, 64, bias=False), nn.Linear(64, 6, bias=False)
    return model


@pytest.mark.parametrize(
    ("build", "x"),
    [(llama, IDS), (Branches, torch.linspace(-2, 2, 48).view(8, 6)), (without_biases, torch.ones(2, 6))],
)
def test_trained_weights_are_overwritten_only_on_request(build, x):
    optimizer = torch.optim.Adam((trained := build()).parameters(), 0.05)
    for _ in range(25):
        optimizer.zero_grad()
        (getattr(result := trained(x), "logits", result) - 99).square().mean().backward()
        optimizer.step()
    (model := build()).load_state_dict(trained.state_dict())
    with pytest.raises(growkit.GrowkitError, match="look trained"):
        growkit.GrowthSchedule(model, x, 10).begin_step(0)
    assert same_state(model.state_dict(), trained.state_dict())
    growkit.GrowthSchedule(model, x, 10, overwrite=True).begin_step(0)
    assert not same_state(model.state_dict(), trained.state_dict())


def test_a_run_that_restarts_its_count_keeps_its_weights():
    model, optimizer, schedule = start()
    loop(model, optimizer, schedule, range(8))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(growkit.GrowkitError, match=r"model\.layers\.1 look trained"):
        schedule.begin_step(0, optimizer)
    assert same_state(model.state_dict(), before)


@pytest.mark.parametrize(
    "init", ["kaiming_normal_", "xavier_uniform_", "orthogonal_", "trunc_normal_", "eye_"]
)
def test_no_usual_initialisation_is_taken_for_training(init):
    model = Branches(40)
    for parameter in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        getattr(nn.init, init)(parameter)
    assert not any(looks_trained(block, torch.clone) for block in model.blocks.bfloat16())


def test_the_cost_of_torchs_own_encoder_is_counted():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 4)
    assert growkit.GrowthSchedule(encoder, torch.randn(2, 3, 8)).cost == pytest.approx(0.675)


def test_experts_wait_too():
    model = tiny("Qwen3MoeForCausalLM")
    growkit.GrowthSchedule(model, IDS, 10).begin_step(0)
    assert not model.model.layers[0].mlp.experts.down_proj.any()


def test_a_budget_is_spent_in_more_steps():
    model, x = Branches(8), torch.randn(2, 6)
    whole, schedule = flops(model, x), growkit.GrowthSchedule(model, x, budget=27)
    spent = sum(schedule.begin_step(step) or flops(model, x) for step in range(schedule.steps))
    assert schedule.steps == 40 and spent == 27 * whole


def test_a_replica_skips_in_train_mode_and_runs_its_own_layers_in_eval_mode():
    model, x = Branches(), torch.randn(2, 6)
    growkit.GrowthSchedule(model, x, 10).begin_step(0)
    replica = model.blocks[0]._replicate_for_data_parallel()
    replica[2] = nn.Linear(9, 6)
    assert not replica(x).any() and replica.eval()(x).any() and not model.blocks[0].eval()(x).any()


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.inner, self.outer = style, nn.Linear(6, 9), nn.Linear(9, 6)
        self.norm = nn.BatchNorm1d(6) if style == "batch norm" else nn.LayerNorm(6)

    def forward(self, x):
        if self.style == "post-norm":
            return self.norm(x + self.outer(self.inner(x).tanh()))
        return x + self.outer(self.inner(self.norm(x)).tanh())


@settings(max_examples=15)
@given(
    style=st.sampled_from(["pre-norm", "post-norm", "batch norm"]),
    depth=st.integers(4, 7),
    shared=st.sampled_from([None, "inner", "outer"]),
    steps=st.integers(2, 12),
    times=st.sets(st.sampled_from([0.1, 0.3, 0.5, 0.8]), min_size=1, max_size=3),
    data=st.data(),
)
def test_any_schedule_keeps_the_function_resumes_and_ends_whole(style, depth, shared, steps, times, data):
    x, stop = torch.linspace(-2, 2, 48).sin().view(8, 6), data.draw(st.integers(1, steps - 1))
    stages = {time: (number + 1) / (len(times) + 1) for number, time in enumerate([0, *sorted(times)])}

    def begin():
        torch.manual_seed(0)
        model = nn.Sequential(*(Block(style) for _ in range(depth)))
        if shared:
            setattr(model[1], shared, getattr(model[-1], shared))
        return (
            model,
            torch.optim.Adam(model.parameters(), 0.01),
            growkit.GrowthSchedule(model, x, steps, stages=stages),
        )

    def train(model, optimizer, schedule, numbers):
        for step in numbers:
            before = model.eval()(x)
            schedule.begin_step(step, optimizer)
            # In so short a run, a block opens in the one step after it has joined.
            if step and not opening(step):
                torch.testing.assert_close(model(x), before, atol=1e-3, rtol=0)
            optimizer.zero_grad()
            (model.train()(x) - x.flip(0)).square().mean().backward()
            optimizer.step()

    def opening(step):
        return any(min(round(time * steps), steps - 1) == step - 1 for time in times)

    run, resumed = begin(), begin()
    train(*run, range(stop))
    for own, other in zip(resumed[:2], run, strict=False):
        own.load_state_dict(copy.deepcopy(other.state_dict()))
    for each in (run, resumed):
        train(*each, range(stop, steps))
    assert same_state(resumed[0].state_dict(), run[0].state_dict())
    assert all(parameter.grad is not None for parameter in run[0].parameters())
    assert all(vars(block).keys() == vars(Block(style)).keys() for block in run[0])


@pytest.mark.parametrize("stages", [{0: 1}, {0: 0.5, 0.5: 0.9}, {0.1: 0.5, 0.5: 1}, {0: 0.5, 1: 1}, [0, 1]])
def test_stages_that_do_not_end_in_the_whole_model_are_refused(stages):
    with pytest.raises(growkit.GrowkitError, match="stages maps"):
        growkit.GrowthSchedule(Branches(), torch.randn(2, 6), 10, stages=stages)


@pytest.mark.parametrize(
    ("length", "counts"), [(2, [1, 1, 2]), (3, [1, 2, 3]), (5, [1, 2, 5]), (7, [2, 4, 7])]
)
def test_a_share_of_the_blocks_is_rounded_to_the_nearest_count(length, counts):
    model, x = Branches(length), torch.randn(2, 6)
    whole, schedule = flops(model, x), growkit.GrowthSchedule(model, x, 100)
    for step, count in zip((0, 20, 55), counts, strict=True):
        schedule.begin_step(step)
        assert whole - flops(model, x) == (length - count) * (whole - flops(Branches(length - 1), x))
