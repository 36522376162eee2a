import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pathsum
from pathsum.model.cases import VIEWS
from pathsum.paths import bounds, search

import tiny
from enumeration import PARTS, assert_largest, beginnings, every_path, merged
from matcher import patterns


@given(
    name=st.sampled_from(tiny.SMALL),
    view=st.sampled_from(VIEWS),
    ids=st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=4),
    at=st.integers(0, 3),
    k=st.integers(1, 60),
)
def test_proven_paths_and_their_parts_equal_enumeration(tiny_model, name, view, ids, at, k):
    paths = tiny_model(name).expand(ids, 7, at=at % len(ids), mlp=view)
    listed, top = every_path(paths, view), paths.top(k, prove=True)
    assert top[0].value
    assert_largest(top, merged(listed), k)
    by_part = merged(listed, parts=True)
    for row in top:
        parts = PARTS if row.name.startswith("input") else ()
        expected = {part: by_part[row.name.replace("input", part)] for part in parts}
        assert row.parts == pytest.approx(expected, abs=1e-9)
    assert top.rest == pytest.approx(sum(p.value for p in listed) - sum(r.value for r in top))


@pytest.mark.parametrize("view", VIEWS)
def test_the_search_keeps_to_a_pattern(tiny_model, view):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7, mlp=view)
    listed = every_path(paths, view)

    @given(patterns(view))
    def check(pattern):
        kept = [path for path in listed if pattern.matches(path.nodes)]
        if any(path.value for path in kept):
            parts = paths._paths.matching(pattern.text).automaton.layerless
            values = merged(kept, parts=len(parts) == 3)
            assert_largest(paths.top(8, prove=True, matching=pattern.text), values, 8)
            for row in paths.top(8, prove=False, matching=pattern.text):
                assert row.value == pytest.approx(values[row.name], abs=1e-9)

    check()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["gpt2-deep", "gpt_neox"])
def test_the_bounds_are_the_sum_of_squares_of_all_beginnings(tiny_model, monkeypatch, name, view):
    model = tiny_model(name)
    paths = model.expand(tiny.IDS, 7, mlp=view)._paths
    run = paths.run
    branch = [branch for branch in run.steps if branch.units[0].kind == "head"][-1]
    g = torch.randn(1, 2, branch.width, generator=torch.Generator().manual_seed(0)).double()
    expected, anywhere = torch.zeros(2, run.length, 2, dtype=torch.float64)
    arriving = merged(beginnings(model._loaded.weights, tiny.IDS, view, run.target.layer - 1))
    for path, vector in arriving.items():
        if ">" in path or not path.startswith("input"):
            j = int(path.rpartition("@")[2])
            values = branch.read(vector[None], run.at(slice(j, j + 1)))[0]
            expected[j] += (values * g[0]).sum(-1) ** 2
            anywhere[j] += values.square().sum(-1) * g[0].square().mean(-1)
    monkeypatch.setattr(bounds, "PROBES", 4000)
    monkeypatch.setattr(bounds, "WIDENING", 1)
    monkeypatch.setattr(bounds, "_BLOCK", 5)
    wanted = torch.ones(1, run.length, dtype=torch.bool)
    assert expected.min() > 0
    for kind, added, tolerance in ((bounds.Moments, 0, 1e-9), (bounds.Probes, anywhere, 0.15)):
        squares = kind(run, paths.automaton).squares(branch, g[:, None], wanted)[0, 0]
        torch.testing.assert_close(squares, expected + added, rtol=tolerance, atol=0)


def test_the_fast_search_is_seeded_and_does_not_claim_a_proof(tiny_model):
    first, second = (tiny_model("gpt2-deep").expand(tiny.IDS).top(30, prove=False) for _ in "12")
    assert first.rows == second.rows
    assert not first.proven
    assert "estimate" in str(first)


def test_a_proof_is_given_unasked_only_where_it_is_cheap(tiny_model, mary):
    assert tiny_model("gpt2").expand(tiny.IDS).top().proven
    assert not mary.top().proven


def test_a_search_that_is_cut_short_says_so(tiny_model, monkeypatch):
    monkeypatch.setattr(search, "_MOST_FRONTIER_BYTES", 1)
    top = tiny_model("gpt2-deep").expand(tiny.IDS).top(50, prove=True)
    assert not top.proven
    assert "reached its limit" in top.notes[0]


def test_a_proof_that_cannot_fit_is_refused_with_a_length_that_would(gpt2, monkeypatch):
    monkeypatch.setenv("PATHSUM_MAX_MINUTES", "0.01")
    paths = gpt2.expand(list(range(200)))
    with pytest.raises(
        pathsum.PathsumError, match=r"A proof on 200 tokens.*Leave out `prove=True`"
    ):
        paths.top(prove=True)


def test_one_proof_serves_every_token_of_an_answer(tiny_model, monkeypatch):
    model = tiny_model("gpt2")
    first, second = model.expand_answer(tiny.IDS[:2], tiny.IDS[2:], metric="logit")
    expected = merged(every_path(model.expand(tiny.IDS, tiny.IDS[3], at=2), "carry"))
    first.top(prove=True)
    monkeypatch.setattr(bounds.Moments, "__init__", None)
    assert_largest(second.top(9, prove=True), expected, 9)


def test_bounds_are_not_shared_where_a_named_position_moves(tiny_model):
    first, second = tiny_model("gpt2").expand_answer(tiny.IDS, [17, 5])
    for paths, position in ((first, 1), (second, 2)):
        named, numbered = (
            paths.top(3, matching=f"input@{at} > ...") for at in ("target", position)
        )
        assert named.rows == numbered.rows != ()
