import itertools
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathsum import PathsumError
from pathsum.model.cases import VIEWS
from pathsum.paths.splits import KEYS

import tiny
from enumeration import assert_same, every_path, values_of, whole
from matcher import patterns


def names(path, key, view):
    """The rows that a path belongs in."""
    (source, start), *steps = path.nodes
    steps = [name for name, _ in steps]
    layer = "input" if path.writer == "input" else "L" + path.writer[1:].partition("H")[0]
    return {
        "head": [path.writer],
        "layer": [layer],
        "token": [f"{'(input|mlp)' if view == 'source' else 'input'}@{start}"],
        "source": [source],
        "order": [f"order {sum(step[0] == 'L' for step in steps)}"],
        "through": steps,
        "path": [" > ".join([whole(source), *steps])],
        "port": ["V" if any(step[0] == "L" for step in steps) else "none"],
    }[key]


def row_names(path, keys, view):
    """Beside head or through, a port is part of that unit's name. A frozen run has only V."""
    if set(keys) in ({"head", "port"}, {"through", "port"}):
        units = names(path, "head" if "head" in keys else "through", view)
        return [f"{unit}:V" if unit[0] == "L" else unit for unit in units]
    return map(", ".join, itertools.product(*(names(path, key, view) for key in keys)))


def term(path, view):
    source, *steps = (name for name, _ in path.nodes)
    if source == "bias":
        return "bias > ..."
    if source == "position" and steps:
        return f"position > {'(head|mlp)' if view == 'step' else 'head'} > ..."
    return " > ".join([source, *steps])


def expected_split(paths, keys, view):
    table = defaultdict(float)
    for path in paths:
        for name in [term(path, view)] if keys == ("path",) else row_names(path, keys, view):
            table[name] += path.value
    return table


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama-biases"])
def test_every_split_and_pair_of_splits_equals_enumeration(tiny_model, name, view):
    paths = tiny_model(name).expand(tiny.IDS, 7, mlp=view)
    listed = every_path(paths, view)
    for keys in [*zip(KEYS), *itertools.combinations(KEYS, 2), ("token", "head")]:
        result = paths.split(*keys)
        assert_same(values_of(result), expected_split(listed, keys, view))
        stepless = sum(path.value for path in listed if len(path.nodes) == 1)
        assert result.rest == pytest.approx(stepless * ("through" in keys), abs=1e-9)


@given(
    name=st.sampled_from(tiny.SMALL),
    view=st.sampled_from(VIEWS),
    ids=st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=4),
    at=st.integers(0, 3),
    key=st.sampled_from(KEYS),
)
def test_splits_equal_enumeration_on_any_prompt_and_position(tiny_model, name, view, ids, at, key):
    paths = tiny_model(name).expand(ids, 7, [2, 4], at=at % len(ids), mlp=view)
    view = view if name in tiny.FAMILIES or not tiny.TOYS[name].get("attn_only", True) else "carry"
    assert_same(values_of(paths.split(key)), expected_split(every_path(paths, view), (key,), view))


@pytest.mark.parametrize("view", VIEWS)
def test_splits_keep_to_a_pattern(tiny_model, view):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7, mlp=view)
    listed = every_path(paths, view)

    @given(patterns(view), st.lists(st.sampled_from(KEYS), min_size=1, max_size=2, unique=True))
    def check(pattern, keys):
        expected = expected_split(
            [p for p in listed if pattern.matches(p.nodes)], tuple(keys), view
        )
        if any(expected.values()):
            assert_same(values_of(paths.split(*keys, matching=pattern.text)), expected)

    check()


def test_top_leaves_the_smaller_rows_to_the_rest(tiny_model):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7)
    whole_split, cut = paths.split("head"), paths.split("head", top=2)
    assert cut.rows == whole_split.rows[:2]
    assert cut.rest == pytest.approx(sum(row.value for row in whole_split[2:]))


def test_position_zero_can_be_set_aside(tiny_model):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7)
    first, others = paths.split("token").groups
    assert others.value == pytest.approx(float(paths.sum(f"{others.name} > ...")))
    assert first.value + others.value + paths.constant == pytest.approx(paths.total)


def test_one_layer_gives_twelve_rows_with_the_tokens_that_each_pushes_up(tiny_model):
    model = tiny_model("attn-only-1l")
    table = model.expand(tiny.IDS, 7).split("path")
    heads = [f"token > L0H{head}" for head in range(8)]
    assert [r.name for r in table] == [
        "token",
        *heads,
        "position",
        "position > head > ...",
        "bias > ...",
    ]
    by_token = [model.expand(tiny.IDS, token).split("path") for token in range(tiny.VOCAB)]
    for row in table:
        ranked = sorted(range(tiny.VOCAB), key=lambda token: -by_token[token][row.name].value)
        assert [token.id for token in row.up] == ranked[:4]
        assert row.up[0].value == pytest.approx(by_token[ranked[0]][row.name].value)


def test_two_layers_give_81_terms_in_their_groups(tiny_model):
    table = tiny_model("attn-only-2l").expand(tiny.IDS, 7).split("path")
    assert {group.name: group.terms for group in table.groups} == {
        "direct path": 1,
        "layer-0 heads": 8,
        "layer-1 heads": 8,
        "virtual heads": 64,
        "positions and biases": 3,
    }
    assert sum(group.value for group in table.groups) + table.constant == pytest.approx(table.total)


def test_too_many_terms_are_refused_with_a_pattern_that_fits(mary):
    with pytest.raises(PathsumError, match=r'too many to list. Those that match "input > head\{0,'):
        mary.split("path")
    assert len(mary.split("path", matching="token > head{0,1}")) == 1 + 144


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["heads"], "Did you mean head"), (["head,head"], "different"), (["head,token,order"], "two")],
)
def test_bad_keys_are_refused(tiny_model, keys, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").expand(tiny.IDS).split(*keys)
