"""Neurons, features and the logit lens over many prompts, against one prompt at a time."""

from collections import defaultdict

import pytest

import pathsum
from pathsum import PathsumError

from autoencoders import fitted
from enumeration import assert_same

PROMPTS = [[3, 17, 5, 11], [3, 4, 8, 2], [3, 20, 1]]
ROWS = [{"prompt": ids, "contrast": [3, 9, *ids[2:]]} for ids in PROMPTS]


def means_of(splits):
    means = defaultdict(float)
    for split, ids in zip(splits, PROMPTS, strict=True):
        for row in split:
            name, _, position = row.name.partition("@")
            named = {"0": "0", "1": "changed" if split.contrast else None}.get(position)
            at = f"@{named or int(position) - len(ids)}" if position else ""
            means[name + at] += row.value / len(PROMPTS)
    return means


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize(
    ("by", "asked"),
    [
        ("neuron", {"target": 7}),
        ("neuron", {"target": 7, "mlp": "source"}),
        ("feature", {"target": 7}),
        ("feature,position", {"target": 7}),
        ("feature", {"target": "M1N3"}),
        ("head", {"target": "L0F2"}),
        ("head", {"target": 7, "layer": 1}),
    ],
)
def test_a_run_gives_the_mean_of_each_prompts_split(tiny_model, by, asked, pairs):
    model = tiny_model("gpt2")
    if "feature" in by or asked["target"] == "L0F2":
        coder = fitted(model, "M0", poorly="feature" in by)
        if by == "head":  # What feeds a feature is found from its gradient, where it is active.
            coder.threshold[2] += 5
            coder.mean -= 5 * coder.down[2]
        asked = asked | {"dictionary": model.dictionary(coder, "M0", labels=list("abcdefg"))}
    means = model.run(ROWS, by=by, pairs=pairs, **asked)
    splits = [
        model.expand(row["prompt"], contrast=row["contrast"] if pairs else None, **asked).split(by)
        for row in ROWS
    ]
    found = {row.name.removesuffix(".only"): row.value for row in means if row.question == "split"}
    assert_same(found, means_of(splits))
    assert (means.total, means.rest) == pytest.approx(
        [sum(getattr(split, key) for split in splits) / 3 for key in ("total", "rest")], abs=1e-9
    )
    if "feature" in by:
        errors = [split.dictionaries[0]["error"] for split in splits]
        assert means["L0error > ..."].value == pytest.approx(sum(errors) / 3)
        labels = {row.name[3]: row.label for row in means if row.name.startswith("L0F")}
        assert labels
        assert labels.items() <= dict(zip("0123456", "abcdefg", strict=True)).items()
        assert any("badly" in note for note in means.notes)


def test_a_stored_run_knows_its_dictionary_its_layer_and_its_neuron(tiny_model, tmp_path):
    model, output = tiny_model("gpt2"), tmp_path / "run.csv"
    coder, hook = fitted(model, "M0"), "blocks.0.hook_mlp_out"
    asked = {"by": "feature", "target": 7, "output": output}
    first = model.run(PROMPTS, dictionary=coder.save(tmp_path / "a", hook), **asked)
    again = model.run(PROMPTS, dictionary=coder.save(tmp_path / "b", hook), **asked)
    assert [row.value for row in again] == pytest.approx([row.value for row in first])
    assert pathsum.open_run(output).total == pytest.approx(first.total)
    others = [
        {"dictionary": tmp_path / "a", "layer": 1},
        {"dictionary": tmp_path / "a", "target": "M1N3"},
    ]
    coder.down[3, 4] += 1
    for other in [*others, {"dictionary": coder.save(tmp_path / "c", hook)}]:
        with pytest.raises(PathsumError, match=r"run\.csv"):
            model.run(PROMPTS, **asked | other)
    with pytest.raises(PathsumError, match="its own methods"):
        model.run(PROMPTS, dictionary=model.dictionary(coder, "M0"), **asked)
    with pytest.raises(PathsumError, match="neuron alone"):
        model.run(PROMPTS, by="neuron,position")


@pytest.mark.parametrize("by", ["head", "through", "path", "feature", "feature,position", "source"])
def test_a_stored_row_is_of_the_same_head_or_feature_as_a_fresh_one(tiny_model, tmp_path, by):
    model = tiny_model("gpt2")
    folder = fitted(model, "M0", poorly=True).save(tmp_path / "a", "blocks.0.hook_mlp_out")
    asked = {"by": by, "sums": ["L0F1 > ..."], "top": 30, "output": tmp_path / "run.csv"}
    dictionary = model.dictionary(folder, labels=list("abcdefg"))
    fresh, stored = (model.run(PROMPTS, dictionary=dictionary, **asked) for _ in range(2))
    assert stored.to_dict() == fresh.to_dict()
    assert [row._unit for row in stored] == [row._unit for row in fresh]
    assert fresh["L0F1 > ..."].label == "b"
    assert any(row.label for row in fresh if row.question == "top")
    assert any(row._unit for row in fresh) == (by in ("head", "through"))
