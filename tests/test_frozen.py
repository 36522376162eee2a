"""Targets, and experiments on the frozen model."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional

import pathsum
from pathsum import PathsumError
from pathsum.model import mlp
from pathsum.model.cases import VIEWS

import plain_model as plain
import tiny
from enumeration import assert_same, beginnings, every_path, merged, values_of

OTHER = [8, 1, 20, 6]


def test_every_kind_of_target(tiny_model):
    model = tiny_model("gelu")
    logits = model.expand(tiny.IDS).frozen(tiny.IDS, hold=())[2]
    cases = [
        ({}, logits.max() - logits.mean()),
        ({"target": 7}, logits[7] - logits.mean()),
        ({"target": "#7", "raw": True}, logits[7]),
        ({"target": 7, "versus": 2}, logits[7] - logits[2]),
        ({"target": [7, 8], "versus": [1, 2, 3]}, logits[7:9].mean() - logits[1:4].mean()),
    ]
    for options, expected in cases:
        paths = model.expand(tiny.IDS, at=2, **options)
        assert paths.total == pytest.approx(float(expected), abs=1e-9)
        assert float(paths.sum("...")) + paths.constant == pytest.approx(paths.total, abs=1e-9)


@pytest.mark.parametrize("layer", [0, 1, None])
def test_a_direction_is_read_where_it_is_asked_for(tiny_model, layer):
    direction = torch.linspace(-1, 2, 12)
    hidden = tiny.reference_model("gpt2")(torch.tensor([tiny.IDS]), output_hidden_states=True)
    paths = tiny_model("gpt2").expand(tiny.IDS, direction, layer=layer)
    stream = hidden.hidden_states[-1 if layer is None else layer][0, -1]
    assert paths.total == pytest.approx(float(stream @ direction), abs=1e-4)
    assert_same(values_of(paths.top(200)), merged(every_path(paths, "carry")))


def test_the_error_notices_a_wrong_gate(folder_of, monkeypatch):
    wrong = mlp.Activation("wrong", mlp.GELU_TANH.function, torch.sigmoid)
    monkeypatch.setitem(pathsum.model.families.settings._ACTIVATIONS, "gelu_new", wrong)
    with pytest.raises(pathsum.PathsumError, match="far beyond rounding"):
        print(pathsum.load(folder_of("gpt2")).expand(tiny.IDS, 7).split("head"))


@pytest.mark.parametrize(
    "activation",
    [mlp.GELU, mlp.GELU_TANH, mlp.RELU, mlp.SILU, mlp.SOLU, mlp.capped_swish(1.7, 7.0)],
)
def test_gates_are_exact_even_at_zero(activation):
    z = torch.tensor([-50, -2, -1e-30, 0, 1e-30, 0.3, 50], dtype=torch.float64)
    torch.testing.assert_close(activation.gate(z) * z, activation.function(z))


def test_a_gated_neuron_is_split_half_and_half(tiny_model):
    trace = tiny_model("llama").expand(tiny.IDS)._run.trace.mlps[0]
    neurons = trace.weights.neurons
    (w_gate, w_up), w_down = (m.weight for m in neurons.inputs), neurons.output.weight
    g, u = trace.neurons.preactivations
    x = torch.linspace(-1, 1, 48).view(4, 12).double()
    expected = (torch.sigmoid(g) * u * (x @ w_gate) + functional.silu(g) * (x @ w_up)) / 2 @ w_down
    torch.testing.assert_close(trace.neurons.held.forward(x), expected)


def test_moving_a_constant_from_the_output_bias_to_a_value_bias_moves_no_path(tmp_path):
    config, tensors = tiny.toy_checkpoint()
    before = pathsum.load(tiny.save_toy(tmp_path / "a", config, tensors), dtype="float64")
    tensors = {name: tensor.double() for name, tensor in tensors.items()}
    tensors["blocks.0.attn.b_V"][1] += 5
    tensors["blocks.0.attn.b_O"] -= 5 * tensors["blocks.0.attn.W_O"][1].sum(0)
    after = pathsum.load(tiny.save_toy(tmp_path / "b", config, tensors), dtype="float64")
    assert_same(
        *(values_of(m.expand(tiny.IDS, 7).split("path", "source")) for m in (before, after))
    )


@pytest.mark.parametrize("name", tiny.SMALL)
def test_frozen_the_model_is_linear_and_unfrozen_it_is_not(tiny_model, name):
    model = tiny_model(name)
    paths, a, b = model.expand(tiny.IDS), model.embed(tiny.IDS), model.embed(OTHER)

    def failure(hold):
        def g(embeddings):
            return paths.frozen(embeddings, hold=hold) - paths.frozen(0 * a, hold=hold)

        assert g(a).abs().max() > 0.1
        return (g(a + b) - g(a) - g(b)).abs().max()

    assert failure(("patterns", "divisors", "gates")) < 1e-9
    assert failure(("divisors", "gates")) > 0.01
    assert failure(()) > 0.01
    torch.testing.assert_close(paths.frozen(tiny.IDS), paths.frozen(tiny.IDS, hold=()))


@pytest.mark.parametrize("free", ["divisors", "gates"])
def test_each_hold_matters(tiny_model, free):
    paths = tiny_model("gpt2").expand(tiny.IDS)
    hold = {"patterns", "divisors", "gates"} - {free}
    assert (paths.frozen(OTHER, hold=hold) - paths.frozen(OTHER)).abs().max() > 0.01


@pytest.mark.parametrize("view", ["carry", "step"])
def test_a_swap_shows_the_frozen_function_beside_the_real_model(tiny_model, view):
    model, swapped = tiny_model("gpt2"), [3, 9, 5, 11]
    paths, real = (model.expand(ids, 7, 2, mlp=view) for ids in (tiny.IDS, swapped))
    swap = paths.swap(1, 9)
    frozen = paths.frozen(swapped)[-1]
    assert swap.frozen == pytest.approx(float(frozen[7] - frozen[2]))
    assert swap.predictions["frozen"][0].value == pytest.approx(float(frozen.softmax(-1).max()))
    assert swap.real == pytest.approx(real.total)
    assert_same({row.name: row.real for row in swap}, values_of(real.split("head")))
    before, after = (merged(every_path(run, view)) for run in (paths, real))
    for row in swap.by_path["rows"]:
        assert row.name.startswith("input@1")
        assert (row.value, row.real) == pytest.approx((before[row.name], after[row.name]))
    changes = paths.swap(1, 9, top=100).by_path["rows"]
    assert sum(row.frozen - row.value for row in changes) == pytest.approx(swap.frozen - swap.total)
    patterns = tiny.reference_model("gpt2")(torch.tensor([swapped]), output_attentions=True)
    for head in swap.attention:
        expected = patterns.attentions[int(head["name"][1])][0, int(head["name"][3]), -1]
        assert head["real"] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_a_swaps_gap_is_shared_among_what_was_held(tiny_model, name, view):
    paths, kinds = (
        tiny_model(name).expand(tiny.IDS, 7, 2, mlp=view),
        {"patterns", "divisors", "gates"},
    )

    def holding(hold):
        logits = paths.frozen([3, 17, 9, 11], hold=hold)[-1]
        return float(logits[7] - logits[2])

    swap, expected = paths.swap(2, 9), {}
    for kind in kinds:
        a, b = kinds - {kind}
        # Shapley's weights for three players.
        others = (([], 1 / 3), ([a], 1 / 6), ([b], 1 / 6), ([a, b], 1 / 3))
        expected[kind] = sum(w * (holding(held) - holding([*held, kind])) for held, w in others)
    if view == "source":
        expected["mlp_outputs"] = holding(kinds) - swap.frozen
    assert all(abs(value) > 1e-4 for value in expected.values())
    assert swap.gap == pytest.approx(expected, abs=1e-9)
    assert sum(swap.gap.values()) == pytest.approx(swap.real - swap.frozen, abs=1e-9)


def test_with_no_norms_or_mlps_a_swaps_gap_is_all_from_patterns(tiny_model):
    swap = tiny_model("shortformer").expand(tiny.IDS, 7).swap(2, 9)
    assert abs(swap.real - swap.frozen) > 1e-3
    expected = {"patterns": swap.real - swap.frozen, "divisors": 0, "gates": 0}
    assert swap.gap == pytest.approx(expected, abs=1e-9)


def test_with_no_mlps_none_of_a_swaps_gap_is_from_gates(tiny_model):
    gap = tiny_model("attn-only").expand(tiny.IDS, 7).swap(2, 9).gap
    assert gap["gates"] == pytest.approx(0, abs=1e-12)
    assert abs(gap["divisors"]) > 1e-3


@pytest.mark.parametrize("view", VIEWS)
def test_importance_is_the_loss_of_the_enumerated_paths(tiny_model, view):
    model = tiny_model("gpt2")
    paths, weights = model.expand(tiny.IDS, mlp=view), model._loaded.weights
    real = plain.run_on(weights, tuple(tiny.IDS)).streams[-1]
    listed = beginnings(weights, tiny.IDS, view, 2)

    def loss(keep):
        stream = torch.zeros(4, 12, dtype=torch.float64)
        for path in filter(keep, listed):
            stream[path.nodes[-1][1]] += path.value
        logits = plain.affine(weights.unembed, plain.normed(weights.final_norm, stream, real))[:3]
        return float(functional.cross_entropy(logits, torch.tensor(tiny.IDS[1:])))

    result = paths.importance()
    losses = [loss(lambda p, n=n: sum(s[0] == "L" for s, _ in p.nodes) <= n) for n in (-1, 0, 1, 2)]
    assert [result.baseline, *(row.value for row in result)] == pytest.approx(losses)
    assert [row.gain for row in result] == pytest.approx(
        [losses[n] - losses[n + 1] for n in range(3)]
    )
    ids = torch.tensor([tiny.IDS])
    assert result.total == pytest.approx(float(tiny.reference_model("gpt2")(ids, labels=ids).loss))
    assert abs(result.error) < 1e-9
    kept = float(paths.importance("... > L1H0@1"))
    assert kept == pytest.approx(loss(lambda path: path.nodes[-1] == ("L1H0", 1)))
    assert kept != pytest.approx(result.baseline)


def test_a_virtual_head_is_taken_apart_by_source(tiny_model):
    model = tiny_model("gpt2")
    paths = model.expand(tiny.IDS, 5)
    result = paths.path("token > L0H1 > L1H0")
    first, second = tiny.reference_model("gpt2")(
        torch.tensor([tiny.IDS]), output_attentions=True
    ).attentions
    pattern = (second[0, 0] @ first[0, 1]).double()
    torch.testing.assert_close(torch.tensor(result.pattern).double(), pattern, atol=1e-5, rtol=0)
    listed = [
        p
        for p in every_path(paths, "carry")
        if [n for n, _ in p.nodes] == ["token", "L0H1", "L1H0"]
    ]
    for row, entry in zip(result, result.ov["rows"], strict=True):
        assert row.value == pytest.approx(
            sum(p.value for p in listed if p.nodes[0][1] == row.position)
        )
        assert row.weight == pytest.approx(float(pattern[-1, row.position]), abs=1e-5)
        assert row.weight * row.ov == pytest.approx(row.value)
        assert entry.logits[result.ov["tokens"].index("5")] == pytest.approx(row.ov)
    effects = [float(model.expand(tiny.IDS, token).sum(result.path)) for token in range(tiny.VOCAB)]
    assert (result.up[0].value, result.down[0].value) == pytest.approx((max(effects), min(effects)))


@pytest.mark.parametrize("view", VIEWS)
def test_any_listed_path_can_be_taken_apart(tiny_model, view):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7, mlp=view)
    for row in paths.top(8):
        assert float(paths.path(row.name)) == pytest.approx(row.value)


def test_results_can_be_copied_and_pickled_without_the_model(tiny_model):
    result = tiny_model("gpt2").expand(tiny.IDS).explain()
    for twin in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert (twin.to_dict(), str(twin)) == (result.to_dict(), str(result))
    assert b"torch" not in pickle.dumps(result)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda model: model.expand([]), "empty"),
        (lambda model: model.expand([1, 99]), "99 is not a token id"),
        (lambda model: model.expand([1.5]), "not a token id"),
        (lambda model: model.expand(None), "text or a list"),
        (lambda model: model.expand([1] * 33), "33 tokens.*at most 32"),
        (lambda model: model.expand("1 " * 10**6), "characters"),
        (lambda model: model.expand([1, 2], at=2), "positions 0 to 1"),
        (lambda model: model.expand([1], mlp="cary"), "Did you mean carry"),
        (lambda model: model.expand([1], 3, 3), "every path would be zero"),
        (lambda model: model.expand([1], []), "empty"),
        (lambda model: model.expand([1], torch.ones(5)), "must be 12 finite"),
        (lambda model: model.expand([1], 3, layer=-1), "from 0 to 2"),
        (lambda model: model.expand([1]).top(0), "from 1 to 100,000"),
        (lambda model: model.expand([1]).sum(), "no pattern"),
        (lambda model: model.expand([1]).path("input > head"), "not one source or step"),
        (lambda model: model.expand([1]).importance(), "two or more"),
        (lambda model: model.expand([1]).frozen([1, 2]), "that length"),
        (lambda model: model.expand([1]).frozen([1], hold=["pattern"]), "Did you mean patterns"),
        (lambda model: model.expand([1, 1]).swap("1", 2), "at positions 0, 1"),
        (lambda model: model.expand([1, 2]).swap(0, 1), "changes nothing"),
    ],
)
def test_bad_arguments_are_refused(tiny_model, ask, message):
    with pytest.raises(PathsumError, match=message):
        ask(tiny_model("gpt2"))
