"""Many pairs of prompts at once."""

import random
import statistics
from collections import defaultdict

import numpy as np
import pytest

from pathsum import PathsumError
from pathsum.many.store import Store

import tiny
from enumeration import assert_same, values_of

# Lengths are mixed, and so are the first changed positions among prompts of one length.
SHAPES = [(3, [1]), (7, [5]), (7, [0, 6]), (3, [2]), (7, [2, 5])]


def pairs():
    choose, rows = random.Random(0), []
    for length, changed in SHAPES:
        prompt = choose.choices(range(8, tiny.VOCAB), k=length)
        contrast = [token - 5 * (j in changed) for j, token in enumerate(prompt)]
        sides = {"target": 7 + len(rows), "versus": len(rows)}
        rows.append({"prompt": prompt, "contrast": contrast, **sides})
    return rows


def mean_of(tables):
    mean = defaultdict(float)
    for table in tables:
        for name, value in table.items():
            mean[name] += value / len(tables)
    return mean


def assert_is_mean(result, alone, by):
    assert_same(values_of(result), mean_of([values_of(paths.split(by)) for paths in alone]))
    assert result.prompts == len(alone)
    assert result.total == pytest.approx(statistics.mean(paths.total for paths in alone), abs=1e-9)
    ends = zip(*(paths.ends for paths in alone), strict=True)
    assert result.ends == pytest.approx(list(map(statistics.mean, ends)), abs=1e-9)
    assert result.constant == 0
    assert abs(result.error) < 1e-9


@pytest.mark.parametrize(
    ("name", "view"),
    [
        *((name, "carry") for name in tiny.VARIED),
        ("gpt2", "source"),
        ("gpt_oss", "step"),
    ],
)
def test_batched_pairs_equal_the_mean_of_single_ones_in_any_order(tiny_model, name, view):
    model, rows = tiny_model(name), pairs()
    alone = [model.expand(**row, mlp=view) for row in rows]
    for by, order in (("head", rows), ("through,port", rows[::-1])):
        assert_is_mean(model.run(order, pairs=True, by=by, mlp=view), alone, by)


@pytest.mark.parametrize("metric", ["logprob", "prob", "kl"])
def test_batched_pairs_take_any_metric(tiny_model, metric):
    model, rows = tiny_model("gemma2"), pairs()
    if metric == "kl":
        rows = [{key: row[key] for key in ("prompt", "contrast")} for row in rows]
    alone = [model.expand(**row, metric=metric) for row in rows]
    assert_is_mean(model.run(rows, pairs=True, by="port", metric=metric), alone, "port")


@pytest.mark.parametrize("where", [1, "1..2", "all"])
def test_a_blank_applies_to_every_prompt(tiny_model, where):
    model = tiny_model("gpt2")
    rows = [{key: row[key] for key in ("prompt", "target", "versus")} for row in pairs()]
    alone = [model.expand(**row, blank=where) for row in rows]
    assert_is_mean(model.run(rows, blank=where, by="head,port"), alone, "head,port")


def test_a_contrast_column_can_be_set_aside(tiny_model):
    model, rows = tiny_model("gpt2"), pairs()
    frozen = [
        model.expand(row["prompt"], row["target"], row["versus"]).split("head") for row in rows
    ]
    assert_same(values_of(model.run(rows, pairs=False)), mean_of(list(map(values_of, frozen))))


def test_the_changed_tokens_are_a_named_position(tiny_model):
    model, rows = tiny_model("gpt2"), pairs()
    family = "input@{} > ... > head:QK"
    result = model.run(rows, pairs=True, sums=[family.format("changed")])
    alone = [float(model.expand(**row).sum(family.format("0..-1"))) for row in rows]
    assert all(alone)
    assert result[family.format("changed")].value == pytest.approx(statistics.mean(alone), abs=1e-9)


