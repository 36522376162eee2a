"""Contrasts between prompts of unequal length."""

import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pathsum
from pathsum import PathsumError
from pathsum.model.lineup import line_up

import tiny
from enumeration import assert_same, merged, values_of
from two_run_checks import assert_consistent, assert_listed
from two_run_enumeration import list_lengths, presence

# Each has tokens that the other lacks.
PROMPT, CONTRAST = [3, 8, 17, 5, 11], [3, 17, 5, 9, 4, 11]
ON_SLOTS = [3, 8, 17, 5, None, None, 11], [3, None, 17, 5, 9, 4, 11]
SHORT = ([3, 17, 5, 11], [3, 9, 11]), ([3, 17, 5, 11], [3, None, 9, 11])


def logits_of(name, ids):
    return tiny.reference_model(name)(torch.tensor([ids])).logits[0].double()


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_both_ends_are_those_of_transformers(tiny_model, name):
    # The last pair lies on both sides of the length at which LongRoPE changes its angles.
    for pair in (
        (PROMPT, CONTRAST),
        ([6, 5], [1, 2, 6, 7, 5]),
        ([3, 4, 5], [3, 4, 9, 9, 1, 2, 8, 5]),
    ):
        paths = tiny_model(name).expand(pair[0], 7, 1, contrast=pair[1])
        own, other = (logits_of(name, ids) for ids in pair)
        assert paths.ends == pytest.approx(
            [float(x[-1, 7] - x[-1, 1]) for x in (own, other)], abs=1e-4
        )
        assert torch.allclose(paths.activation("logits"), own, atol=1e-4)
        assert torch.allclose(paths.activation("logits", contrast=True), other, atol=1e-4)
        assert abs(paths.error) < 1e-9


@pytest.mark.parametrize(
    ("name", "view"),
    [
        *((name, "carry") for name in tiny.SMALL if name != "phi3-longrope"),
        *((name, view) for name in ("gpt2", "gpt_neox") for view in ("source", "step")),
    ],
)
def test_the_paths_are_those_of_enumeration(tiny_model, name, view):
    model = tiny_model(name)
    pair, slots = SHORT if len(model._loaded.weights.blocks) > 2 else ((PROMPT, CONTRAST), ON_SLOTS)
    listing = list_lengths(model, *slots, 7, view)
    top = assert_listed(model.expand(pair[0], 7, contrast=pair[1], mlp=view, raw=True), listing)
    assert top.count == len(merged(listing.paths))


@pytest.mark.parametrize(
    ("name", "view"), [("gpt2", "carry"), ("gemma2", "step"), ("bloom", "source")]
)
def test_every_row_is_the_sum_of_its_pattern(tiny_model, name, view):
    assert_consistent(tiny_model(name).expand(PROMPT, 7, contrast=CONTRAST, mlp=view))


def test_length_is_zero_for_equal_lengths(tiny_model):
    paths = tiny_model("llama").expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
    assert float(paths.sum("length > ...")) == paths.explain().length == 0
    assert paths.explain().alignment is None


@pytest.mark.parametrize(
    ("name", "shifts"), [("gpt2", False), ("llama", True), ("bloom", True), ("mistral", True)]
)
def test_with_no_positions_in_attention_a_heads_length_is_only_the_ghosts_presence(
    tiny_model, name, shifts
):
    model = tiny_model(name)
    run = model.expand(PROMPT, 7, contrast=CONTRAST)._run
    for layer in range(2):
        found = run.alignment.by_position(run.rules.by_head(layer)[0], 0)[run.case.in_line]
        own, other = presence(model, *ON_SLOTS, layer)
        assert (own - other).abs().max() > 1e-3
        assert torch.allclose(found, own - other, atol=1e-9) != shifts


@pytest.mark.parametrize("name", tiny.VARIED)
def test_exchanging_the_prompts_negates_every_path(tiny_model, name):
    model = tiny_model(name)
    there, back = (
        model.expand(a, 7, contrast=b) for a, b in ((PROMPT, CONTRAST), (CONTRAST, PROMPT))
    )
    assert [row.value for row in there.top(30, prove=True)] == pytest.approx(
        [-row.value for row in back.top(30, prove=True)], abs=1e-9
    )
    assert_same(values_of(there.split("path")), {r.name: -r.value for r in back.split("path")})


tokens = st.lists(st.integers(0, 3), min_size=1, max_size=9)


