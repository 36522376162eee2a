"""Many prompts: their means, their stored rows, resuming, and clusters."""

import errno
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import pandas
import polars
import pytest
import torch
from test_hub import hub  # noqa: F401

import pathsum
from pathsum import PathsumError
from pathsum.many.means import interval_of
from pathsum.model.cases import VIEWS
from pathsum.model.loading import Loaded

import tiny
from enumeration import assert_same, values_of

# The stored format fixes how many prompts a stopped run keeps in each file.
CHUNK = 64


def prompts(count):
    choose = random.Random(0)
    lengths = [choose.choice([3, 9]) for _ in range(count)]
    return [
        {"prompt": choose.choices(range(tiny.VOCAB), k=n), "target": 7, "versus": 2}
        for n in lengths
    ]


@pytest.mark.parametrize(
    ("name", "view"), [*((n, "carry") for n in tiny.SMALL), *(("gpt2", v) for v in VIEWS[1:])]
)
def test_batched_results_equal_single_ones_in_any_order(tiny_model, name, view):
    model, rows = tiny_model(name), prompts(5)
    alone = [model.expand(row["prompt"], 7, 2, mlp=view) for row in rows]
    for by, order in (("head", rows), ("order", rows[::-1])):
        splits = [values_of(paths.split(by)) for paths in alone]
        result = model.run(order, by=by, mlp=view)
        assert_same(
            values_of(result), {key: statistics.mean(s[key] for s in splits) for key in splits[0]}
        )
        assert (result.prompts, result.total) == (
            5,
            pytest.approx(statistics.mean(p.total for p in alone)),
        )
        assert abs(result.error) + abs(result.rest) < 1e-9


def test_intervals_are_students(tiny_model):
    for freedom, t in {1: 12.706, 2: 4.303, 5: 2.571, 30: 2.042, 10**5: 1.96}.items():
        values = torch.arange(freedom + 1.0, dtype=torch.float64)
        low, high = interval_of(values, range(len(values)))
        assert (high - low) / 2 / float(values.std()) * len(values) ** 0.5 == pytest.approx(
            t, abs=1e-3
        )
    result = tiny_model("gpt2").run(prompts(6))
    half = 2.571 * statistics.stdev(row["total"] for row in result.totals) / 6**0.5
    assert result.interval == pytest.approx([result.total - half, result.total + half], abs=1e-3)


def test_paths_are_aligned_by_name_or_from_the_end(tiny_model):
    model = tiny_model("gpt2")
    rows = [
        {"prompt": [1, 7, 4, 5], "target": 7, "at_x": 2},
        {"prompt": [1, 6, 6, 4, 7, 5], "target": 7, "at_x": "4"},
    ]
    rows[1]["at_x"] = -3
    result = model.run(rows, by="token", sums=["input@x > ...", "input@target > ..."], top=500)
    tokens = [model.expand(row["prompt"], 7).split("token") for row in rows]
    for name, first, second in (("x", 2, 3), ("target", 1, 4)):
        mean = (tokens[0][first].value + tokens[1][second].value) / 2
        assert (
            result[f"input@{name}"].value,
            result[f"input@{name} > ..."].value,
        ) == pytest.approx((mean, mean))
    assert result["input@x > L1H0@-1"].prompts == 2
    assert result["input@-5 > L1H0@-1"].prompts == 1


def refusing(monkeypatch, is_refused):
    embed = Loaded.embed

    def checked(model, ids):
        if is_refused(ids):
            raise PathsumError("It is refused.")
        return embed(model, ids)

    monkeypatch.setattr(Loaded, "embed", checked)


@pytest.mark.parametrize("ask", ["run", "graph", "patch"])
def test_a_batch_that_is_too_large_is_done_in_parts(tiny_model, monkeypatch, ask):
    ask, rows = getattr(tiny_model("gpt2"), ask), prompts(9)
    whole = ask(rows)
    refusing(monkeypatch, lambda batch: len(batch) > 2)
    parts = ask(rows)
    assert_same(values_of(parts), values_of(whole))
    assert (parts.prompts, parts.skipped) == (9, [])


def test_a_row_that_is_refused_alone_is_skipped_or_stops_an_experiment(tiny_model, monkeypatch):
    model, rows = tiny_model("gpt2"), prompts(9)
    refusing(monkeypatch, lambda batch: tuple(rows[4]["prompt"]) in batch)
    for ask in (model.run, model.graph):
        result = ask(rows)
        assert_same(values_of(result), values_of(ask(rows[:4] + rows[5:])))
        assert result.skipped == [{"line": 5, "cause": "It is refused."}]
    with pytest.raises(PathsumError, match="It is refused"):
        model.patch(rows)


