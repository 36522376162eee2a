import functools
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

import pathsum
from pathsum import PathsumError
from pathsum.linear.margins import Margin, attention_from
from pathsum.linear.run import freeze
from pathsum.model.cases import VIEWS, Case
from pathsum.model.recording import record
from pathsum.model.units import Unit

import plain_model as plain
import tiny
from enumeration import (
    assert_largest,
    assert_same,
    beginnings,
    every_path,
    held_side,
    matrices_of,
    merged,
    read_by,
    values_of,
)
from secant_enumeration import list_key_side

EVERY_PAIR = 100_000


def margin_from_weights(row, source, sink=0.0):
    """Up to a shift, a score is the logarithm of its weight, so the margin needs only the pattern."""
    weights = torch.cat([row.double(), torch.tensor([sink], dtype=torch.float64)])
    others = weights.clone()
    others[source] = 0
    return float(weights[source].log() - torch.xlogy(others, others).sum() / others.sum())


def assert_terms_add_up(result, tolerance):
    assert abs(result.total) > 1e-3
    for side in (result.query, result.key):
        assert sum(row.value for row in side["rows"]) == pytest.approx(result.total, abs=tolerance)
    pairs = sum(row.value for row in result)
    assert pairs + result.constant == pytest.approx(result.total, abs=tolerance)


def parts_of_side(weights, layer, side):
    """The queries or keys of head 1 at every position, by what last wrote the stream they read."""
    attention, run = weights.blocks[layer].mixer, plain.run_on(weights, tuple(tiny.IDS))
    zeros = torch.zeros_like(run.embeddings)
    streams = defaultdict(zeros.clone)
    for path in beginnings(weights, tiny.IDS, "source", layer):
        writer, position = path.nodes[-1]
        streams[writer][position] += path.value
    held = functools.partial(held_side, attention, run.attention[layer], side)
    parts = {writer: held(stream) - held(zeros) for writer, stream in streams.items()}
    located = plain.with_positions(attention, side, zeros)
    matrix = plain.projection(attention, side)[0].weight.double()
    name, positions = ("query", "key")[side], plain.by_head(attention, side, located @ matrix)
    parts |= {f"{name} position": positions, f"{name} bias": held(zeros) - positions}
    return {writer: part[1] for writer, part in parts.items()}


@pytest.mark.parametrize("name", tiny.SMALL)
def test_a_pair_is_one_writers_query_times_anothers_key(tiny_model, name):
    model = tiny_model(name)
    weights = model._loaded.weights
    others = plain.run_on(weights, tuple(tiny.IDS)).attention[1].log_pattern[1, 3].exp()
    others[2] = 0
    mixture = torch.eye(4)[2] - (others / others.sum())[:4]
    queries, keys = (parts_of_side(weights, 1, side) for side in (plain.QUERY, plain.KEY))
    expected = {
        f"{a} x {b}": float(mixture @ key @ query[3]) * weights.blocks[1].mixer.scale
        for a, query in queries.items()
        for b, key in keys.items()
    }
    paths = model.expand(tiny.IDS)
    assert_same(values_of(paths.attention("L1H1", source=2, top=EVERY_PAIR)), expected)
    few = paths.attention("L1H1", source=2, top=3)
    assert_largest(few, expected, 3)
    unlisted = [value for pair, value in expected.items() if pair not in values_of(few)]
    assert few.rest == pytest.approx(sum(unlisted), abs=1e-9)
    assert sum(expected.values()) + few.constant == pytest.approx(few.total, abs=1e-9)