@given(tokens, tokens)
def test_a_lineup_has_each_token_once_in_order_and_is_the_same_both_ways(a, b):
    ends = range(len(a) - 1, len(a)), range(len(b) - 1, len(b))
    slots = line_up(a, b, [ends])
    for side, ids in zip(zip(*slots, strict=True), (a, b), strict=True):
        assert [j for j in side if j is not None] == list(range(len(ids)))
    assert slots[-1] == (len(a) - 1, len(b) - 1)
    if len(a) != len(b):
        assert line_up(b, a, [ends[::-1]]) == [slot[::-1] for slot in slots]


def test_equal_tokens_meet_and_so_do_the_ends_of_what_differs(tiny_model):
    result = tiny_model("gpt2").expand([3, 1, 2, 4, 5, 11], 7, contrast=[3, 9, 5, 6, 11]).explain()
    assert result.alignment == [(0, 0), (1, None), (2, None), (3, 1), (4, 2), (None, 3), (5, 4)]
    assert [row.name for row in result.by_token["rows"]][-1].endswith("@c3")
    facts = json.loads(json.dumps(result.to_dict()))
    assert [row["position"] for row in facts["by_token"]["rows"]] == [1, 2, 3, "c3"]
    assert (facts["tokens"], facts["contrast"]) == ([*"31245", "11"], [*"3956", "11"])
    assert sum(row.value for row in result.by_token["rows"]) + result.length == pytest.approx(
        result.total
    )
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert all(words in str(result) for words in ('c3:"6"', "is length (exact)", "nothing"))


def test_named_spans_meet(tiny_model):
    row = {"prompt": [3, 1, 2, 4, 11], "contrast": [3, 2, 9, 11], "target": 7}
    plain = tiny_model("gpt2").patch([row], "M0")
    named = tiny_model("gpt2").patch([row | {"at_subject": 1, "at_subject_contrast": 1}], "M0")
    assert (1, None) in plain.alignment
    assert (1, 1) in named.alignment


def test_a_position_of_the_contrast_can_be_named_and_a_range_takes_it_in(tiny_model):
    paths = tiny_model("gpt2").expand(PROMPT, 7, contrast=CONTRAST)
    each = [float(paths.sum(f"input@{where} > ...")) for where in ("1", "c3", "c4")]
    assert min(map(abs, each)) > 1e-4
    for where in ("0..-1", "changed"):
        assert float(paths.sum(f"input@{where} > ...")) == pytest.approx(sum(each))
    assert float(paths.sum("... > L0H0@c1 > ...")) == float(paths.sum("... > L0H0@2 > ..."))
    for where, message in (("5", "0 to 4"), ("c6", "c0 to c5"), ('"9"', "It is at @c3")):
        with pytest.raises(PathsumError, match=message):
            paths.sum(f"input@{where} > ...")


@pytest.mark.parametrize(("at", "own", "other"), [(-2, 3, 4), (3, 3, 2), ("17", 2, 1)])
def test_the_positions_that_are_read_meet(tiny_model, at, own, other):
    paths = tiny_model("llama").expand(PROMPT, 7, contrast=CONTRAST, at=at, raw=True)
    ends = logits_of("llama", PROMPT)[own, 7], logits_of("llama", CONTRAST)[other, 7]
    assert paths.ends == pytest.approx(list(map(float, ends)), abs=1e-4)
    assert abs(paths.error) < 1e-9


@pytest.mark.parametrize("name", ["gpt2", "mistral", "bloom", "ministral3"])
def test_whole_answers_follow_each_prompt(tiny_model, name):
    def chance(ids, answer):
        logits = logits_of(name, ids + answer)[len(ids) - 1 : -1].log_softmax(-1)
        return float(logits[range(len(answer)), answer].sum())

    model = tiny_model(name)
    paths = model.expand(PROMPT, "#7#2#6", "#1#4", contrast=CONTRAST)
    ends = [chance(ids, [7, 2, 6]) - chance(ids, [1, 4]) for ids in (PROMPT, CONTRAST)]
    assert paths.ends == pytest.approx(ends, abs=1e-4)
    assert abs(paths.error) < 1e-9
    assert paths.view()._html_file()
    each = model.expand_answer(PROMPT, [7, 2], contrast=CONTRAST)
    whole = chance(PROMPT, [7, 2]) - chance(CONTRAST, [7, 2])
    assert sum(one.total for one in each) == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama", "shortformer"])
def test_slots_may_run_past_the_context(tiny_model, name):
    model, shared = tiny_model(name), [1, 2] * 5
    own, other = [5] * 21 + shared + [7], shared + [6] * 20 + [7]
    paths = model.expand(own, 7, contrast=other)
    assert len(paths.explain().alignment) > 32
    assert paths.ends == pytest.approx([model.expand(ids, 7).total for ids in (own, other)])
    assert abs(paths.error) < 1e-9


