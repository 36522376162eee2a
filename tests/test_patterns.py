import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pathsum import PathsumError
from pathsum.grammar.parser import parse
from pathsum.grammar.patterns import Name, Placed
from pathsum.model.cases import VIEWS

import tiny
from enumeration import every_path, merged
from matcher import negation, patterns


@pytest.fixture(scope="module")
def paths(tiny_model):
    return tiny_model("gpt2-deep").expand(tiny.IDS, 7)


def summed(paths, text):
    """The sum and count, which are zero for a pattern that is refused for matching nothing."""
    try:
        (row,) = paths.sum(text)
    except PathsumError as error:
        if "can match nothing" not in str(error):
            raise
        return 0, 0
    return row.value, row.count


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
def test_sums_and_counts_equal_those_of_an_independent_matcher(tiny_model, name, view):
    paths = tiny_model(name).expand(tiny.IDS, 7, mlp=view)
    listed = every_path(paths, view)
    routes = {path.nodes for path in listed}
    seen = []

    @settings(max_examples=60)
    @given(patterns(view))
    def check(pattern):
        total = 0
        for side in (pattern, negation(pattern)):
            matching = set(filter(side.matches, routes))
            kept = [path for path in listed if path.nodes in matching]
            value, count = summed(paths, side.text)
            assert value == pytest.approx(sum(path.value for path in kept), abs=1e-9)
            apart = bool(kept) and len(paths._paths.matching(side.text).automaton.layerless) == 3
            assert count == len(merged(kept, parts=apart))
            total += value
        assert total == pytest.approx(paths.total - paths.constant, abs=1e-9)
        seen.append(0 < len(matching) < len(routes))

    check()
    assert sum(seen) >= 15


def test_a_path_that_matches_in_several_ways_counts_once(paths):
    by_order = paths.split("order")
    value, count = summed(paths, "... > head > ...")
    assert value == pytest.approx(sum(row.value for row in by_order[1:]))
    assert count == paths.top(1).count - 1


def test_the_rest_of_several_patterns_is_what_none_matches(paths):
    result = paths.sum("... > L2H0", "input@0 > ...")
    assert result.rest == pytest.approx(float(paths.sum("not (... > L2H0 or input@0 > ...)")))
    assert result[0].share == pytest.approx(result[0].value / float(paths.sum("...")))


def test_automata_are_minimal(paths):
    states = {"...": 1, "... > ... > ...": 1, "... > L1H1 > ...": 2, "(token|position|bias)": 1}
    for text, expected in states.items():
        automaton = paths._paths.matching(text).automaton
        assert (automaton.states, len(automaton.layerless)) == (expected, 1)


def test_printed_paths_can_be_pasted_back(paths):
    for row in (*paths.top(10), *paths.split("path", top=10)):
        assert float(paths.sum(row.name)) == pytest.approx(row.value)


@given(patterns("step"))
def test_printing_then_parsing_is_the_identity(pattern):
    tree = parse(pattern.text)
    assert parse(str(tree)) == tree


@given(st.text())
def test_any_token_survives_printing_and_parsing(token):
    tree = Placed(Name("input"), token)
    assert parse(str(tree)) == tree
    assert str(tree).isprintable()


@pytest.mark.parametrize("spelling", ["9.10", "a9.h10", "l9h10", " L9H10 "])
def test_every_spelling_of_a_head_prints_alike(spelling):
    assert str(parse(spelling)) == "L9H10"


PIECES = [
    *'>|(){},@-.*" \\019',
    "...",
    "..",
    "not ",
    " and ",
    " or ",
    "input",
    "head",
    "L1H",
    "M",
    "@2",
]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES) | st.characters(), max_size=10).map("".join))
def test_a_fuzzed_pattern_is_refused_or_means_what_it_prints_as(paths, text):
    try:
        (row,) = paths.sum(text)
    except PathsumError:
        return
    (again,) = paths.sum(str(parse(text)))
    assert (again.value, again.count) == (pytest.approx(row.value), row.count)


@pytest.mark.parametrize(
    ("text", "column", "advice"),
    [
        ("input L1H1", 7, "Put > between"),
        ("input -> L1H1", 7, "separated by > alone"),
        ("input > > L1H1", 9, "A source or a step"),
        ("input >", 8, "A source or a step"),
        ("... > (L1H1|L1H0", 17, "missing"),
        ("... > L1H1|L1H0", 11, "parentheses"),
        ("inptu > L1H1", 1, "Did you mean input"),
        ("input > L1", 9, r"L1H\*"),
        ("input@ Mary", 6, '@" Mary"'),
        ("... > L1H1:X", 11, "A port is Q, K or V"),
        ("... > L1H1@3:V", 13, "before its position"),
        ("... > L1H1 > logits", 14, "leave it out"),
        (".. > L1H1", 1, "three dots"),
        ("input > head{3,1}", 13, "low to high"),
        ("... > (not L1H1)", 5, "whole patterns"),
        ("... > L2-1H*", 7, "write 1-2"),
        ("(" * 21 + "input" + ")" * 21, 21, "nest 20 deep"),
    ],
)
def test_a_syntax_error_points_at_its_column(text, column, advice):
    with pytest.raises(PathsumError, match=f"column {column}\\. .*{advice}") as error:
        parse(text)
    assert str(error.value).splitlines()[-1].index("^") == column + 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("L2H1 > L0H0", "only moves to later layers.*starts at a source"),
        ("... > L1H1 > ... > L1H0", "only moves to later layers"),
        ("L2H1", "starts at a source"),
        ("input@3 > L0H0@1 > ...", "later position"),
        ("input > L0H0@1", "ends at position 3"),
        ("input > L0H0 > token", "only comes first"),
        ("M1 > L2H0", "starts at a source"),
        ("... > L3H0", "has layers 0-2 and heads 0-1"),
        ("input@4 > ...", "positions 0 to 3"),
        ('input@" 5" > ...', 'Did you mean "5"'),
        ("input@Mary", 'no position named mary.*@" Mary"'),
        ("... > L1H1:Q", "frozen run"),
        ("input:V > ...", "only a head has ports"),
        ("input@2..1 > ...", "backwards"),
        ("input > " * 3000, "limit is 20,000"),
        ("... > L0H0 > head{30}", "too intricate"),
        ("input > (head{1000}){1000}", "too intricate"),
    ],
    ids=lambda text: text[:30],
)
def test_a_pattern_that_cannot_be_used_says_why(paths, text, reason):
    with pytest.raises(PathsumError, match=reason):
        paths.sum(text)


def test_an_empty_set_is_zero_with_a_note(paths):
    empty = "... > L1H1 and not ... > head"
    result = paths.sum(empty)
    assert (result[0].value, result[0].count) == (0, 0)
    assert "matches no path" in result.notes[0]
    for other in (
        paths.explain(matching=empty),
        *(paths.split(k, matching=empty) for k in ("head", "path", "through")),
    ):
        assert not other.rows
        assert "matches no path" in str(other)
    assert "starts at a source" in paths.sum("not L1H1").notes[0]
