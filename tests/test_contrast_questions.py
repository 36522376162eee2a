"""Splits, sums, searches and trees of a contrast, against the list of every path."""

import itertools
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_patterns import summed

from pathsum import PathsumError, budget
from pathsum.paths import bounds

import tiny
from enumeration import assert_largest, assert_same, every_path, merged, values_of, whole
from matcher import negation, patterns
from secant_enumeration import list_contrast, reads_of_beginnings

VIEWS = ("carry", "source", "step")
# One model has experts, one has none, and one has parallel blocks.
EACH_VIEW = [("gpt_oss", "carry"), ("gpt2", "source"), ("gpt_neox", "step")]
KEYS = ("head", "token", "source", "order", "layer", "through", "path", "port")


def expanded(model, view):
    """The expansion of the usual pair of prompts, and every path of it."""
    return (
        model.expand(tiny.IDS, 7, contrast=tiny.CONTRAST, mlp=view),
        list_contrast(model, tiny.IDS, 7, contrast=tiny.CONTRAST, view=view).paths,
    )


def any_source(paths):
    kinds = {path.nodes[0][0] for path in paths}
    if "routing" in kinds:
        return "(input|routing)"
    return "input" if kinds == {"token"} else "(input|mlp)"


def rows_of(path, keys, start_name):
    """The names of the rows that a path belongs in."""
    (source, start), *steps = path.nodes
    steps = [name for name, _ in steps]
    heads = [step for step in steps if ":" in step]
    if set(keys) == {"through", "port"}:
        return steps
    if set(keys) == {"head", "port"}:
        return [heads[-1] if path.writer[0] == "L" else path.writer]
    layer = "L" + path.writer[1:].partition("H")[0] if path.writer[0] in "LM" else path.writer
    names = {
        "head": [path.writer],
        "layer": [layer],
        "token": [f"{start_name}@{start}"],
        "source": [source],
        "order": [f"order {len(heads)}"],
        "through": [step.partition(":")[0] for step in steps],
        "path": [" > ".join([source if keys == ("path",) else whole(source), *steps])],
        "port": [heads[-1][-1] if heads else "none"],
    }
    return map(", ".join, itertools.product(*(names[key] for key in keys)))


def expected_split(paths, keys, start_name):
    table = defaultdict(float)
    for path in paths:
        for name in rows_of(path, keys, start_name):
            table[name] += path.value
    return table


@pytest.mark.parametrize(("name", "view"), [*EACH_VIEW, ("gpt_neox", "carry")])
def test_every_split_and_pair_of_splits_equals_enumeration(tiny_model, name, view):
    paths, listed = expanded(tiny_model(name), view)
    stepless = sum(path.value for path in listed if len(path.nodes) == 1)
    turned = [("port", "through"), ("port", "head"), ("port", "token")]
    for keys in [*zip(KEYS), *itertools.combinations(KEYS, 2), *turned]:
        result = paths.split(*keys)
        assert_same(values_of(result), expected_split(listed, keys, any_source(listed)))
        assert result.rest == pytest.approx(stepless * ("through" in keys), abs=1e-9), keys


@pytest.mark.parametrize("key", ["through", "head"])
def test_a_row_holds_its_unit_and_its_port_apart(tiny_model, key):
    rows = expanded(tiny_model("gpt2"), "step")[0].split(key, "port")
    assert (rows["L1H0:Q"][key], rows["L1H0:Q"].port) == ("L1H0", "Q")
    assert (rows["M0"][key], rows["M0"].port) == ("M0", None)