def test_wholly_different_prompts_say_so(tiny_model):
    model = tiny_model("gpt2")
    assert "lines up" in " ".join(
        model.expand([1, 2, 3, 4], 7, contrast=[5, 6, 8, 9, 10]).top().notes
    )
    assert not model.expand(PROMPT, 7, contrast=CONTRAST).top().notes


def test_neurons_and_attention_can_be_asked_about(tiny_model):
    model = tiny_model("llama")
    paths = model.expand(PROMPT, 7, contrast=CONTRAST)
    unit = paths.unit("M0N1@c3")
    assert unit.value == pytest.approx(float(paths.sum("... > M0N1 > ...")))
    assert [row.name for row in unit][4:] == ["M0N1@c3", "M0N1@c4", "M0N1@4"]
    assert abs(unit.fed_by["constant"]) < 1e-9
    change = paths.activation("R1@*") - paths.activation("R1@*", contrast=True)
    assert change.shape == paths.covector("R1@*").shape == (7, 12)
    for side in (paths.query("L1H0"), paths.key("L1H0")):
        assert abs(side.constant) + abs(side.error) < 1e-9
        assert str(side.explain())
    alone = model.expand(CONTRAST)
    for site in ("L1H0:A", "L1H*:K", "M1N*"):
        assert torch.allclose(paths.activation(site, contrast=True), alone.activation(site))


@pytest.mark.parametrize("name", tiny.VARIED)
@pytest.mark.parametrize("pair", [(PROMPT, CONTRAST), (CONTRAST, PROMPT)])
def test_an_empty_circuit_is_the_contrast_and_a_whole_one_the_prompt(tiny_model, name, pair):
    model, asked = tiny_model(name), {"contrast": pair[1], "target": 7}
    found = model.circuit(pair[0], edges=10**6, **asked)
    own, other = (model.expand(ids, 7).total for ids in pair)
    assert found.empty == pytest.approx(other)
    assert found.kept == pytest.approx(own)
    assert found.path_share == pytest.approx(1)
    assert model.patch(pair[0], "R2", **asked)[0].after == pytest.approx(other)
    assert model.patch(pair[0], "R2", reverse=True, **asked)[0].after == pytest.approx(own)
    assert model.patch(pair[0], "R0@c1", reverse=True, **asked).total == pytest.approx(other)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_site_takes_the_value_at_the_slot_that_it_meets(tiny_model, name):
    model, longer = tiny_model(name), [9, 4, 17, 5, 11]
    theirs = model.expand(longer).activation("M0@3")
    patched = model.patch([17, 5, 11], "M0@1", contrast=longer, target=7)[0].value
    by_hand = model.patch([17, 5, 11], "M0@1", ablation="set", vector=theirs, target=7)[0].value
    assert patched == pytest.approx(by_hand)


def test_a_query_is_turned_by_its_own_position(tiny_model):
    """With no position in the stream, a first layer's queries and keys depend on the token alone."""
    found = tiny_model("llama").patch(
        [17, 5, 11], "L0H*:Q", "L0H*:K", "L0H*:A", contrast=[9, 4, 17, 5, 11]
    )
    assert [row.value for row in found] == pytest.approx([0, 0, 0], abs=1e-9)


def test_generating_continues_each_prompt(tiny_model):
    model = tiny_model("llama")
    own, other = (model.patch(ids, "M0", generate=3).generated for ids in (PROMPT, CONTRAST))
    assert model.patch(PROMPT, "M0", contrast=CONTRAST, generate=3).generated == own
    assert (
        model.patch(PROMPT, "M0@c3", contrast=CONTRAST, generate=3, reverse=True).generated == other
    )


ROWS = [
    {"prompt": PROMPT, "contrast": CONTRAST, "target": 7},
    {"prompt": tiny.IDS, "contrast": tiny.CONTRAST, "target": 7},
    {"prompt": [3, 2, 17, 5, 11], "contrast": [3, 17, 5, 1, 4, 11], "target": 8},
    {"prompt": [3, 2, 17, 5, 11], "contrast": [3, 11], "target": 8},
]


