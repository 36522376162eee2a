"""Laws that the paths of any contrast obey."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pathsum
from pathsum.linear.secants import secant

import plain_model as plain
import tiny
from enumeration import assert_same, values_of
from secant_enumeration import both_runs

VIEWS = ("carry", "source", "step")
TOKEN, NEAR_TOKEN, NUDGE = 21, 22, 1e-5


@st.composite
def pairs(draw):
    """Two prompts that differ at one or two positions."""
    ids = draw(st.lists(st.integers(0, tiny.VOCAB - 1), min_size=2, max_size=6))
    contrast = list(ids)
    # The last two positions are within every window.
    for j in {draw(st.integers(0, len(ids) - 1)), len(ids) - draw(st.integers(1, 2))}:
        contrast[j] = (ids[j] + draw(st.integers(1, tiny.VOCAB - 1))) % tiny.VOCAB
    return ids, contrast


@settings(max_examples=8)
@given(
    name=st.sampled_from(tiny.VARIED),
    view=st.sampled_from(VIEWS),
    metric=st.sampled_from(["logit", "logprob", "prob"]),
    pair=pairs(),
)
def test_exchanging_the_prompts_negates_every_path(tiny_model, name, view, metric, pair):
    there, back = (
        tiny_model(name).expand(ids, 7, [2, 4], contrast=contrast, mlp=view, metric=metric)
        for ids, contrast in (pair, pair[::-1])
    )
    assert there.ends == pytest.approx(back.ends[::-1], abs=1e-9)
    for ask in (lambda p: p.top(15, prove=True), lambda p: p.split("through", "port")):
        assert_same(values_of(ask(there)), {row.name: -row.value for row in ask(back)})


@pytest.fixture(scope="module")
def nudged_model(tmp_path_factory):
    """A tiny model in which the embeddings of two tokens nearly coincide."""

    def nudge(embed):
        embed[NEAR_TOKEN] = embed[TOKEN] + NUDGE * embed[1]

    @functools.cache
    def load(name):
        folder = tmp_path_factory.mktemp(name)
        if name in tiny.TOYS:
            config, tensors = tiny.toy_checkpoint(**tiny.TOYS[name])
            nudge(tensors["embed.W_E"])
            tiny.save_toy(folder, config, tensors)
        else:
            reference = tiny.reference_model(name)
            nudge(reference.get_input_embeddings().weight)
            reference.save_pretrained(folder)
        return pathsum.load(folder, device="cpu", dtype="float64")

    return load


# With experts, the gradient through the router is a source of its own, so they are left out.
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "qwen3", "gemma2", "olmo2", "bloom", "solu"])
@settings(max_examples=2)
@given(ids=st.lists(st.integers(0, tiny.VOCAB - 1), min_size=3, max_size=5), back=st.integers(1, 2))
def test_as_the_contrast_nears_the_prompt_each_port_nears_its_gradient(
    nudged_model, name, ids, back
):
    model, ids, contrast = nudged_model(name), list(ids), list(ids)
    ids[-back], contrast[-back] = TOKEN, NEAR_TOKEN
    weights = model._loaded.weights
    run = plain.forward(weights, plain.embedded(weights, ids).requires_grad_())
    other = plain.run_on(weights, tuple(contrast))
    target, expected = run.logits[-1, 7] - run.logits[-1, 2], {}
    for layer, (a, b) in enumerate(zip(run.attention, other.attention, strict=True)):
        gradients = torch.autograd.grad(target, a.sides, retain_graph=True)
        for port, gradient, own, near in zip("QKV", gradients, a.sides, b.sides, strict=True):
            by_head = (gradient * (own - near)).sum((1, 2)).tolist()
            expected |= {f"L{layer}H{h}:{port}": value / NUDGE for h, value in enumerate(by_head)}
    rows = model.expand(ids, 7, 2, contrast=contrast).split("through", "port")
    largest = max(map(abs, expected.values()))
    assert_same({row.name: row.value / NUDGE for row in rows}, expected, 1e-3 * largest)


@settings(max_examples=16)
@given(name=st.sampled_from(tiny.VARIED), layer=st.integers(0, 1), pair=pairs())
def test_what_enters_a_head_or_an_mlp_equals_what_leaves_it(tiny_model, name, layer, pair):
    """What enters is the sum of the paths that end there. What leaves is its measured change."""
    model, (ids, contrast) = tiny_model(name), pair
    weights = model._loaded.weights
    block, (a, b) = weights.blocks[layer], both_runs(weights, ids, contrast)
    direction = torch.linspace(-1, 2, weights.embed.shape[1], dtype=torch.float64)
    own, other = a.attention[layer], b.attention[layer]
    leaving = {f"... > L{layer}H*": own.output - other.output}
    # A norm on the layer's output leaves no one head an output of its own.
    if block.mixer.out_norm.eps is None:
        leaving[f"... > L{layer}H1:QKV"] = own.by_head[1] - other.by_head[1]
    if block.mlp and not plain.has_experts(block.mlp):
        leaving[f"... > M{layer}"] = a.mlps[layer].output - b.mlps[layer].output
    paths = model.expand(ids, direction, layer=layer + 1, contrast=contrast, mlp="step")
    assert_same(
        values_of(paths.sum(*leaving)),
        {pattern: float(change[-1] @ direction) for pattern, change in leaving.items()},
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_where_two_inputs_meet_or_nearly_meet_a_secant_is_the_slope(dtype):
    x = torch.linspace(-2, 2, 9, dtype=dtype)
    for gap in (0, 4 * torch.finfo(dtype).eps):
        found = secant(torch.tanh, torch.stack([x + gap, x]))
        torch.testing.assert_close(found, 1 - x.tanh() ** 2, rtol=0, atol=1e-4)


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-8])
def test_a_secant_across_a_kink_is_rise_over_run_however_narrow(gap):
    x = torch.tensor([[gap], [-3 * gap]], dtype=torch.float64)
    assert float(secant(torch.relu, x)) == pytest.approx(0.25)