def test_paths_are_aligned_on_the_changed_token(tiny_model):
    model, rows = tiny_model("gpt2"), pairs()[:2]
    path = "input@{} > L1H0:K@-1"
    found = model.run(rows, pairs=True, top=500)[path.format("changed")]
    alone = [
        float(model.expand(**row).sum(path.format(position)))
        for row, position in zip(rows, (1, 5), strict=True)
    ]
    assert all(alone)
    assert (found.value, found.prompts) == (pytest.approx(statistics.mean(alone), abs=1e-9), 2)


def test_a_row_that_is_not_a_pair_is_skipped_with_its_line(tiny_model):
    model, (first, last, *_) = tiny_model("gpt2"), pairs()
    lone = {"prompt": [1, 2, 3], "target": 7}
    rows = [first, lone, lone | {"contrast": [1, 400]}, lone | {"contrast": [1, 2, 3]}, last]
    result = model.run(rows, pairs=True, by="port")
    assert [skip["line"] for skip in result.skipped] == [2, 3, 4]
    assert len({skip["cause"] for skip in result.skipped}) == 3
    assert_is_mean(result, [model.expand(**row) for row in (first, last)], "port")


@pytest.mark.parametrize("view", ["carry", "source"])
def test_a_batch_splits_by_each_prompts_own_changed_tokens(tiny_model, view):
    model, rows = tiny_model("gpt2"), [row for row in pairs() if len(row["prompt"]) == 7]
    question = {"pairs": True, "by": "token", "top": 3, "mlp": view}
    together, alone = model.run(rows, **question), [model.run([row], **question) for row in rows]
    for kind in ("split", "top"):
        sums = defaultdict(float)
        for row in (row for result in alone for row in result if row.question == kind):
            sums[row.name.removesuffix(".only")] += row.get("when_listed", row.value)
        found = [row for row in together if row.question == kind]
        values = [r.when_listed * r.prompts if kind == "top" else r.value * 3 for r in found]
        names = [row.name.removesuffix(".only") for row in found]
        assert_same(dict(zip(names, values, strict=True)), sums)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_stored_run_of_pairs_reopens_and_is_refused_under_other_options(
    tiny_model, tmp_path, prompts_run, suffix
):
    model, rows = tiny_model("gpt2"), pairs()[:2]
    options = {"pairs": True, "by": "port", "metric": "prob", "output": tmp_path / f"out{suffix}"}
    first = model.run(rows, **options)
    assert_is_mean(first, [model.expand(**row, metric="prob") for row in rows], "port")
    assert first.contrast == " ".join(map(str, rows[0]["contrast"]))
    prompts_run.clear()
    again = model.run(rows, **options)
    assert not prompts_run
    assert (again.to_dict(), str(again)) == (first.to_dict(), str(first))
    for other, named in (
        ({"metric": "logprob"}, "metric"),
        ({"contrast": [1, 2, 3]}, "contrast"),
        ({"pairs": False, "blank": 1}, "blank"),
        ({"by": "head"}, "by"),
    ):
        with pytest.raises(PathsumError, match=f"other options .*{named}"):
            model.run(rows, **options | other)
    with pytest.raises(PathsumError, match=r"other options \(prompts"):
        model.run([rows[0], rows[1] | {"contrast": [1] * 7}], **options)


def test_a_stopped_run_of_pairs_resumes(tiny_model, tmp_path, monkeypatch):
    model, rows, file = tiny_model("gpt2"), pairs() * 14, tmp_path / "out.csv"
    whole, save = model.run(rows, pairs=True, output=tmp_path / "whole.csv"), Store.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Store, "save", save_and_stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model.run(rows, pairs=True, output=file)
    assert model.run(rows, pairs=True, output=file).to_dict() == whole.to_dict()


def test_numpy_numbers_are_positions_and_can_be_stored(tiny_model, tmp_path):
    model, options = tiny_model("gpt2"), {"blank": np.array([1, 2]), "at": np.int64(2)}
    stored = model.run([tiny.IDS], output=tmp_path / "run.csv", **options)
    assert stored.total == pytest.approx(model.expand(tiny.IDS, blank="1..2", at=2).total) != 0