@pytest.mark.parametrize("name", tiny.SMALL)
def test_each_side_adds_up_to_the_margin_that_transformers_has(tiny_model, name):
    model = tiny_model(name)
    paths = model.expand(tiny.IDS)
    for layer, to in ((0, 2), (1, 3)):
        head = f"L{layer}H1"
        result = paths.attention(head, to=to, source=to - 1, top=EVERY_PAIR)
        assert_terms_add_up(result, 1e-9)
        row = plain.run_on(model._loaded.weights, tuple(tiny.IDS)).attention[layer].pattern[1, to]
        if name in tiny.FAMILIES:
            output = tiny.reference_model(name)(torch.tensor([tiny.IDS]), output_attentions=True)
            row = output.attentions[layer][0, 1, to]
        expected = margin_from_weights(row, to - 1, float(1 - row.sum()) * (name == "gpt_oss"))
        assert getattr(result, "capped", result.total) == pytest.approx(expected, abs=1e-3)
        for side in (paths.query, paths.key):
            expansion = side(head, to=to, source=to - 1)
            assert expansion.total == result.total
            assert abs(expansion.error) < 1e-9


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("side", ["query", "key"])
@pytest.mark.parametrize("name", ["gpt2-deep", "llama-biases", "shortformer"])
def test_a_margin_is_a_target_like_any_other(tiny_model, name, side, view):
    head = "L2H1" if name == "gpt2-deep" else "L1H1"
    paths = tiny_model(name).expand(tiny.IDS, mlp=view)
    expansion = getattr(paths, side)(head, source=1)
    listed = every_path(expansion, view)
    assert_largest(expansion.top(20, prove=True), merged(listed), 20)
    assert expansion.top().count == len(merged(listed))
    through = sum(path.value for path in listed if any(name == "L0H0" for name, _ in path.nodes))
    assert float(expansion.sum("... > L0H0 > ...")) == pytest.approx(through)
    for family in expansion.tree(6):
        assert float(expansion.sum(family.name)) == pytest.approx(family.value, abs=1e-9)
    rows = getattr(paths.attention(head, source=1), side)["rows"]
    heads = [row for row in expansion.split("head") if row.name[0] == "L"]
    assert_same(values_of(row for row in rows if row.name[0] == "L"), values_of(heads))
    assert str(expansion.explain())
    assert str(expansion.split("path"))


def frozen_key_side(weights, view, source):
    """The paths into the keys of L1H1 that make its margin for `source`, from the last position."""
    attention, run = (
        weights.blocks[1].mixer,
        plain.run_on(weights, tuple(tiny.IDS)).attention[1],
    )
    others = run.log_pattern[1, 3].exp()
    others[source] = 0
    shares = (torch.eye(4)[source] - (others / others.sum())[:4]) * attention.scale
    to_key = matrices_of(functools.partial(held_side, attention, run, plain.KEY), run.x)[1]
    covectors = shares[:, None] * (to_key @ run.sides[plain.QUERY][1, 3])
    return read_by(beginnings(weights, tiny.IDS, view, 1), dict(enumerate(covectors)))


@pytest.mark.parametrize("matching", [None, "... > L0H0 > ..."])
@pytest.mark.parametrize("contrast", [None, tiny.CONTRAST])
@pytest.mark.parametrize(
    ("name", "view"), [("gpt2", "carry"), ("mistral", "source"), ("gemma2", "step")]
)
def test_the_attended_key_is_explained_apart_from_its_rivals(
    tiny_model, name, view, contrast, matching
):
    model = tiny_model(name)
    keys = model.expand(tiny.IDS, mlp=view, contrast=contrast).key("L1H1", source=2)
    result = keys.explain(3, prove=True, matching=matching)
    if contrast:
        listed = list_key_side(model, tiny.IDS, contrast, view, layer=1, head=1, source=2)
    else:
        listed = frozen_key_side(model._loaded.weights, view, source=2)
    if matching:
        listed = [path for path in listed if any("L0H0" in step for step, _ in path.nodes)]
    attended = [path for path in listed if path.nodes[-1][1] == 2]
    rivals = [path for path in listed if path.nodes[-1][1] != 2]
    for found, paths in ((result.attended, attended), (result.rivals, rivals)):
        assert abs(found["value"]) > 1e-4
        assert found["value"] == pytest.approx(sum(path.value for path in paths), abs=1e-9)
        assert_largest(found["rows"], merged(paths), 3)
    text = " ".join(str(result).split())
    assert f"{result.attended['value']:+.3f} this key" in text
    assert f"{result.rivals['value']:+.3f} the other keys" in text


def test_one_prompt_of_a_batch_has_its_own_margin(tiny_model):
    model, head = tiny_model("gpt2")._loaded, Unit("head", 1, 0)
    cases = [Case(tuple(ids), (), 3, target=(7,)) for ids in (tiny.IDS, tiny.CONTRAST)]
    second, alone = freeze(model, cases).only(1), freeze(model, cases[1:])
    torch.testing.assert_close(attention_from(second, head, 3), attention_from(alone, head, 3))
    for port in "QK":
        ours, expected = (Margin(run, head, 3, 1).target(port) for run in (second, alone))
        torch.testing.assert_close(ours.covectors, expected.covectors)
        torch.testing.assert_close(ours.totals, expected.totals)


