"""Files in the layouts that people publish. The rows are made up.

The right totals are from transformers alone: GPT-2, float32, BOS first, and the mean over rows of the
target's logit less the versus's, or less the mean logit.
"""

import json
from pathlib import Path

import pandas
import polars
import pytest

from pathsum import PathsumError
from pathsum.asking.rows import read_many
from pathsum.many.columns import parse_columns
from pathsum.many.prompts import ReadingRules, read_prompts
from pathsum.many.question import Question

INPUTS = Path(__file__).parent / "inputs"
RIGHT = {
    "years_correct_idx.csv": 2.948,
    "pronoun_label_is_a_class.csv": 1.706,
    "capital_idx_columns.csv": 5.988,
    "facts_attribute.json": 12.650,
    "facts_ground_truth.json": 1.925,
    "mib_ioi_rows.jsonl": 2.648,
    "mib_arithmetic_rows.jsonl": -0.344,
    "numeric_answer.jsonl": 18.862,
    "answers_list_in_cell.csv": 6.439,
    "prefix_pairs.jsonl": 5.594,
    "minimal_pairs.jsonl": 3.119,
    "relation.json": 10.495,
    "position_saved_by_pandas.csv": 13.569,
}


def saved(tmp_path, content):
    """A text is a CSV, and anything else is JSON."""
    file = tmp_path / ("a.csv" if isinstance(content, str) else "a.json")
    file.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return file


def read(tmp_path, content, columns=None, **reading):
    return read_prompts(saved(tmp_path, content), ReadingRules(parse_columns(columns), **reading))


def checked(model, prompts, columns=None, **question):
    """Read, and tried on the model, but not run."""
    return read_many(model._loaded, prompts, Question(**question, columns=columns))


def said(prompts):
    return [(row.prompt, row.target, row.versus, row.contrast) for row in prompts.questions]


@pytest.mark.parametrize("name", RIGHT)
def test_a_published_layout_gives_its_own_question(gpt2, name):
    means = gpt2.run(INPUTS / name, by="layer", pairs=False)
    assert (means.total, means.skipped) == (pytest.approx(RIGHT[name], abs=2e-3), [])


def test_a_blank_target_skips_its_row_unless_one_is_given_for_all(gpt2):
    file = INPUTS / "one_target_missing.csv"
    means = gpt2.run(file)
    assert (means.total, means.prompts) == (pytest.approx(3.544, abs=2e-3), 2)
    assert means.skipped == [
        {"line": 3, "cause": "Its target is blank, and other rows have a target."}
    ]
    assert len(checked(gpt2, file, target=" short").questions) == 3


def test_a_target_for_all_rows_overrules_a_column_that_is_only_guessed(gpt2):
    rows = checked(gpt2, INPUTS / "facts_attribute.json", target=" Oslo").questions
    assert [row.target for row in rows] == [(), ()]


def test_one_spoilt_cell_does_not_change_what_its_column_means(tmp_path):
    prompts = read(tmp_path, "clean,label\na,389\nb,5 335\nc,318\n")
    assert ([row.target for row in prompts.questions], len(prompts.skipped)) == (
        [(389,), (318,)],
        1,
    )


def test_a_named_position_is_patched(gpt2):
    patched = gpt2.patch(INPUTS / "named_position_and_span.csv", "M0@subject")
    assert patched[0].after == pytest.approx(10.936, abs=2e-3)


def test_another_tokenizers_ids_are_refused_until_their_column_is_named(gpt2):
    file = INPUTS / "other_tokenizer_ids.csv"
    for ask in (gpt2.run, lambda rows: gpt2.patch(rows, "M11")):
        with pytest.raises(PathsumError, match=r'most unlikely.*" Om".*"target_id=correct_idx'):
            ask(file)
    assert gpt2.run(file, columns="target_id=correct_idx").first["target"] == '" Om"'


def test_the_prediction_stands_in_only_where_no_column_could_be_the_target(shell, gpt2, tmp_path):
    file = INPUTS / "agreement_no_target.csv"
    refusal = shell.error("run gpt2", file)
    assert "group, plural" in refusal
    assert "--columns target=" in refusal
    asked = shell.json("run gpt2", file, "--columns", "target=", "--no-pairs")
    assert asked["total"] == pytest.approx(14.997, abs=2e-3)
    assert "Not used: group, plural. Each target is the model's own" in asked["notes"][0]
    assert said(read(tmp_path, "id,prompt,target,notes\n1,a,,x\n")) == [("a", (), (), None)]
    assert read(tmp_path, file.read_text(), in_call=["target"]).questions


