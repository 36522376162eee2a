"""Files of prompts, as people and spreadsheets save them."""

import json

import pandas
import pytest

from pathsum import PathsumError
from pathsum.many.prompts import ReadingRules, hard_to_see, read_prompts

CLEAN = 'prompt,target,versus\n"Zoë met Mary, and then", Mary, John\n"Say ""hi""\nto", Tom, Dan\n'
EXPECTED = [
    ("Zoë met Mary, and then", (" Mary",), (" John",)),
    ('Say "hi"\nto', (" Tom",), (" Dan",)),
]
RECORDS = [{"prompt": p, "target": t[0], "versus": v[0]} for p, t, v in EXPECTED]
VARIANTS = {
    "clean.csv": CLEAN.encode(),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16be.csv": CLEAN.encode("utf-16-be"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "windows.CSV": CLEAN.replace("\n", "\r\n").encode(),
    "semicolons.csv": (
        "sep=;\n" + CLEAN.replace(",", ";").replace("Mary; and", "Mary, and")
    ).encode(),
    "tabs.txt": CLEAN.replace(",", "\t").replace("Mary\t and", "Mary, and").encode("utf-16"),
    "headers.csv": CLEAN.replace("prompt,target,versus", " Prompt , TARGET,Versus,").encode(),
    "title.csv": ("My prompts,,\n\n" + CLEAN.replace("John\n", "John\n,,\n\n")).encode(),
    "fenced.csv": f"```csv\n{CLEAN}```\n".encode(),
    "list.json": json.dumps(RECORDS).encode("utf-8-sig"),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode(),
    "columns.json": json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]}).encode(),
    "wrapped.json": json.dumps({"name": "mine", "data": RECORDS}).encode(),
    "pandas.json": pandas.DataFrame(RECORDS).to_json().encode(),
    "split.json": pandas.DataFrame(RECORDS).to_json(orient="split").encode(),
    "lines.json": "\n".join(map(json.dumps, RECORDS)).encode(),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(tmp_path / name, ReadingRules())


def said(prompts):
    return [(example.prompt, example.target, example.versus) for example in prompts.questions]


@pytest.mark.parametrize("name", VARIANTS)
def test_every_way_of_saving_gives_the_clean_files_prompts(tmp_path, name):
    prompts = read(tmp_path, name, VARIANTS[name])
    assert (said(prompts), prompts.skipped) == (EXPECTED, [])


def test_the_padding_of_a_word_is_dropped_but_an_indent_is_kept(tmp_path):
    rows = 'a,b \na,  b\na,\xa0b\n"a\n",    b\na, . \n'
    prompts = read(tmp_path, "a.csv", "prompt,target\n" + rows)
    assert [row.target[0] for row in prompts.questions] == ["b", " b", " b", "    b", " . "]


def test_plain_text_is_a_prompt_a_line(tmp_path):
    prompts = read(tmp_path, "a.txt", 'One, two\r\n\r\n"Three\r\n')
    assert [(example.line, example.prompt) for example in prompts.questions] == [
        (1, "One, two"),
        (3, '"Three'),
    ]


def test_the_layouts_of_other_tools(tmp_path):
    (mib,) = read(
        tmp_path, "a.csv", ",clean,corrupted,correct_idx,incorrect_idx\n0,a b,a c,5335,1757.0\n"
    ).questions
    assert (mib.prompt, mib.contrast, mib.target, mib.versus) == ("a b", "a c", (5335,), (1757,))
    (year,) = read(tmp_path, "a.csv", "clean,corrupted,label\nfrom 1732 to 17,x,32\n").questions
    assert (year.target[0], year.versus[-1], len(year.target)) == ("33", "32", 67)
    assert said(read(tmp_path, "a.csv", "clean,label\nThe keys,389\n")) == [
        ("The keys", (389,), ())
    ]
    record = {"clean": "a", "corrupt": "b", "answers": [" x", " y"], "wrong_answers": [" z"]}
    (auto,) = read(
        tmp_path, "a.json", json.dumps({"seq_labels": [], "prompts": [record]})
    ).questions
    assert (auto.contrast, auto.target, auto.versus) == ("b", (" x", " y"), (" z",))
    fact = {
        "prompt": "{} is in",
        "subject": "Rome",
        "target_true": {"str": "Italy"},
        "target_new": {"str": "Peru"},
    }
    facts = read(tmp_path, "a.json", json.dumps([{"requested_rewrite": fact}]))
    assert said(facts) == [("Rome is in", ("Italy",), ("Peru",))]


def test_a_bad_row_is_reported_with_its_line_and_costs_no_other(tmp_path):
    prompts = read(tmp_path, "a.csv", 'prompt,target\na,b\n"open,b\nc,d\ne,f,g\n,h\n"i",j\n')
    assert [example.prompt for example in prompts.questions] == ["a", "c", "i"]
    assert [(line, cause.split()[1]) for line, cause in prompts.skipped] == [
        (3, "quotes"),
        (5, "has"),
        (6, "has"),
    ]
    prompts = read(tmp_path, "a.jsonl", '{"prompt": "a"}\n{"prompt"\n7\n{"id": "b"}\n"c"\n')
    assert ([e.line for e in prompts.questions], [line for line, _ in prompts.skipped]) == (
        [1, 5],
        [2, 3, 4],
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,reply\na,b", "no column of prompts"),
        ("a.csv", "prompt,Prompt\na,b", "twice"),
        ("a.json", '[{"prompt": "a"', "not valid JSON"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, name, content, message):
    with pytest.raises(PathsumError, match=message):
        read(tmp_path, name, content)


def test_spaces_after_the_delimiters_are_not_text_if_the_header_has_them(tmp_path):
    prompts = read(tmp_path, "a.csv", 'id, prompt, target\n1, "a, b", c\n2, d, e\n')
    assert said(prompts) == [("a, b", ("c",), ()), ("d", ("e",), ())]


@pytest.mark.parametrize(
    ("prompt", "note"),
    [("a b ", "ends with a space"), ("a\xa0b", "no-break"), ("e\u0301", "accent")],
)
def test_what_is_hard_to_see_is_kept_and_noted(tmp_path, prompt, note):
    prompts = read(tmp_path, "a.txt", f"plain\n{prompt}\n")
    assert prompts.questions[1].prompt == prompt
    assert [note in text and "line 2" in text for text in hard_to_see(prompts.questions)] == [True]
