"""One grammar: whatever names a position or a unit does so everywhere."""

import pytest

from pathsum import PathsumError
from pathsum.grammar.parser import parse_site
from pathsum.grammar.patterns import Arrow, Name, Placed
from pathsum.model.units import Units
from pathsum.paths.flow import Plan

import tiny

TOWER = "The Eiffel Tower is in Paris, and the Eiffel Tower is in"


def test_a_span_is_every_position_of_every_run_of_tokens_that_spells_it(gpt2):
    paths = gpt2.expand(TOWER, " Paris")
    assert paths.tokens[2:6] == paths.tokens[12:16] == [" E", "iff", "el", " Tower"]
    span, ranges = paths.sum('input@" Eiffel Tower" > ...', "(input@2..5|input@12..15) > ...")
    assert (span.value, span.count) == (pytest.approx(ranges.value), ranges.count)
    assert abs(span.value) > 0.1
    patched = gpt2.patch(TOWER, 'M0@" Eiffel Tower"', "M0@2..5, M0@12..15", target=" Paris")
    assert patched[0].value == pytest.approx(patched[1].value)
    assert abs(patched[0].value) > 0.1
    with pytest.raises(PathsumError, match='Did you mean " Eiffel Tower"'):
        paths.sum('input@"Eiffel Tower" > ...')
    with pytest.raises(PathsumError, match="no run of tokens"):
        paths.sum('input@" Eiffel Tow" > ...')


def test_named_positions_work_wherever_a_position_does(tiny_model, shell, folder_of):
    model = tiny_model("gpt2")
    paths = model.expand(tiny.IDS, 17, 5)
    named, numbered = paths.sum("input@target > L0H0@versus > ...", "input@1 > L0H0@2 > ...")
    assert named.value == numbered.value != 0
    margin = paths.attention("L1H0", to="@versus", source="@target")
    assert (margin.to, margin.source) == (2, 1)
    assert paths.swap("@target", 9).swapped["position"] == 1
    assert paths.path("input@target > L1H0").value == paths.path("input@1 > L1H0").value
    assert model.expand(tiny.IDS, 17, at="@target").total == model.expand(tiny.IDS, 17, at=1).total
    row = {"prompt": tiny.IDS, "target": 17, "at_subject": 2}
    patched = model.patch([row], "L0H1@subject -> M0", "L0H1@2 -> M0", "M0@target", "M0@1")
    assert (patched[0].value, patched[2].value) == (patched[1].value, patched[3].value)
    assert patched[0].value
    assert shell.json("split", folder_of("gpt2"), "3 17 5 11", "--at", '@"5"')["position"] == 3


def test_an_at_sign_or_an_arrow_within_a_token_is_text(gpt2):
    token = Placed(Name("mlp", (0, 0)), "a, -> @x")
    assert parse_site("M0@'a, -> @x' -> logits") == [Arrow(token, Name("logits"))]
    result = gpt2.run(["mail me@x now"], sums=["input@'@x' > ...", "input@3..4 > ..."])
    assert result[0].value == pytest.approx(result[1].value)
    assert not result.skipped


def test_a_frozen_head_has_only_its_value_port(tiny_model):
    plain, ported = tiny_model("gpt2").expand(tiny.IDS).sum("... > L1H*", "... > (L1H0|L1H1):V")
    assert plain.value == ported.value != 0


@pytest.mark.parametrize("port", "QKV")
def test_a_patched_path_enters_by_its_port(tiny_model, port):
    # With no MLPs, the last layer's head has no way to the logits but the direct one.
    sites = f"L1H0 > L2H1:{port}", f"L1H0 -> L2H1:{port}"
    path, edge = tiny_model("attn-only").patch(tiny.IDS, *sites, contrast=[3, 8, 20, 11])
    assert path.value == pytest.approx(edge.value, abs=1e-12)
    assert abs(path.value) > 1e-6


def test_units_that_a_pattern_does_not_tell_apart_make_one_move(tiny_model):
    paths = tiny_model("attn-only-2l").expand(tiny.IDS)._paths.matching("... > L1H2-4")
    moves = Plan(paths.run, paths.automaton).stages[-1].moves.values()
    assert [list(ranges) for ranges in moves] == [[range(2, 5)]]
    assert Units("mlp", 0, 3072).cut([7, 8]) == [range(7), range(7, 8), range(8, 3072)]