def test_an_answer_of_several_tokens_may_count_by_its_first(shell, gpt2):
    file = INPUTS / "multi_token_answer.csv"
    assert (gpt2.run(file).metric, gpt2.run(file).skipped) == ("logprob", [])
    totals = shell.json("run gpt2 --multi-token first", file)["totals"]
    assert [row["total"] for row in totals] == pytest.approx([17.125, 17.059], abs=2e-3)


@pytest.mark.parametrize(
    ("content", "column", "columns", "target"),
    [
        ([{"prompt": "1, 2, 3, 4,", "target": 5}], "target", "target=target", " 5"),
        ([{"prompt": "The war ended in", "target": 1945}], "target", "target=target", " 1945"),
        ("prompt,label\n10; 20; 30; 40;,50\n", "label", "target=label", " 50"),
        ("text,label\nIt was great,0\nIt was bad,1\n", "label", "target_id=label", 0),
        ([{"prompt": "Rome is in", "answer": 8031}], "answer", "target_id=answer", 8031),
        ("prompt,target\nRome is in,8031\n", "target", "target_id=target", 8031),
    ],
)
def test_numbers_that_may_or_may_not_be_ids_stop_and_name_the_choice(
    gpt2, tmp_path, content, column, columns, target
):
    file = saved(tmp_path, content)
    with pytest.raises(PathsumError, match=f'target={column}".*target_id={column}"'):
        gpt2.run(file)
    assert checked(gpt2, file, columns).questions[0].target == (target,)


def test_ids_under_our_own_names_are_still_ids(gpt2, tmp_path):
    rows = [{"prompt": "Rome is in", "target": 8031, "versus": 8602}]
    for given in (rows, saved(tmp_path, rows), saved(tmp_path, "clean,label\nRome is in,8031\n")):
        assert checked(gpt2, given).questions[0].target == (8031,)


def test_a_data_frame_is_read_as_its_file_is(gpt2):
    years, blank = INPUTS / "years_correct_idx.csv", INPUTS / "one_target_missing.csv"
    facts = INPUTS / "facts_attribute.json"
    for frame, file in ((pandas.read_csv(years), years), (polars.read_json(facts), facts)):
        assert said(checked(gpt2, frame)) == said(checked(gpt2, file))
    as_written = checked(gpt2, pandas.read_csv(blank).convert_dtypes())
    assert as_written.skipped == [(2, "Its target is blank, and other rows have a target.")]
    assert said(as_written) == said(checked(gpt2, blank))


CHOICES = {"choices": {"label": ["A", "B"]}, "answerKey": 1}
OTHER_CHOICES = {"prompt": "q", "choices": {"label": ["1", "2"]}, "answerKey": 0}
FACT = {"prompt": "{} is in", "subject": "Rome"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            [{"prompt": "p", **CHOICES, "symbol_counterfactual": OTHER_CHOICES}],
            ("p", ("B",), ("1",), "q"),
        ),
        (
            [{"two_prefix_prefix_good": "a", "two_prefix_prefix_bad": "b", "two_prefix_word": "c"}],
            ("a", ("c",), (), "b"),
        ),
        (
            [{"src": "Who?", "answers": ["Al", "Bo"], "alt": "Cy"}],
            ("Who?", ("Al",), ("Cy",), None),
        ),
        (
            [{**FACT, "target_true": {"str": "Italy"}, "target_new": {"str": "Peru"}}],
            ("Rome is in", ("Italy",), ("Peru",), None),
        ),
        ("prompt,target_true,target_false\na, b, c\n", ("a", (" b",), (" c",), None)),
        ([{**FACT, "target": "Italy"}], ("Rome is in", ("Italy",), (), None)),
        ("prompt,answer,s_idx,corrupted_s_idx\na,b,1,2\n", ("a", ("b",), (), None)),
        ("prompt,correct,incorrect\na,b,c\n", ("a", ("b",), ("c",), None)),
        ("clean_prompt,corrupted_prompt,answer\na,b,c\n", ("a", ("c",), (), "b")),
        ("clean,verb_idx,corrupted_verb_idx\na,[4 5],6.0\n", ("a", (4, 5), (6,), None)),
        ("prompt,answers\na,\"['b', 'c']\"\n", ("a", ("b", "c"), (), None)),
        ([{"prompt": "a", "answer": 5.0, "wrong_answer": -2}], ("a", ("5",), ("-2",), None)),
        ([{"prompt": [1, 2], "answer": 5}], ([1, 2], (5,), (), None)),
        ({"prompts": ["a"], "answers": [" b"]}, ("a", (" b",), (), None)),
    ],
)
def test_other_layouts_of_the_same_kinds(tmp_path, content, expected):
    assert said(read(tmp_path, content)) == [expected]


