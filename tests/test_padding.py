"""Prompts of unequal length share a batch, and each gives what it gives alone."""

import pytest
from asker import differences, flattened, plain
from hypothesis import given
from hypothesis import strategies as st

from pathsum.many import batches as many
from pathsum.many.batches import batches
from pathsum.model import positions
from pathsum.model.cases import Case

import tiny

PAIRS = [
    ([3, 17, 5, 11, 2], [3, 9, 5, 11, 2]),
    ([4, 2, 8], [4, 6, 8]),
    ([6, 1, 12, 5], [7, 1, 12, 9]),
    ([3, 8, 17, 5, 11], [3, 17, 5, 9, 4, 11]),
    ([6, 5], [1, 2, 6, 5]),
    ([2, 9, 9, 4, 7], [2, 4, 7]),
]
ROWS = [{"prompt": own, "contrast": other, "target": 7} for own, other in PAIRS]
ANSWERED = [row | {"target": "4 5", "versus": "6 7"} for row in ROWS]


def basics(model):
    yield "frozen", model.run(ROWS, pairs=False, by="token", sums=["input@-2 > ... > L1H0@-1"])
    yield "pairs", model.run(ROWS, by="token,port", sums=["... > L0H0@-1 > ..."])
    yield "answers", model.run(ANSWERED, by="head")
    yield "patch", model.patch(ROWS, "L0H1:QK@-2", "L1H1:A", "L0H0@1 -> L1H0", "head ignores @0")


def more(model):
    yield "predictions", model.run([{"prompt": own} for own, _ in PAIRS], metric="prob")
    yield "earlier", model.run(ROWS[:4], at=-2, by="through,port")
    yield "neurons", model.run(ROWS, by="neuron")
    yield "edit", model.run(ROWS, edit="M0@-1, L1H0:V", by="token", metric="kl")
    yield "graph", model.graph(ROWS, top=4)
    yield "means", model.patch(ROWS, "M0", "L1H0@-1", ablation="mean", generate=2)
    yield "reversed", model.patch(ANSWERED, "R1@*", "L0H0 -> logits", each=True, reverse=True)
    yield "path", model.patch(ROWS, "input@1 > L1H0@-1", ablation="noise", scale=1)
    yield "circuit", model.circuit(ROWS, edges=12)
    yield "estimated circuit", model.circuit(ROWS, edges=12, ablation="zero")
    yield "neuron circuit", model.neurons(ROWS, top=3)


@pytest.mark.parametrize(
    ("name", "ask", "tile"),
    [
        *((name, basics, 128) for name in tiny.SMALL),
        *((name, basics, 2) for name in ("gpt2", "mistral", "bloom")),
        *((name, more, 128) for name in ("gpt2", "gemma2")),
    ],
)
def test_a_padded_batch_gives_what_each_prompt_gives_alone(
    tiny_model, monkeypatch, name, ask, tile
):
    def answers(tokens):
        planned, plan = [], many.batches

        def with_tokens(cases, _, may_pad):
            planned.extend(found := plan(cases, tokens, may_pad))
            return found

        with monkeypatch.context() as patch:
            patch.setattr(many, "batches", with_tokens)
            found = {question: plain(answer) for question, answer in ask(tiny_model(name))}
        return dict(flattened(found)), any(len({case.size for case in b}) > 1 for b in planned)

    expected, _ = answers(1)
    monkeypatch.setattr(many, "_PADDED", 10)
    monkeypatch.setattr(positions, "_ONE_TILE", tile)
    monkeypatch.setattr(positions, "_TILE_ON_CPU", tile)
    found, padded = answers(1000)
    assert padded
    # A change in routing may be rounding in one batch and none in another, and so count a prompt more.
    assert not [
        each
        for each in differences(found, expected, 1e-9)
        if "routing" not in each or ".prompts" not in each
    ]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), st.integers(1, 300))
def test_every_case_is_in_one_batch_with_little_padding(lengths, tokens):
    cases = [Case((0,) * n, (), n - 1, line=line) for line, n in enumerate(lengths)]
    planned = batches(cases, tokens, lambda _: True)
    assert sorted(case.line for batch in planned for case in batch) == list(range(len(cases)))
    assert planned[0][0] is cases[0]
    for batch in planned:
        size = len(batch) * max(case.size for case in batch)
        assert len(batch) == 1 or size <= min(tokens, 1.25 * sum(case.size for case in batch))


def test_a_continuation_keeps_its_own_angles(tiny_model):
    model = tiny_model("phi3-longrope")
    rows = [{"prompt": [3, 20, 8, 9, 13]}, {"prompt": [14, 1, 6, 13, 19, 18]}]
    alone = [model.patch([row], "M0", generate=2).generated[0] for row in rows]
    assert model.patch(rows, "M0", generate=2).generated == alone


def test_a_row_with_a_bad_position_is_skipped(tiny_model):
    model, rows = tiny_model("gpt2"), [ROWS[0] | {"at_word": 1}, ROWS[1] | {"at_word": 9}]
    for result in (model.graph(rows, top=2), model.patch(rows, "M0")):
        assert [skip["line"] for skip in result.skipped] == [2]