@settings(max_examples=12)
@given(
    name=st.sampled_from(tiny.SMALL),
    view=st.sampled_from(VIEWS),
    ids=st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=4),
    data=st.data(),
    key=st.sampled_from(KEYS),
    k=st.integers(1, 60),
)
def test_splits_and_proven_paths_equal_enumeration_on_any_pair(
    tiny_model, name, view, ids, data, key, k
):
    at = data.draw(st.integers(0, len(ids) - 1))
    changed = {data.draw(st.integers(0, at)), data.draw(st.integers(0, len(ids) - 1))}
    contrast = [(token + 5 * (j in changed)) % tiny.VOCAB for j, token in enumerate(ids)]
    model, options = tiny_model(name), {"contrast": contrast, "at": at}
    paths = model.expand(ids, 7, [2, 4], mlp=view, **options)
    listed = list_contrast(model, ids, 7, [2, 4], view=view, **options).paths
    assert_same(values_of(paths.split(key)), expected_split(listed, (key,), any_source(listed)))
    values = merged(listed)
    k = min(k, sum(abs(value) > 1e-9 for value in values.values()))
    top = paths.top(k, prove=True)
    assert_largest(top, values, k)
    assert top.count == len(values)


@pytest.mark.parametrize(("name", "view"), EACH_VIEW)
def test_sums_and_counts_equal_those_of_an_independent_matcher(tiny_model, name, view):
    paths, listed = expanded(tiny_model(name), view)
    routes = {path.nodes for path in listed}
    seen = []

    @settings(max_examples=30)
    @given(patterns(view, contrast=True, experts=name in tiny.WITH_EXPERTS))
    def check(pattern):
        matching = set(filter(pattern.matches, routes))
        for side, chosen in ((pattern, matching), (negation(pattern), routes - matching)):
            value = sum(path.value for path in listed if path.nodes in chosen)
            assert summed(paths, side.text) == (pytest.approx(value, abs=1e-9), len(chosen))
        seen.append(0 < len(matching) < len(routes))

    check()
    assert sum(seen) >= 5


@pytest.mark.parametrize("view", VIEWS)
def test_splits_and_searches_keep_to_a_pattern(tiny_model, view):
    paths, listed = expanded(tiny_model("gpt2"), view)
    keys = st.lists(st.sampled_from(KEYS), min_size=1, max_size=2, unique=True).map(tuple)
    seen = []

    @settings(max_examples=15)
    @given(patterns(view, contrast=True), keys)
    def check(pattern, keys):
        kept = [path for path in listed if pattern.matches(path.nodes)]
        expected, values = expected_split(kept, keys, any_source(listed)), merged(kept)
        if any(abs(value) > 1e-6 for value in expected.values()):
            assert_same(values_of(paths.split(*keys, matching=pattern.text)), expected)
            k = min(8, sum(abs(value) > 1e-9 for value in values.values()))
            assert_largest(paths.top(k, prove=True, matching=pattern.text), values, k)
            fast = values_of(paths.top(k, prove=False, matching=pattern.text))
            assert_same(fast, {name: values[name] for name in fast})
            seen.append(pattern)

    check()
    assert len(seen) >= 3


def test_a_pattern_that_starts_only_at_unchanged_tokens_is_zero_with_a_note(tiny_model):
    paths, _ = expanded(tiny_model("gpt2"), "carry")
    for position in (0, 2):
        result = paths.sum(f"input@{position} > ...")
        assert (result[0].value, result[0].count) == (0, 0)
        assert len(result.notes) > len(paths.sum("input@1 > ...").notes)


@pytest.mark.parametrize(("name", "view"), EACH_VIEW)
def test_any_path_can_be_taken_apart(tiny_model, name, view):
    paths, listed = expanded(tiny_model(name), view)
    values = merged(listed)
    names = sorted(values, key=lambda path: -abs(values[path]))[:40:4]
    names += ["input@1 > L0H1:K@2 > L1H0:V@3", "input@1 > L0H0:Q@1 > L1H1:K@3"]
    assert_same({n: paths.path(n).value for n in names}, {n: values[n] for n in names})
    assert float(paths.path(names[0])) == pytest.approx(values[names[0]], abs=1e-9)


@pytest.mark.parametrize("most", [2, 20])
@pytest.mark.parametrize(("name", "view"), EACH_VIEW)
def test_a_trees_families_are_disjoint_and_named_by_their_patterns(tiny_model, name, view, most):
    paths, listed = expanded(tiny_model(name), view)
    tree = paths.tree(most)
    assert len(tree) == most
    sums = paths.sum(*(row.name for row in tree))
    assert_same(values_of(tree), values_of(sums))
    # Together they cover every path, and their counts add up, so they cannot overlap.
    assert sum(row.value for row in tree) == pytest.approx(sum(p.value for p in listed), abs=1e-9)
    assert sum(row.count for row in sums) == len(merged(listed))