def test_years_are_known_by_their_prompts_and_not_by_their_column(tmp_path):
    rows = '"1695, 1702, 17",2\nfrom $ 1450 to $ 14,1450\nfrom 1799 to 17,99\nfrom 1720 to 17,3\n'
    for name in ("correct_idx", "label", "year"):
        prompts = read(tmp_path, f"clean,{name}\n{rows}")
        assert [row.target[0] for row in prompts.questions] == ["03", "51"]
        assert [line for line, _ in prompts.skipped] == [4, 5]
    assert said(read(tmp_path, "clean,correct_idx\nfrom 1741 to 17,3682\n"))[0][1] == (3682,)


ROW = {
    "Sentence": "a",
    "good": 5,
    "ids": [7],
    "Meta Data": {"city": "Oslo"},
    "of": ["x", "y"],
    "n": 1,
}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("prompt=sentence,target=good", ("a", ("5",), (), None)),
        ("prompt=sentence, target_id=good, versus_id=ids", ("a", (5,), (7,), None)),
        ("prompt={meta data.city}, x={{{n}}},target=of[n]", ("Oslo, x={1}", ("y",), (), None)),
        ({"prompt": "of.0", "target": "of", "contrast": "of[-1]"}, ("x", ("x", "y"), (), "y")),
    ],
)
def test_columns_can_be_named_in_json_and_in_a_table(tmp_path, columns, expected):
    for content in ([ROW], pandas.DataFrame([ROW]).to_csv()):
        assert said(read(tmp_path, content, columns)) == [expected]


def test_named_columns_overrule_a_layout_and_leave_the_rest(tmp_path):
    facts = json.loads((INPUTS / "facts_ground_truth.json").read_text())
    (row, _) = read(tmp_path, facts, "target=target_new,at_subject=subject").questions
    assert (row.target, row.versus, row.places) == (("Paris",), (), {"subject": "The Colosseum"})
    (row,) = read(tmp_path, "prompt,n\nover 97 is,97\n", "greater_than=n").questions
    assert (row.target, len(row.versus)) == (("98", "99"), 98)


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ([ROW], None, "It has no prompt.*sentence, good, ids.*columns="),
        ("My title\nsentence,good\na,b\n", None, "It has no prompt.*sentence, good.*columns="),
        ([ROW], "prompt=sentense", "Did you mean sentence"),
        ([ROW], "prompt={sentence} {meta data.town}", "No row has 'meta data.town'"),
        ("sentence,good\na,b\n", "prompt=sentense", "Did you mean sentence"),
        ([ROW], "promt=sentence", "Did you mean prompt"),
        ([ROW], "sentence", "must be like"),
        ([ROW], {"prompt": 3}, "must be like"),
        ([ROW], "target=good,target_id=ids", "twice"),
        ([ROW], "prompt=" + "a." * 2000, "over 300"),
        ([{"prompt": "a", "choices": ["x", "y"], "answer": 1}], None, r"choices\[answer\]"),
        ("clean,correct_idx\nIt rose from $41 to $,41\n", None, "greater_than=correct_idx"),
        (",sentence,n\n0,a,0\n", None, "among sentence, n"),
        ("clean,a_idx,corrupted_a_idx,b_idx,corrupted_b_idx\nx,1,2,3,4\n", None, "No column is"),
    ],
)
def test_what_is_in_doubt_stops_with_the_way_on(tmp_path, content, columns, message):
    with pytest.raises(PathsumError, match=message):
        read(tmp_path, content, columns)


def test_positions_keep_the_order_of_their_columns(tmp_path):
    _, row = read(tmp_path, "prompt,at_a,at_b\nx,,1\ny,1,1\n").questions
    assert list(row.places) == ["a", "b"]


def test_a_digest_changes_with_the_reading_and_with_nothing_else(gpt2, tmp_path):
    def digest(content, columns=None, multi_token=None):
        file = saved(tmp_path, content)
        return read_many(
            gpt2._loaded, file, Question(columns=columns, multi_token=multi_token)
        ).digest

    sides = {"target_true": {"str": "Italy"}, "target_new": {"str": "Peru"}}
    # These are the digests that runs already stored have.
    assert digest([{"requested_rewrite": FACT | sides}]) == "e395d90180755a96"
    assert digest("clean,corrupted,label\nfrom 1732 to 17,x,32\n") == "e6a78797091f3d80"
    table = "prompt,target,versus,other,at_x\na, b, c, d,1\n,e,f,g,\n"
    assert digest(table) == digest(table, "target=target") == "a7623130499500a4"
    others = [
        digest(table, "target=other"),
        digest(table, None, "first"),
        digest(table, None, "whole"),
    ]
    assert len({digest(table), *others}) == 4
