"""What a result prints: the answer first, no paragraph twice, and digits that show its values."""

import pickle
import re

import pytest
import torch

import pathsum
from pathsum.draw.blocks import Between, TextTable, as_html, as_text
from pathsum.text import signed

import tiny

AIM = {"target": 7, "versus": 2}
LONG = [1 + (7 * n) % 10 for n in range(40)]


@pytest.fixture(scope="module")
def model():
    random = torch.Generator().manual_seed(0)
    embed, unembed, ov, qk = (
        torch.randn(shape, generator=random).tolist()
        for shape in ((11, 4), (4, 11), (4, 4), (4, 4))
    )
    return pathsum.from_matrices(
        embed, unembed, [[{"ov": ov, "qk": qk}]], tokens=list("abcdefghijk")
    )


def listed(result):
    return set(map(int, re.findall(r'(\d+):"', repr(result).partition("(the JSON has all):")[2])))


def test_a_long_prompt_comes_after_the_answer_and_keeps_what_it_mentions(model):
    contrast = [*LONG[:20], 0, *LONG[21:]]
    found = model.patch(LONG, "L0H0@10", "input@-12", contrast=contrast, metric=lambda z: z[7])
    assert "Target:" in repr(found).splitlines()[0]
    assert {0, 10, 20, 28, 39} <= listed(found)
    assert listed(found).isdisjoint({5, 15, 24})
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)
    assert len(found.tokens) == 40
    named = model.patch([{"prompt": LONG, "at_noun": "5..15"}], "input@noun", **AIM)
    assert listed(named) & {5, 10, 15} == {5, 15}
    split = model.expand(LONG, **AIM).split("token", top=4)
    assert {row.position for row in split} <= listed(split) < set(range(40))


def test_a_short_prompt_is_listed_whole_and_first(model):
    text = repr(model.expand(LONG[:32], **AIM).split("head"))
    assert re.findall(r'(\d+):"', text.partition("After")[0]) == list(map(str, range(32)))


def test_an_answer_token_by_token_has_its_setting_and_notes_once(shell, folder_of):
    prompts = "1 2 3", "--contrast", "1 4 3"
    text = shell.text("explain", folder_of("gpt2"), *prompts, "--answer", "5 6 7", "--top", 2)
    counts = [text.count(words) for words in ("Contrast:", "Values are exact", "Target:")]
    assert counts == [1, 1, 3]


def test_the_columns_of_a_patch_are_its_attributes(tiny_model):
    found = tiny_model("gpt2").patch(tiny.IDS, "L0H1", **AIM)
    header, _, line = repr(found).partition("zeros\n")[2].splitlines()[:3]
    columns, row = re.split(r"\s\s+", header), found[0]
    assert columns[1:] == ["measured change", "frozen (exact)", "direct (exact)", "target after"]
    values = [row.value, row.frozen, row.direct, row.after]
    assert list(map(float, line.split()[1:])) == pytest.approx(values, abs=5e-4)


@pytest.mark.parametrize(
    ("largest", "texts"),
    [
        (3.3624, ["+3.362", "-0.336"]),
        (0.0123, ["+0.012", "-0.001"]),
        (0.00123, ["+0.00123", "-0.00012"]),
        (1.23e-8, ["+1.23e-08", "-1.23e-09"]),
        (0.0, ["+0.000", "+0.000"]),
    ],
)
def test_a_table_has_the_digits_of_its_largest_value(largest, texts):
    small = -largest / 10
    table = TextTable(["value", "interval"], [[small, Between(small, largest)]], [[largest]])
    for shown in (as_text([table]), as_html([table])):
        assert [shown.count(text) for text in texts] == ([4, 4] if not largest else [2, 2])
    assert [signed(largest), signed(small, largest)] == texts


def test_an_unlikely_probability_never_reads_as_zero(tiny_model):
    model = tiny_model("gpt2")
    vector = 200 * model.expand(tiny.IDS, 7).covector("R2@-1")
    asked = {"target": 7, "metric": "prob", "ablation": "add", "vector": -vector}
    patched = model.patch(tiny.IDS, "R2@-1", **asked)
    assert 0 < patched[0].after < 5e-4 < 0.01 < patched.total
    after = next(line for line in repr(patched).splitlines() if line.startswith("R2")).split()[-1]
    assert float(after) == pytest.approx(patched[0].after, rel=0.01)
    edited = model.expand(tiny.IDS, edit="R2@-1", **asked).explain(2)
    assert f"It is {after} with the edit" in " ".join(repr(edited).split())
