"""A whole answer, or a stretch of it, as one target."""

import pytest
import torch

import pathsum
from pathsum import PathsumError

import tiny
from enumeration import assert_same, values_of
from two_run_checks import assert_consistent

ANSWER = [7, 2, 9, 2]
OTHER_RUNS = [
    {},
    {"contrast": tiny.CONTRAST},
    {"contrast": [3, 9, 11]},
    {"edit": "L0H0, M0@-1"},
    {"metric": "logit"},
    {"metric": "logit", "blank": 1},
    {"metric": "kl", "blank": 1},
    {"layer": 1},
]


@pytest.mark.parametrize("name", ["gpt2", "mistral", "gemma2", "olmoe", "bloom"])
def test_a_stretch_has_its_tokens_log_probability(tiny_model, name):
    logits = tiny.reference_model(name)(torch.tensor([tiny.IDS + ANSWER])).logits[0, 3:-1]
    each = logits.log_softmax(-1)[range(4), ANSWER].tolist()
    whole = tiny_model(name).expand_answer(tiny.IDS, ANSWER)
    found = [whole, whole["2 9"], whole[1:][1:], whole["@6"], whole[-1]]
    expected = [sum(each), sum(each[1:3]), sum(each[2:]), each[2], each[3]]
    assert [paths.total for paths in found] == pytest.approx(expected, abs=1e-4)
    assert all(abs(paths.error) < 1e-9 for paths in found)


@pytest.mark.parametrize("options", OTHER_RUNS, ids=str)
def test_its_paths_are_the_sum_of_its_tokens(tiny_model, prompts_run, options):
    whole = tiny_model("llama").expand_answer(tiny.IDS, ANSWER, **options)
    prompts_run.clear()
    for stretch in (whole, whole["2 9"]):
        assert stretch.total == pytest.approx(sum(one.total for one in stretch))
        tables = [values_of(one.split("through,port")) for one in stretch]
        summed = {name: sum(table.get(name, 0) for table in tables) for name in tables[-1]}
        assert_same(values_of(stretch.split("through,port")), summed)
        assert stretch.top(1).count == sum(one.top(1).count for one in stretch)
    assert not prompts_run


@pytest.mark.parametrize("contrast", [None, tiny.CONTRAST, [3, 9, 11]], ids=str)
def test_every_question_takes_a_stretch(tiny_model, contrast):
    paths = tiny_model("gpt2").expand_answer(tiny.IDS, ANSWER, contrast=contrast)["2 9"]
    if contrast:
        assert_consistent(paths)
    else:
        swapped = tiny_model("gpt2").expand_answer([3, 4, 5, 11], ANSWER)["2 9"]
        assert paths.swap(1, 4).real == pytest.approx(swapped.total)
    largest = paths.top(3, prove=True)
    assert {row.nodes[-1]["position"] for row in largest} <= {4, 5}
    assert float(paths.sum(largest[0].name)) == pytest.approx(largest[0].value)
    assert float(paths.sum("...@answer")) == pytest.approx(float(paths.sum("...")))
    for result in (paths.explain(), paths.graph(), paths.tree(), paths.unit("M0N1"), paths.view()):
        assert 'log-probability of "2 9"' in " ".join(str(result).split())
    assert "The prompt ends at 3, and the rest is the answer." in str(paths.path("L1H0"))


def test_with_no_answer_it_is_the_models_own(tiny_model):
    model = tiny_model("llama")
    own = model.expand_answer(tiny.IDS, max_tokens=3)
    assert own.answer == model.generate(tiny.IDS, 3)
    assert own.total == pytest.approx(model.expand(tiny.IDS, model.generate(tiny.IDS, 3)).total)
    assert "cut off after 3 tokens" in own[1].top(1).notes[0]


def test_tokens_keep_their_totals_when_the_weights_change():
    live = tiny.reference_model("gpt2")
    whole = pathsum.load(live).expand_answer(tiny.IDS, ANSWER)
    live.transformer.h[0].mlp.c_fc.weight.mul_(2)
    assert sum(one.total for one in whole) == pytest.approx(whole.total, abs=1e-4)
    with pytest.raises(PathsumError, match="have changed"):
        whole["2 9"]


@pytest.fixture(scope="module")
def paris(gpt2):
    return gpt2.expand_answer("Where is it?", " Paris is in France, and France is in 欧洲.")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("Paris", " Paris"),
        ("ari", " Paris"),
        (" in France", " in France"),
        ("France,", " France,"),
        ("洲", "洲"),
        ("欧", " 欧"),
        ("@5..6", " Paris is"),
    ],
)
def test_a_stretch_is_whole_tokens(paris, text, meant):
    assert paris[text].answer == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("is", r"2 times, at @6, @12\."),
        ("Frence", r'not in the answer.*Did you mean "France"'),
        ("", "empty"),
        ("@2..6", r"no stretch of the answer, which is at @5\.\."),
        ("@99", "does not exist"),
    ],
)
def test_a_stretch_that_is_not_one_place_is_refused(paris, text, message):
    with pytest.raises(PathsumError, match=message):
        paris[text]


def test_the_command_line(shell, folder_of, tiny_model, tmp_path):
    model, asked = tiny_model("llama"), [folder_of("llama"), "3 17 5 11", "--ids"]
    own = model.expand_answer(tiny.IDS, max_tokens=3)
    given = model.expand_answer(tiny.IDS, ANSWER)["2 9"]
    for command, flags, paths in (
        ("explain", ["--reply", "--max-tokens", 3], own),
        ("split", ["--stretch", "@5..6", "--max-tokens", 3], own[1:]),
        ("graph", ["--target", "7 2 9 2", "--stretch", "2 9"], given),
        ("tree", ["--answer", "7 2 9 2", "--stretch", "2 9"], given),
        ("view", ["--target", "7 2 9 2", "--stretch", "2 9", "-o", tmp_path / "a.html"], given),
    ):
        assert shell.json(command, *asked, *flags)["total"] == pytest.approx(paths.total, abs=1e-4)
    assert "another was given" in shell.error("explain", *asked, "--reply", "--target", "7")
    assert "leave out --versus" in shell.error("explain", *asked, "--reply", "--versus", "7")
    assert "prompt alone" in shell.error("explain", *asked, "--reply", "--query", "L0H0")
