"""Neurons as steps, sources and targets, against listing every path through each."""

import functools
import pickle
from collections import defaultdict
from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pathsum
from pathsum import PathsumError

import plain_model as plain
import tiny
from enumeration import (
    assert_largest,
    assert_same,
    beginnings,
    every_path,
    merged,
    read_by,
    values_of,
    whole,
)
from matcher import ANYTHING, Pattern, chain_of, negation
from secant_enumeration import both_runs, list_contrast

IDS, CONTRAST = tiny.IDS[:3], [3, 9, 5]
DENSE = ["gpt2", "gpt_neox", "gemma2", "solu"]
KINDS = pytest.mark.parametrize("contrast", [None, CONTRAST], ids=["frozen", "contrast"])


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Models with four neurons to a layer, so that every path through each can be listed."""

    @functools.cache
    def load(name):
        key = {"gpt2": "n_inner", "solu": "d_mlp"}.get(name, "intermediate_size")
        folder = tiny.save(name, tmp_path_factory.mktemp(name), **{key: 4})
        return pathsum.load(folder, device="cpu", dtype="float64")

    return load


@pytest.fixture(scope="module")
def listing(narrow):
    @functools.cache
    def listed(name, contrasted, view):
        model = narrow(name)
        if contrasted:
            return list_contrast(model, IDS, 7, contrast=CONTRAST, view=view).paths
        return every_path(model.expand(IDS, 7), view)

    return lambda name, contrast, view: listed(name, contrast is not None, view)


def through(paths, name_of):
    sums = defaultdict(float)
    for path in paths:
        for name, position in path.nodes:
            if "N" in name:
                sums[name_of(name, position)] += path.value
    return sums


@KINDS
@pytest.mark.parametrize("name", DENSE)
def test_a_neuron_has_all_paths_through_it_in_every_view(narrow, listing, name, contrast):
    for view in ("carry", "step", "source"):
        listed = listing(name, contrast, "neuron sources" if view == "source" else "neuron steps")
        paths = narrow(name).expand(IDS, 7, contrast=contrast, mlp=view)
        split = paths.split("neuron")
        assert_same(values_of(split), through(listed, lambda name, _: name))
        assert_same(values_of(paths.split("neuron,position")), through(listed, "{}@{}".format))
        assert len(split) == 8
        assert [abs(row.value) for row in split] == sorted(
            (abs(r.value) for r in split), reverse=True
        )
        for few in (paths.split("neuron", top=3), split):
            names = {row.name for row in few}
            rest = sum(p.value for p in listed if names.isdisjoint(name for name, _ in p.nodes))
            assert few.rest == pytest.approx(rest, abs=1e-9)
        few = paths.split("position", "neuron", top=3)
        nodes = {(row.name.partition("@")[0], row.position) for row in few}
        rest = sum(path.value for path in listed if nodes.isdisjoint(path.nodes))
        assert few.rest == pytest.approx(rest, abs=1e-9)


@KINDS
@pytest.mark.parametrize("name", [name for name in tiny.SMALL if name not in tiny.WITH_EXPERTS])
def test_the_neurons_of_a_layer_add_up_to_their_mlp(tiny_model, name, contrast):
    model = tiny_model(name)
    if not model._loaded.weights.has_mlps:
        with pytest.raises(PathsumError, match="no MLPs"):
            model.expand(IDS, 7).split("neuron")
        return
    mlps = values_of(model.expand(IDS, 7, contrast=contrast, mlp="step").split("through"))
    split = model.expand(IDS, 7, contrast=contrast).split("neuron")
    sums = defaultdict(float)
    for row in split:
        sums[f"M{row.layer}"] += row.value
    assert_same(sums, {name: value for name, value in mlps.items() if name[0] == "M"})
    assert_same(sums, {group.name: group.value for group in split.groups})


def test_a_model_with_some_experts_is_split_by_its_other_neurons(tiny_model):
    paths = tiny_model("qwen3_moe").expand(IDS, 7, contrast=CONTRAST, mlp="step")
    split = paths.split("neuron")
    assert values_of(split.groups) == pytest.approx({"M0": paths.split("through")["M0"].value})
    assert any("experts are left whole" in note for note in split.notes)


def one(text, test):
    return Pattern(text, lambda nodes: len(nodes) == 1 and test(*nodes[0]))


NEURONS = [
    one("M0N2", lambda name, _: name == "M0N2"),
    one("M0N2-3", lambda name, _: name[:3] == "M0N" and name[3] in "23"),
    one("M*N3@2", lambda name, at: name[2:] == "N3" and at == 2),
    one("M1N*", lambda name, _: name[:3] == "M1N"),
    one("M0", lambda name, _: name[:2] == "M0"),
    one("mlp", lambda name, _: name[0] == "M"),
]
HEADS = [one("L0H1", lambda name, _: name[:4] == "L0H1"), one("L1H*", lambda n, _: n[:2] == "L1")]
INPUT = one("input", lambda name, _: name == "input")


def with_any_mlps_left_out(pattern):
    """View carry: a path matches if it does once some of its MLP steps are struck out."""

    def matches(nodes):
        mlps = [n for n, (name, _) in enumerate(nodes) if name[0] == "M"]
        struck = (set(some) for size in range(len(mlps) + 1) for some in combinations(mlps, size))
        return any(
            pattern.matches(tuple(node for n, node in enumerate(nodes) if n not in out))
            for out in struck
        )

    return Pattern(pattern.text, matches)


@KINDS
@pytest.mark.parametrize("view", ["carry", "step", "source"])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
def test_patterns_that_name_neurons_equal_an_independent_matcher(
    narrow, listing, name, view, contrast
):
    paths = narrow(name).expand(IDS, 7, contrast=contrast, mlp=view)
    routes = defaultdict(float)
    for path in listing(name, contrast, "neuron sources" if view == "source" else "neuron steps"):
        # No pattern here tells ports, parts of input or earlier positions apart.
        nodes = ((whole(name.partition(":")[0]), 2 * (at == 2)) for name, at in path.nodes)
        routes[tuple(nodes)] += path.value
    around = st.lists(st.sampled_from([*HEADS, *[ANYTHING] * 4]), max_size=2)
    first = st.just([]) if view == "source" else st.builds(lambda more: [INPUT, *more], around)
    pieces = st.tuples(first, st.sampled_from(NEURONS), around)
    chains = pieces.map(lambda p: chain_of([*p[0], p[1], *p[2]]))
    chains = chains.map(with_any_mlps_left_out) if view == "carry" else chains
    found = []

    @settings(max_examples=15)
    @given(chains, chains.map(negation))
    def check(some, others):
        both = Pattern(
            f"{some.text} and {others.text}", lambda n: some.matches(n) and others.matches(n)
        )
        for pattern in (some, both):
            expected = sum(value for nodes, value in routes.items() if pattern.matches(nodes))
            try:
                value = float(paths.sum(pattern.text))
            except PathsumError as error:
                assert "can match nothing" in str(error)  # noqa: PT017
                value = 0
            assert value == pytest.approx(expected, abs=1e-9)
            found.append(bool(expected) and "M" in pattern.text)

    check()
    assert sum(found) >= 4


@KINDS
@pytest.mark.parametrize("prove", [True, False])
@pytest.mark.parametrize("view", ["step", "source"])
def test_the_largest_paths_through_neurons_are_found_and_counted(
    narrow, listing, view, contrast, prove
):
    paths = narrow("gemma2").expand(IDS, 7, contrast=contrast, mlp=view)
    listed = listing("gemma2", contrast, f"neuron {view}s")
    pattern = "... > M*N2-3 > ..."
    kept = [p for p in listed if any("N" in name and name[-1] >= "2" for name, _ in p.nodes)]
    top = paths.top(12, prove=prove, matching=pattern)
    assert_largest(top, merged(kept), 12)
    assert top.count == len(merged(kept))
    assert [float(paths.sum(row.name)) for row in top[:3]] == pytest.approx(
        [r.value for r in top[:3]]
    )
    assert paths.path(top[0].name).value == pytest.approx(top[0].value)


@KINDS
def test_other_splits_know_a_neuron_by_its_mlp(narrow, listing, contrast):
    paths = narrow("gpt2").expand(IDS, 7, contrast=contrast, mlp="step")
    kept = [p for p in listing("gpt2", contrast, "neuron steps") if "M0N3" in dict(p.nodes)]
    last, passed = defaultdict(float), defaultdict(float)
    for path in kept:
        last[path.writer.partition("N")[0]] += path.value
        for name, _ in path.nodes[1:]:
            passed[name.partition("N")[0].partition(":")[0]] += path.value
    pattern = "... > M0N3 > ..."
    assert_same(values_of(paths.split("head", matching=pattern)), last)
    assert_same(values_of(paths.split("through", matching=pattern)), passed)
    assert_same(values_of(paths.split("neuron", matching=pattern)), through(kept, lambda n, _: n))
    for key in ("order", "token", "path", "layer,token"):
        rows = paths.split(key, matching=pattern)
        assert sum(row.value for row in rows) == pytest.approx(sum(path.value for path in kept))


def test_naming_an_mlp_in_view_carry_changes_no_other_family(tiny_model):
    paths = tiny_model("gpt2-deep").expand(tiny.IDS, 7)
    family, alone = "input > L0H1 > L2H0", float(paths.sum("input > L0H1 > L2H0"))
    parts = paths.sum(f"{family} and ... > M1N2 > ...", f"{family} and not ... > M1N2 > ...")
    assert parts[0].value + parts[1].value == pytest.approx(alone)
    assert parts[0].value == pytest.approx(paths.path("L0H1 > M1N2 > L2H0").value)
    assert abs(parts[0].value) > 1e-6
    split = paths.split("through", matching="... > M1 > ...")
    assert split.rest == pytest.approx(float(paths.sum("not ... > M1 > ...")))
    assert {row.name for row in split if row.name[0] == "M"} == {"M1"}


def activations(weights, run, layer):
    neurons = run.mlps[layer].experts[0]
    return plain.normed(weights.blocks[layer].mlp.neurons.inner_norm, neurons.hidden)


@pytest.mark.parametrize("name", [*DENSE, "phi", "llama-biases"])
def test_a_neuron_as_the_target_is_its_activation(tiny_model, name):
    model = tiny_model(name)
    weights = model._loaded.weights
    a, b = (float(activations(weights, run, 1)[1, 4]) for run in both_runs(weights, IDS, CONTRAST))
    frozen = model.expand(IDS, "M1N4", at=1)
    changed = model.expand(IDS, ["m1n4"], at=1, contrast=CONTRAST)
    assert (frozen.total, *changed.ends) == pytest.approx((a, a, b))
    assert (frozen.error, changed.error) == pytest.approx((0, 0), abs=1e-10)
    writers = {row.name for row in frozen.split("head")}
    assert "M1" not in writers
    assert ("L1H0" in writers) != weights.blocks[1].parallel
    assert "activation of M1N4 at 1" in frozen.explain(3).target


def test_the_paths_into_a_neuron_are_those_of_its_held_input_weights(tiny_model):
    model = tiny_model("gpt_neox")
    weights = model._loaded.weights
    mlp, run = weights.blocks[1].mlp, plain.run_on(weights, tuple(IDS)).mlps[1]
    basis = torch.eye(16, dtype=torch.float64)[:, None].expand(-1, 3, -1)
    read = plain.normed(mlp.norm, basis, run.x) - plain.normed(mlp.norm, 0 * run.x, run.x)
    gate = (run.experts[0].activated / run.experts[0].z)[2, 4]
    covector = read[:, 2] @ mlp.neurons.inputs[0].weight[:, 4].double() * gate
    listed = read_by(beginnings(weights, IDS, "carry", 1), {2: covector})
    assert_largest(model.expand(IDS, "M1N4").top(8), merged(listed), 8)


@KINDS
@pytest.mark.parametrize("view", ["carry", "step", "source"])
def test_what_a_neuron_feeds_is_its_paths_by_their_next_step(narrow, listing, view, contrast):
    model = narrow("gemma2")
    one = model.expand(IDS, 7, contrast=contrast, mlp=view).unit("M0N3@2", top=100)
    listed = listing("gemma2", contrast, "neuron sources" if view == "source" else "neuron steps")
    readers = defaultdict(float)
    for path in (path for path in listed if ("M0N3", 2) in path.nodes):
        later = path.nodes[path.nodes.index(("M0N3", 2)) + 1 :]
        readers[later[0][0].partition("N")[0] if later else "the target"] += path.value
    assert_same(values_of(one.feeds["rows"]), readers)
    own = {k: v for k, v in through(listed, "{}@{}".format).items() if k.startswith("M0N3@")}
    assert_same(values_of(one), own)
    weights = model._loaded.weights
    a, b = (activations(weights, run, 0)[:, 3] for run in both_runs(weights, IDS, CONTRAST))
    assert [row.activation for row in one] == pytest.approx(a.tolist())
    assert [r.contrast_activation for r in one] == pytest.approx(
        b.tolist() if contrast else [None] * 3
    )
    fed = one.fed_by
    assert fed["total"] == pytest.approx(a[2] - b[2] if contrast else a[2])
    assert sum(row.value for row in fed["rows"]) + fed["constant"] == pytest.approx(fed["total"])
    assert "What it feeds" in repr(one)


def test_the_tokens_that_a_last_neuron_moves_are_its_shares_of_their_logits(tiny_model):
    model = tiny_model("gpt2")
    one = model.expand(IDS, 7, contrast=CONTRAST).unit("M1N2")
    assert one.at == 2
    for row in (one.up[0], one.down[0]):
        assert model.expand(IDS, row.id, contrast=CONTRAST).split("neuron")["M1N2"].value == (
            pytest.approx(row.value)
        )
    assert one.up[0].value > 0 > one.down[0].value


def test_rows_are_made_as_they_are_read_and_behave_as_any_others(tiny_model):
    split = tiny_model("gpt2").expand(IDS, 7).split("neuron,position")
    rows = list(split)
    assert (split[0], split[-1], list(split[2:5])) == (rows[0], rows[-1], rows[2:5])
    assert [split[row.name] for row in rows] == rows
    assert split.to_dict()["rows"] == [dict(row) for row in rows]
    assert pickle.loads(pickle.dumps(split)).to_dict() == split.to_dict()
    for absent in ("M1N2@0", "M0N10@2", "M0N1@7", "M0N1", "L0H0", ""):
        with pytest.raises(KeyError):
            split[absent]
    with pytest.raises(IndexError):
        split[len(rows)]


@pytest.mark.parametrize(
    ("name", "ask", "words"),
    [
        ("gpt2", lambda m: m.expand(IDS).sum("... > M0N10"), "has neurons 0-9"),
        ("gpt2", lambda m: m.expand(IDS).sum("... > M2N0"), "has layers 0-1"),
        ("gpt2", lambda m: m.expand(IDS).sum("... > M0N1:Q"), "only a head has ports"),
        ("gpt2", lambda m: m.expand(IDS).sum("input > M1N1 > M1N2"), "only moves to later"),
        ("gpt2", lambda m: m.expand(IDS).path("input > M1N1-2"), "not one source or step"),
        ("gpt2", lambda m: m.expand(IDS).split("neuron,head"), "neuron,position"),
        ("gpt2", lambda m: m.expand(IDS).split("position"), "goes with layer, neuron or feature"),
        ("gpt2", lambda m: m.expand(IDS).split("feature"), "needs a dictionary"),
        ("gpt2", lambda m: m.expand(IDS).unit("M0N*"), "not one neuron or feature"),
        ("gpt2", lambda m: m.expand(IDS, "M0N1").unit("M1N1"), "after the target"),
        ("gpt2", lambda m: m.expand(IDS, contrast=CONTRAST).unit("M0N1@0"), "first change"),
        ("gpt2", lambda m: m.circuit(IDS, target="M1N1"), "that of a circuit"),
        ("gpt2", lambda m: m.expand(IDS, ["M0N1", "M0N2"]), "not one of a set"),
        ("gpt2", lambda m: m.expand(IDS, "M0N1", 3), "takes no versus"),
        ("gpt2", lambda m: m.expand(IDS, "M0N1").swap(1, 4), "needs the logits"),
        ("gpt2", lambda m: m.expand(IDS, "L0F1"), "none was given"),
        ("mixtral", lambda m: m.expand(IDS).split("neuron"), "mixture of experts"),
        ("mixtral", lambda m: m.patch(IDS, "M0N1"), "mixture of experts"),
        ("attn-only", lambda m: m.expand(IDS, "M0N1"), "no MLPs"),
    ],
)
def test_bad_questions_are_refused(tiny_model, name, ask, words):
    with pytest.raises(PathsumError, match=words):
        ask(tiny_model(name))


def test_the_known_neurons_of_gpt2(gpt2):
    prompt = "When Mary and John went to the store, John gave a drink to"
    paths = gpt2.expand(prompt, " Mary", " John", contrast=prompt.replace("John gave", "Mary gave"))
    split = paths.split("neuron")
    known = {"M11N2926": 0.6317, "M5N1319": 0.4906, "M0N1457": 0.4559}
    assert values_of(split[:3]) == pytest.approx(known, abs=2e-4)
    assert len(split) == 36_864
    assert float(paths.sum("... > M5N1319 > ...")) == pytest.approx(0.4906, abs=2e-4)
