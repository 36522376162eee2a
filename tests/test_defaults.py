"""With no options, the number is that of the question that was asked.

The right values are from transformers alone, in float32: GPT-2 with BOS first, unless a model is named.
"""

import json
import math
from pathlib import Path

import pandas
import pytest
import torch

import pathsum
from pathsum import PathsumError

import tiny

INPUTS = Path(__file__).parent / "inputs"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = [
    {"prompt": f"The keys {where} cabinet", "contrast": f"The key {where} cabinet"}
    for where in ("to the", "near the very old and dusty wooden")
]
ARE = {"target": " are", "versus": " is"}


def totals(result):
    assert result.skipped == []
    return pytest.approx([row["total"] for row in result.totals], abs=2e-3)


@pytest.fixture(scope="module")
def logits():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        kind.from_pretrained("gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )

    def of(prompt, target, versus=None):
        with torch.no_grad():
            found = model(torch.tensor([tokenizer.encode("<|endoftext|>" + prompt)])).logits[0, -1]
        (own,), rival = tokenizer.encode(target), tokenizer.encode(versus or "")
        return float(found[own] - (found[rival] if versus else found).mean())

    return of


def test_a_chat_model_gets_no_marker_before_plain_text(real_model, gpt2):
    paths = real_model(INSTRUCT).expand("The capital of France is").split("layer")
    assert (paths.tokens[0], paths.prediction.name, paths.notes) == ("The", " Paris", [])
    assert '"<|endoftext|>" was put first' in gpt2.expand("Hi").split("layer").notes[0]


def test_answers_that_differ_inside_brackets(real_model):
    file, columns = INPUTS / "bracketed_choices.json", "prompt=question,target=good,versus=bad"
    model = real_model(INSTRUCT)
    assert totals(model.run(file, chat=True, columns=columns)) == [-0.5664, 0.3412]


@pytest.mark.parametrize(
    ("name", "options", "right"),
    [
        ("article_first.csv", {}, [11.5705, 3.4847]),
        ("trailing_space.tsv", {}, [15.6578, 15.6977, 15.8792, 16.5088]),
        (
            "class_label.csv",
            {"columns": "prompt={statement} That is", "target": " true", "versus": " false"},
            [5.1130, 4.2113, 5.8823],
        ),
    ],
)
def test_a_file_gives_the_same_right_totals_in_a_run_and_a_patch(gpt2, name, options, right):
    assert totals(gpt2.run(INPUTS / name, **options)) == right
    assert totals(gpt2.patch(INPUTS / name, "M11", **options)) == right


def test_a_typed_line_break_in_a_template_is_one(gpt2):
    means = gpt2.run(
        INPUTS / "newline_template.json", columns=r"prompt=Q: {input}\nA:,target=output"
    )
    assert (means.total, means.first["prompt"]) == (pytest.approx(10.3333, abs=2e-3), "Q: hot\nA:")


def test_files_lists_and_frames_have_one_rule_for_spaces(gpt2, logits, tmp_path):
    rows = [  # The answers as they come, and then as they are meant.
        ("Go to http://www.google.", "com", "org", "com", "org"),
        ("The capital of France is", "Paris", "Rome", " Paris", " Rome"),
        ("The capital of Italy is", " Rome", "Paris", " Rome", " Paris"),
        ("It lasted from 1732 to 17", "40", "20", "40", "20"),
        ("I like cats", "and", ".", " and", "."),
        ("That is all", ".", "and", ".", " and"),
        ("The capital of Spain is", "Paris", " Paris", "Paris", " Paris"),
        ("The capital of France is", "#40313", "London ", "Paris", "London"),
    ]
    right = [logits(prompt, *meant) for prompt, _, _, *meant in rows]
    listed = [dict(zip(("prompt", "target", "versus"), row, strict=False)) for row in rows]
    frame = pandas.DataFrame(listed)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for given in (listed, frame, tmp_path / "rows.csv"):
        assert totals(gpt2.patch(given, "M11")) == right
    for_all = gpt2.run([rows[0][0], "The dot"], target="com", by="layer")
    assert for_all.totals[0]["total"] == pytest.approx(logits(rows[0][0], "com"), abs=2e-3)


def test_a_last_space_stays_where_the_tokenizer_keeps_it_apart(real_model):
    model, prompt = real_model(INSTRUCT), "Two plus two is "
    means = model.run([{"prompt": prompt, "target": "4"}], by="layer")
    assert means.first["prompt"] == prompt
    assert means.total == pytest.approx(model.expand(prompt, "4").total, abs=1e-3)


def test_a_typed_answer_that_lacks_its_space_stops_with_both_spellings(gpt2, shell, mary):
    prompt = "The capital of France is"
    for ask in (
        lambda: gpt2.expand(prompt, "Paris"),
        lambda: gpt2.expand(prompt, " Rome", "Paris"),
        lambda: gpt2.expand(prompt, {"Paris": 2}),
        lambda: gpt2.expand_answer(prompt, "Paris"),
        lambda: gpt2.patch(prompt, "M11", target="Paris"),
        lambda: mary.swap(" Mary", "Paris"),
    ):
        with pytest.raises(PathsumError, match=r'" Paris" far likelier.*"#40313"'):
            ask()
    assert "#2601#7626" in shell.error("patch gpt2 'I met' M11 --target Claire")
    forced, compared = gpt2.expand(prompt, "#40313"), gpt2.expand(prompt, " Paris", "Paris")
    assert compared.total == pytest.approx(gpt2.expand(prompt, " Paris").total - forced.total)
    assert gpt2.expand("Go to http://www.google.", "com").total > 20


def test_a_run_and_a_graph_use_the_contrasts_that_a_file_has(shell, folder_of, tmp_path):
    file, model = tmp_path / "pairs.json", folder_of("gpt2")
    file.write_text(json.dumps([{"prompt": tiny.IDS, "contrast": tiny.CONTRAST, "target": 7}]))
    paths = pathsum.load(model).expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
    for command in ("run", "graph"):
        assert shell.json(command, model, file)["total"] == pytest.approx(paths.total)
        assert shell.json(command, model, file, "--no-pairs")["total"] == pytest.approx(
            paths.ends[0]
        )


def test_what_the_call_gives_comes_before_a_rows_own(tiny_model):
    model, other = tiny_model("gpt2"), [3, 17, 5, 1]
    rows = [{"prompt": tiny.IDS, "contrast": tiny.CONTRAST, "target": 7, "versus": 8}]
    direction = torch.arange(12.0)
    for given, expected in (
        ({"target": direction}, model.expand(tiny.IDS, direction, contrast=tiny.CONTRAST)),
        ({"target": 9}, model.expand(tiny.IDS, 9, contrast=tiny.CONTRAST)),
        ({"versus": 9}, model.expand(tiny.IDS, 7, 9, contrast=tiny.CONTRAST)),
        ({"contrast": other}, model.expand(tiny.IDS, 7, 8, contrast=other)),
    ):
        assert model.run(rows, **given).total == pytest.approx(expected.total)
        assert -model.patch(rows, "R0", **given)[0].value == pytest.approx(expected.total)
    with pytest.raises(PathsumError, match="for all rows, and also as the column versus"):
        model.run(rows, target=9, columns="target=versus")


def test_a_blank_versus_skips_its_row(tiny_model, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,target,versus\n3 17,4,5\n3 18,4,\n")
    for rows in (tmp_path / "a.csv", pandas.read_csv(tmp_path / "a.csv")):
        (skip,) = tiny_model("gpt2").run(rows).skipped
        assert skip["cause"] == "Its versus is blank, and other rows have a versus."


def test_a_sweep_covers_every_position_of_every_prompt(gpt2, logits):
    sweep, changed = (
        gpt2.patch(KEYS, "R0@*", each=True, **ARE),
        gpt2.patch(KEYS, "R0@changed", **ARE),
    )
    right = [logits(row["contrast"], **ARE) - logits(row["prompt"], **ARE) for row in KEYS]
    assert changed[0].changes == pytest.approx(right, abs=2e-3)
    assert sum(row.value for row in sweep) == pytest.approx(changed[0].value, abs=1e-3)
    assert sweep["R0@changed"].changes == pytest.approx(changed[0].changes, abs=1e-3)
    labels = [label.get_text() for label in sweep.figure().axes[0].get_xticklabels()]
    assert labels == ["0", "-10", "-8", "-7", "changed", "-6", "-5", "-4", "-3", "-2", "-1"]
    assert gpt2.neurons(KEYS, top=3, **ARE)["M0N1175"].position == "changed"


@pytest.mark.parametrize(
    ("name", "untouched"), [("unequal_pairs.csv", 2.9214), ("negation_pairs.csv", -0.0561)]
)
def test_a_contrast_that_is_not_patched_from_costs_no_row(gpt2, name, untouched):
    for ablation in ("zero", "mean"):
        result = gpt2.patch(INPUTS / name, "L9H9", ablation=ablation)
        assert (result.total, result.skipped) == (pytest.approx(untouched, abs=2e-3), [])


def test_means_are_of_the_contrasts_whatever_their_length(tiny_model):
    model, other = tiny_model("gpt2"), [3, 9, 5, 20, 4, 4]
    outputs = model.expand(other).activation("M0")
    by_hand = model.patch(tiny.IDS, "M0@1..3", ablation="set", vector=outputs[1:].mean(0), target=7)
    result = model.patch(tiny.IDS, "M0@1..3", ablation="mean", contrast=other, target=7)
    assert result[0].value == pytest.approx(by_hand[0].value)
    assert model.circuit(tiny.IDS, ablation="zero", contrast=other, target=7, edges=5).prompts == 1


PAIRS = [{"prompt": [3, n, 5], "contrast": [3, 22, 5], "target": 7} for n in range(1, 7)]


def test_no_copy_of_a_prompt_that_chose_a_circuit_is_held_out(tiny_model):
    model = tiny_model("gpt2")
    assert model.circuit(PAIRS[:2] * 12, edges=5).held_out is None
    assert model.neurons(PAIRS[:2] * 12, top=3).held_out == 0
    once, copied = (model.circuit(PAIRS * n, edges=5, holdout=0.5).held_out for n in (1, 4))
    assert copied["prompts"] == once["prompts"] == 3
    assert copied["interval"] == pytest.approx(once["interval"])
    once, copied = (model.circuit(PAIRS * n, keep="L1H0").interval for n in (1, 4))
    assert copied == pytest.approx(once)
    mirror = {"prompt": PAIRS[0]["contrast"], "contrast": PAIRS[0]["prompt"], "target": 7}
    with pytest.raises(PathsumError, match="none can be held out"):
        model.circuit([PAIRS[0], mirror], edges=5, holdout=0.5)


@pytest.mark.parametrize(
    "intervals",
    [
        lambda model, rows: [(r := model.run(rows, top=50, by="head")).interval, r[0].interval],
        lambda model, rows: [(r := model.patch(rows, "M0")).interval, r[0].interval],
        lambda model, rows: [(r := model.graph(rows, top=50)).interval, r["L1H0@-1"].interval],
    ],
)
def test_copies_do_not_narrow_an_interval(tiny_model, intervals):
    once, copied, lopsided = (
        intervals(tiny_model("gpt2"), rows) for rows in (PAIRS, PAIRS * 3, PAIRS + PAIRS[:1] * 14)
    )
    assert copied == list(map(pytest.approx, once))
    for (low, high), (other_low, other_high) in zip(once, lopsided, strict=True):
        assert other_high - other_low > high - low > 0
    assert not any(intervals(tiny_model("gpt2"), PAIRS[:1] * 5))


def test_a_reversed_figure_names_each_prompt_rightly_and_says_so(tiny_model):
    result = tiny_model("gpt2").patch(tiny.IDS, contrast=tiny.CONTRAST, reverse=True)
    _, prompt, contrast, reversal, _ = result.figure().get_label().splitlines()[:5]
    assert (prompt, contrast) == ('Prompt: "3 17 5 11"', 'Contrast: "3 9 5 20"')
    assert reversal.startswith("Reversed: the contrast is what is run")


def test_a_live_experiment_is_in_the_metric_of_its_page(tiny_model):
    from pathsum.cli.server import PageForm, Session

    model = tiny_model("gpt2")
    question = PageForm("3 17 5", "7", "", "carry", blank="1", metric="prob")
    reply = Session(model, question, 5, {}).answer("ablate", question._asdict() | {"site": "L1H0"})
    chance = math.exp(model.expand("3 17 5", 7, metric="logprob").total)
    assert f"The target is {chance:+.6f}." in reply["html"]


@pytest.mark.parametrize("contrast", [None, tiny.CONTRAST])
def test_paths_that_do_not_add_up_are_refused(folder_of, contrast):
    paths = pathsum.load(folder_of("llama")).expand(tiny.IDS, 7, contrast=contrast)
    paths._run.target.covectors.mul_(1.5)
    for ask in (lambda: paths.error, lambda: str(paths.split("head")), lambda: paths.top().rest):
        with pytest.raises(PathsumError, match="far beyond rounding"):
            ask()


def test_a_files_name_is_never_explained_as_text(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("prompt\n3 17\n5 11\n")
    assert tiny_model("gpt2").patch("a.csv", "M0").prompts == 2
    with pytest.raises(PathsumError, match="is the name of a file"):
        tiny_model("gpt2").expand("a.csv")


def test_a_probability_too_small_for_float32_is_no_fault(gpt2):
    answer = " are lying under the old wooden table in the kitchen of my grandmother in Ulaanbaatar"
    paths = gpt2.expand(
        "The keys to the cabinet", answer + ", who has never once locked it", metric="prob"
    )
    assert 0 < paths.total < 1e-38
    assert abs(paths.error) < 1e-38


def test_a_sweep_blocks_each_source_in_turn(tiny_model):
    model = tiny_model("gpt2")
    swept = model.patch(tiny.IDS, "L1H1@-1 ignores @*", each=True, target=7)
    alone = [model.patch(tiny.IDS, f"L1H1@-1 ignores @{j}", target=7)[0] for j in range(4)]
    assert {row.name: row.value for row in swept} == pytest.approx(
        {row.name: row.value for row in alone}
    )


def test_a_share_that_is_asked_for_is_held_out_or_refused(tiny_model):
    rows = [{"prompt": [3, n, 5], "contrast": [3, 9, 5], "target": 7} for n in (1, 2, 4)]
    assert tiny_model("gpt2").circuit(rows, edges=5, holdout=0.1).held_out["prompts"] == 1
    with pytest.raises(PathsumError, match="none can be held out"):
        tiny_model("gpt2").circuit(rows[:1] * 8, edges=5, holdout=0.3)


def test_the_prompts_end_takes_in_what_both_answers_begin_with(gpt2):
    rows = [{"prompt": "Harlem is located in", "target": " New York", "versus": " New Delhi"}]
    for counted in ("first", "whole"):
        at_the_end, everywhere = gpt2.patch(rows, "M11@-1", "M11", multi_token=counted)
        assert abs(everywhere.value) > 0.1
        assert at_the_end.value == pytest.approx(everywhere.value, abs=1e-4)
    assert gpt2.run(rows, sums=["... > L11H*@-1"], multi_token="first").skipped == []


@pytest.mark.parametrize("options", [{}, {"at": "@-1"}])
@pytest.mark.parametrize("answers", [("are", "is"), (" are", " is")])
def test_a_space_is_never_both_the_prompts_and_the_answers(gpt2, answers, options):
    row = dict(zip(("prompt", "target", "versus"), ("The dogs ", *answers), strict=True))
    right = gpt2.expand("The dogs", " are", " is").total
    assert gpt2.run([row], **options).total == pytest.approx(right, abs=1e-4)


def test_indentation_stays_and_a_typed_last_space_is_named(gpt2):
    code = "def f(x):\n   "
    right = gpt2.expand(code, " return").total
    assert gpt2.run([code], target=" return").total == pytest.approx(right, abs=1e-4)
    with pytest.raises(PathsumError, match="Take the space off the prompt's end"):
        gpt2.expand("The capital of Peru is ", "Lima")


def test_the_last_space_of_an_opening_moves_too(real_model):
    model, asked = real_model(INSTRUCT), "Name the largest US city."
    right = model.expand(asked, " New York City", " Los Angeles", chat={"opening": "It is"}).total
    answers = {"target": "New York City", "versus": "Los Angeles"}
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": "It is "}]
    for prompt, chat in ((asked, {"opening": "It is "}), (messages, True)):
        total = model.run([{"prompt": prompt, **answers}], chat=chat).total
        assert total == pytest.approx(right, abs=1e-3)
    with pytest.raises(PathsumError, match="Give `chat=True` with it"):
        model.expand(messages)


def test_blocking_attention_costs_no_row_for_its_contrast(tiny_model):
    rows = [{"prompt": [3, 17, 5], "contrast": other, "target": 7} for other in ([3, 9, 5], [3, 9])]
    blocked = tiny_model("gpt2").patch(rows, "head@-1 ignores @1")
    assert (blocked.prompts, blocked.skipped) == (2, [])


FLIGHT = {"prompt": "He flew to", "contrast": "She flew to"}
WHOLE = {"pairs": True, "multi_token": "whole", "metric": "logprob"}


@pytest.mark.parametrize(
    ("targets", "options", "released", "same"),
    [
        ([" New York"], WHOLE, "fc4709b1a3590279", True),
        ([" Rome", [" New York", " Paris"]], WHOLE, "075dd32764f53afe", False),
        ([" Rome", " New York"], WHOLE | {"at": -2}, "08cdb9b0c2bb795b", False),
    ],
)
def test_a_run_resumes_only_if_its_rows_were_read_the_same_way(
    gpt2, tmp_path, targets, options, released, same
):
    """Version 0.1.0 gave these digests, and skipped the second row of the last two."""
    gpt2.run([FLIGHT | {"target": each} for each in targets], output=tmp_path / "a.csv", **options)
    assert (pathsum.open_run(tmp_path / "a.csv").options["prompts"] == released) == same


def test_a_target_that_counts_by_its_first_token_is_stored_as_it_was_given(gpt2, tmp_path):
    gpt2.run(["He flew to"], target=" New York", multi_token="first", output=tmp_path / "a.csv")
    options = pathsum.open_run(tmp_path / "a.csv").options
    assert (options["prompts"], options["target"]) == ("9fb471302467daa5", [" New York"])