@pytest.mark.parametrize("view", ["carry", "source"])
def test_a_tree_with_room_for_every_path_lists_them(tiny_model, view):
    model = tiny_model("gpt2")
    tree = model.expand([3, 17], 7, contrast=[3, 9], mlp=view).tree(200)
    listed = list_contrast(model, [3, 17], 7, contrast=[3, 9], view=view).paths
    assert_same(values_of(tree), merged(listed))


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_explain_lists_the_steps_that_carry_the_most(tiny_model, name):
    paths, listed = expanded(tiny_model(name), "carry")
    through = defaultdict(float)
    for path in listed:
        for step, position in path.nodes[1:]:
            through[f"{step}@{position}"] += path.value
    result = paths.explain(5)
    assert len(result.steps) >= 3
    assert abs(result.steps[0].value) > 1e-3
    assert_largest(result.steps, through, len(result.steps))
    assert_largest(result, merged(listed), 5)


def test_a_frozen_run_has_values_only(tiny_model):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7)
    expected = defaultdict(float)
    for path in every_path(paths, "carry"):
        expected["V" if path.nodes[1:] else "none"] += path.value
    assert_same(values_of(paths.split("port")), expected)
    assert float(paths.sum("... > head:V")) == pytest.approx(expected["V"], abs=1e-9)
    for port in "QK":
        with pytest.raises(PathsumError, match="contrast"):
            paths.sum(f"... > L1H0:{port}")


@pytest.mark.parametrize(
    ("name", "view"),
    [("gpt2-deep", "carry"), ("gemma2", "step"), ("gpt_neox", "source"), ("gpt_oss", "carry")],
)
def test_the_bounds_are_the_sum_of_squares_at_every_port(tiny_model, monkeypatch, name, view):
    model = tiny_model(name)
    paths = model.expand(tiny.IDS, 7, contrast=tiny.CONTRAST, mlp=view)._paths
    run = paths.run
    branch = [branch for branch in run.steps if branch.units.kind == "head"][-1]
    seeded = torch.Generator().manual_seed(0)
    g = torch.randn(1, len(branch.units), branch.width, generator=seeded).double()
    expected, anywhere = torch.zeros(2, run.length, len(branch.units), dtype=torch.float64)
    for position, read in reads_of_beginnings(model, tiny.IDS, tiny.CONTRAST, view):
        row = run.positions.index(position)
        expected[row] += (read * g[0]).sum(-1) ** 2
        anywhere[row] += read.square().sum(-1) * g[0].square().mean(-1)
    monkeypatch.setattr(bounds, "PROBES", 4000)
    monkeypatch.setattr(bounds, "WIDENING", 1)
    wanted = torch.ones(1, run.length, dtype=torch.bool)
    assert expected.min() > 0
    for kind, added, tolerance in ((bounds.Moments, 0, 1e-9), (bounds.Probes, anywhere, 0.15)):
        squares = kind(run, paths.automaton).squares(branch, g[:, None], wanted)[0, 0]
        torch.testing.assert_close(squares, expected + added, rtol=tolerance, atol=0)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("contrast", [None, tiny.CONTRAST])
def test_a_run_with_no_room_to_keep_anything_gives_the_same(
    tiny_model, monkeypatch, name, contrast
):
    def values():
        paths = tiny_model(name).expand(tiny.IDS, 7, contrast=contrast)
        results = paths.top(prove=False), paths.top(prove=True), paths.split("through,port")
        return [{row.name: row.value for row in result} for result in results], paths._run

    expected, _ = values()
    monkeypatch.setattr(budget, "_ALWAYS_KEPT", 0)
    monkeypatch.setattr(budget, "_ROOM_TO_KEEP", float("inf"))
    found, _ = values()
    assert found == [pytest.approx(each, abs=1e-12) for each in expected]