def test_a_bad_row_is_skipped_with_its_line(shell, gpt2, tmp_path):
    (tmp_path / "a.csv").write_text(
        "prompt,target\nI met,Mary\nI met,#99999\n" + "a " * 2000 + ",b\nI saw,John\n"
    )
    answer = shell.json("run gpt2", tmp_path / "a.csv")
    assert (answer["prompts"], answer["first"]["target"]) == (2, '" Mary"')
    assert [(skip["line"], "token" in skip["cause"]) for skip in answer["skipped"]] == [
        (3, True),
        (4, True),
    ]
    assert "Skipped line 3" in shell.text("run gpt2", tmp_path / "a.csv")
    assert "cannot be read" in shell.error("circuit gpt2", tmp_path / "b.csv")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_stored_rows_open_in_pandas_and_polars_and_are_not_redone(
    tiny_model, tmp_path, prompts_run, suffix
):
    model, file, rows = (
        tiny_model("gpt2"),
        tmp_path / f"out.{suffix}",
        [*prompts(4), {"prompt": [99]}],
    )
    result = model.run(rows, output=file)
    frame = getattr(pandas, f"read_{suffix}")(file)
    assert getattr(polars, f"read_{suffix}")(file).columns == list(frame.columns)
    assert (set(frame.format), json.loads(frame.options[0])["by"]) == ({2}, ["head"])
    assert_same(
        frame[frame.question == "split"].groupby("name").value.mean().to_dict(), values_of(result)
    )
    prompts_run.clear()
    again = model.run(rows, output=file)
    assert not prompts_run
    assert_same(values_of(again), values_of(result))
    assert again.skipped == result.skipped != []
    for changes, message in (
        ({"by": "token"}, r"other options \(by\)"),
        ({"prompts": rows[1:]}, "prompts"),
    ):
        with pytest.raises(PathsumError, match=message):
            model.run(**{"prompts": rows} | changes, output=file)
    file.write_text("my own notes")
    with pytest.raises(PathsumError, match="not a run"):
        model.run(rows, output=file)
    assert (file.read_text(), list(tmp_path.iterdir())) == ("my own notes", [file])


def test_text_stays_text_in_a_spreadsheet(gpt2, tmp_path):
    gpt2.run(["=1+1", "@cmd"], output=tmp_path / "out.csv")
    assert set(pandas.read_csv(tmp_path / "out.csv").prompt) == {"'=1+1", "'@cmd"}
    assert gpt2.run(["=1+1", "@cmd"], output=tmp_path / "out.csv").first["prompt"] == "=1+1"


@pytest.mark.parametrize("failing", [2, 4, 6])
@pytest.mark.parametrize(
    "fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]
)
def test_a_stopped_run_resumes_with_no_row_lost_or_doubled(
    tiny_model, tmp_path, monkeypatch, prompts_run, fault, failing
):
    model, rows, file = tiny_model("gpt2"), prompts(3 * CHUNK + 8), tmp_path / "out.csv"
    model.run(rows, output=tmp_path / "whole.csv")
    writes = iter(range(1, 99))

    def fsync(descriptor):
        if next(writes) == failing:
            raise fault

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises((KeyboardInterrupt, PathsumError)):
        model.run(rows, output=file)
    if failing > 2:  # Before that, no chunk was stored.
        with pytest.raises(PathsumError, match="other options"):
            model.run(rows, by="order", output=file)
    prompts_run.clear()
    model.run(rows, output=file)
    left = rows[(failing - 2) * CHUNK :]
    assert sorted(map(list, prompts_run)) == sorted(row["prompt"] for row in left)
    assert file.read_bytes() == (tmp_path / "whole.csv").read_bytes()


def test_revisions_are_run_in_turn(hub, tmp_path):  # noqa: F811
    result = pathsum.load("me/tiny").run(prompts(3), sums="... > L1H0", revisions=["main", "step1"])
    alone = [
        pathsum.load("me/tiny", revision=name).run(prompts(3), sums="... > L1H0")
        for name in result.revisions
    ]
    assert [(one.revision, float(one)) for one in result.results] == [
        (one.revision, float(one)) for one in alone
    ]
    assert "step1" in str(result)
    assert len(result.figure().axes[0].lines[0].get_ydata()) == 2


def started(stack, *arguments):
    process = subprocess.Popen([sys.executable, "-m", *arguments])
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_killed_run_resumes_on_a_cluster_that_then_loses_a_worker(shell, folder_of, tmp_path):
    from distributed import Client

    (tmp_path / "in.json").write_text(json.dumps(prompts(640)))
    words = [
        "run",
        str(folder_of("gpt2")),
        str(tmp_path / "in.json"),
        "--by",
        "source",
        "--dtype",
        "float64",
    ]
    out, address = tmp_path / "out.parquet", tmp_path / "scheduler.json"
    local = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        address,
    ]

    def chunks():
        return len(list(tmp_path.glob("out.parquet.partial/[0-9]*.json")))

    with ExitStack() as stack:
        started(stack, "distributed.cli.dask_scheduler", "--port", "0", *local)
        single = started(stack, "pathsum", *words, "-o", out)
        wait_until(chunks)
        single.send_signal(signal.SIGKILL)
        single.wait()
        done = chunks()
        workers = [
            started(stack, "distributed.cli.dask_worker", "--no-nanny", "--nthreads", "1", *local)
            for _ in "12"
        ]
        with Client(scheduler_file=str(address), timeout=60) as client:
            client.wait_for_workers(2, timeout=90)
            spread = started(
                stack, "pathsum", *words, "-o", out, "--scheduler", client.scheduler.address
            )
        wait_until(lambda: chunks() >= done + 2)
        workers[0].kill()
        assert not out.exists()
        assert spread.wait(120) == 0
    shell.json(*words, "-o", tmp_path / "alone.parquet")
    pandas.testing.assert_frame_equal(
        pandas.read_parquet(out), pandas.read_parquet(tmp_path / "alone.parquet")
    )


def test_a_missing_extra_gives_its_install_command(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(PathsumError, match=r'pip install "\.\[parquet\]"'):
        tiny_model("gpt2").run(prompts(1), output=tmp_path / "out.parquet")


def test_a_direction_is_read_in_every_row_whatever_target_that_has(tiny_model):
    model, direction = tiny_model("gpt2"), torch.linspace(-1, 1, 12)
    rows = [{"prompt": tiny.IDS}, {"prompt": tiny.CONTRAST, "target": 7}]
    alone = [model.expand(ids, direction, layer=1) for ids in (tiny.IDS, tiny.CONTRAST)]
    mean = model.run(rows, target=direction, layer=1).total
    assert mean == pytest.approx(sum(paths.total for paths in alone) / 2)