def test_no_pair_of_a_file_is_skipped_for_its_length(tiny_model, tmp_path):
    model = tiny_model("gpt2")
    each = [model.expand(**row).explain() for row in ROWS]
    run = model.run(ROWS, by="token", top=3, sums=["length > ..."], output=tmp_path / "run.csv")
    opened = pathsum.open_run(tmp_path / "run.csv")
    for result in (run, opened, model.graph(ROWS)):
        assert (result.prompts, result.skipped) == (4, [])
        assert result.total == pytest.approx(sum(one.total for one in each) / 4)
        assert result.length == pytest.approx(sum(one.length for one in each) / 4)
        assert "is length" in str(result)
    assert run["length > ..."].value == pytest.approx(run.length)
    swept = model.patch(ROWS, "R1@*", each=True)
    for result in (
        swept,
        model.patch(ROWS, reverse=True),
        model.circuit(ROWS, refine=True, steps=2, edges=5),
        model.neurons(ROWS, top=3),
    ):
        assert (result.prompts, result.skipped) == (4, [])
        assert str(result)


def test_a_run_that_skipped_unequal_pairs_does_not_resume(tiny_model, tmp_path, monkeypatch):
    from pathsum.questions import runs

    model, file = tiny_model("gpt2"), tmp_path / "run.csv"
    with monkeypatch.context() as released:
        released.setattr(runs, "_has_unequal_pairs", lambda *_: False)
        model.run(ROWS, output=file)
    with pytest.raises(PathsumError, match="read this question another way"):
        model.run(ROWS, output=file)
    assert pathsum.open_run(file).prompts == 4


def test_a_blank_is_a_contrast_for_every_experiment(tiny_model, shell, folder_of):
    model = tiny_model("gpt2")
    blanked = model.expand(tiny.IDS, 7, blank=1).ends[1]
    asked = {"target": 7, "blank": 1}
    assert model.patch(tiny.IDS, "input", **asked)[0].after == pytest.approx(blanked)
    assert model.patch(tiny.IDS, "input", reverse=True, **asked).total == pytest.approx(blanked)
    assert model.circuit(tiny.IDS, **asked).empty == pytest.approx(blanked)
    assert model.neurons(ROWS, blank=1).prompts == 4
    for verb in ("patch", "circuit", "neurons"):
        assert (
            shell.json(verb, folder_of("gpt2"), "3 17 5 11", "--ids", "--blank", "1")["ablation"]
            == "contrast"
        )


def test_a_span_has_its_tokens_in_both_prompts(real_model):
    short, long = "The boys near the cars", "The tall little boy near a car"
    names = ("prompt", "contrast", "at_subject", "at_subject_contrast", "target")
    rows = [
        (short, long, " boys", " tall little boy", " are"),
        (long, short, " tall little boy", " boys", " are"),
    ]
    model = real_model("gpt2")
    each = model.expand(short, " are", contrast=long).sum("input@c2..c4 > ...", "input@2 > ...")
    assert each[0].value != pytest.approx(each[1].value)
    for row, sign in zip(rows, (1, -1), strict=True):
        (found,) = model.run([dict(zip(names, row, strict=True))], sums=["input@subject > ..."])
        assert found.value == pytest.approx(sign * each[0].value, abs=1e-4)


def test_a_site_that_the_run_lacks_is_refused(tiny_model):
    model, asked = tiny_model("gpt2"), {"target": 7, "contrast": CONTRAST}
    with pytest.raises(PathsumError, match=r"the prompt lacks.*`reverse=True`"):
        model.patch([{"prompt": PROMPT}], "M0@c3", **asked)
    with pytest.raises(PathsumError, match="the contrast lacks"):
        model.patch([{"prompt": PROMPT}], "M0@1", reverse=True, **asked)
    assert model.patch([{"prompt": PROMPT}], "M0@c3", reverse=True, **asked)[0].value != 0


def test_a_token_has_one_row_in_a_file_of_equal_and_unequal_pairs(tiny_model):
    model, contrasts = tiny_model("gpt2"), (CONTRAST, [3, 9, 17, 5, 11])
    means = model.run(
        [{"prompt": PROMPT, "contrast": c, "target": 7} for c in contrasts], by="token"
    )
    each = [float(model.expand(PROMPT, 7, contrast=c).sum("input > ...")) for c in contrasts]
    assert values_of(means)["input@changed"] == pytest.approx(sum(each) / 2)
    assert sum(row.value for row in means) == pytest.approx(means.total)


def test_a_ghost_has_no_measured_numbers(tiny_model):
    paths = tiny_model("gpt2").expand(PROMPT, 7, contrast=CONTRAST)
    rows = {str(row.position): row for row in paths.unit("M0N1")}
    assert rows["c3"].activation is rows["1"].contrast_activation is None
    assert None not in (rows["c3"].contrast_activation, rows["1"].activation)
    assert "(no token | " in str(paths.path("input@c3 > L0H0:V@c3 > L1H0:V@4"))
    for row in paths.explain().by_token["rows"]:
        assert float(paths.sum(f"{row.name} > ...")) == pytest.approx(row.value)