def test_an_attended_key_before_the_first_change_has_no_paths(tiny_model):
    keys = tiny_model("gpt2").expand(tiny.IDS, contrast=tiny.CONTRAST).key("L1H1", source=0)
    result = keys.explain(3)
    assert result.attended == {"value": 0, "rows": []}
    assert result.rivals["value"] == pytest.approx(keys.total, abs=1e-9)


@pytest.mark.parametrize("name", tiny.SMALL)
def test_leaving_out_part_of_the_key_bias_changes_no_logit(tiny_model, name):
    """The plain model adds the whole bias."""
    model, ids = tiny_model(name), (3, 17, 5, 11, 0, 22, 5, 9)
    expected = plain.run_on(model._loaded.weights, ids).logits
    torch.testing.assert_close(model.expand(ids).frozen(ids, hold=()), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "setting", [{"softcap": 1.5}, {"clamp": 1.0}, {"sinks": torch.ones(2, dtype=torch.float64)}]
)
def test_the_key_bias_is_kept_where_a_shift_of_the_keys_can_be_seen(tiny_model, setting):
    """The families that have these also turn whole keys by rotary, which keeps the bias anyway."""
    weights = tiny_model("gpt2")._loaded.weights
    blocks = [replace(b, mixer=replace(b.mixer, **setting)) for b in weights.blocks]
    weights = replace(weights, blocks=tuple(blocks))
    trace = record(weights, weights.embed_tokens(tiny.IDS)[None])
    expected = plain.run_on(weights, tuple(tiny.IDS)).final
    torch.testing.assert_close(trace.end.output[0], expected, rtol=0, atol=1e-10)


def test_a_huge_key_bias_that_no_softmax_sees_costs_float32_no_digits(tmp_path):
    config, tensors = tiny.toy_checkpoint()
    logits = []
    for size in (1, 1e6):
        tensors["blocks.0.attn.b_K"] *= size
        model = pathsum.load(tiny.save_toy(tmp_path / str(size), config, tensors), device="cpu")
        logits.append(model.expand(tiny.IDS).frozen(tiny.IDS, hold=()))
    torch.testing.assert_close(*logits)


@pytest.mark.parametrize(("name", "head"), [("gpt2", 9), ("pythia-70m", 2), ("smollm2-135m", 18)])
def test_margins_match_transformers_on_real_models(real_model, name, head):
    from transformers import AutoModelForCausalLM

    model = real_model(name)
    paths = model.expand("When Mary and John went to the store, John gave a drink to")
    reference = AutoModelForCausalLM.from_pretrained(
        model.info().model, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        patterns = reference(torch.tensor([paths._run.case.ids]), output_attentions=True).attentions
    for index in range(0, 8, 2):
        row = patterns[head][0, index, -1]
        result = paths.attention(f"L{head}H{index}", top=EVERY_PAIR)
        assert result.source == 1 + int(row[1:].argmax())
        assert result.total == pytest.approx(margin_from_weights(row, result.source), abs=0.01)
        assert_terms_add_up(result, 0.01)


def test_figures_from_an_independent_prototype(mary):
    keys = mary.attention("L5H5", to=10, source=5).key["rows"]
    assert (keys[0].name, keys[0].value) == ("L4H11", pytest.approx(2.22, abs=0.01))
    heads = [
        row for row in mary.attention("L9H9", source=" Mary").query["rows"] if row.name[0] == "L"
    ]
    assert values_of(heads[:2]) == pytest.approx({"L8H3": 2.04, "L8H6": 1.14}, abs=0.01)


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        ("L1H*", {}, "not one head"),
        ("L2H0", {}, "does not exist"),
        ("L1H0", {"to": 0}, "only one source"),
        ("L1H0", {"to": 1, "source": 2}, "cannot see position 2"),
        ("L1H0", {"source": 0}, "reads positions 1 to 3"),
    ],
)
def test_a_look_that_cannot_happen_is_refused(tiny_model, head, options, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("mistral").expand(tiny.IDS).attention(head, **options)
