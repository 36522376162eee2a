"""A stored run is never old, partial or another model's, and opens with no model."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas
import pytest
from safetensors.torch import load_file, save_file
from test_hub import hub  # noqa: F401
from test_public import OPTIONS, PROMPTS, RELEASED, toy
from test_runs import CHUNK, prompts, wait_until
from tokenizers import Tokenizer, models

import pathsum
from pathsum import PathsumError
from pathsum.many import cluster
from pathsum.many.run_tables import as_text
from pathsum.many.store import Store

import tiny
from enumeration import assert_same, values_of


def stopped(monkeypatch, ask):
    """Stop a run after its first chunk."""
    save = Store.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Store, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            ask()


def scale(folder, name, factor=1.5):
    file = folder / "model.safetensors"
    tensors = load_file(file)
    tensors = {key: x * (factor if name in key else 1) for key, x in tensors.items()}
    file.unlink()
    save_file(tensors, file)


@pytest.fixture
def folder(folder_of, tmp_path):
    return shutil.copytree(folder_of("gpt2"), tmp_path / "model")


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


SUSPENDING = """
import os, signal
from pathsum import cli
from pathsum.many.store import Store

save = Store.save
Store.save = lambda *arguments: (save(*arguments), os.kill(os.getpid(), signal.SIGSTOP))
cli.main()
"""


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="Processes cannot be suspended here.")
def test_a_suspended_run_keeps_a_second_out_and_a_killed_one_does_not(shell, folder, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(prompts(70)))
    out = tmp_path / "z.csv"
    words = ["run", str(folder), str(tmp_path / "in.json"), "-o", str(out)]
    with subprocess.Popen([sys.executable, "-c", SUSPENDING, *words]) as first:
        try:
            wait_until((tmp_path / "z.csv.partial" / "0.json").exists)
            assert "Another run is writing" in shell.error(*words)
        finally:
            first.kill()
    assert shell.json(*words)["prompts"] == pandas.read_csv(out).line.nunique() == 70
    assert not (tmp_path / "z.csv.partial").exists()


def test_a_chunk_that_goes_missing_is_never_taken_as_empty(tiny_model, tmp_path, monkeypatch):
    model, file, finish = tiny_model("gpt2"), tmp_path / "out.csv", Store.finish
    with monkeypatch.context() as patch:
        patch.setattr(Store, "finish", lambda store, n: (store.folder.forget(1), finish(store, n)))
        with pytest.raises(PathsumError, match=r"Chunk 1 .* was deleted or changed"):
            model.run(prompts(CHUNK + 6), output=file)
    assert not file.exists()
    assert model.run(prompts(CHUNK + 6), output=file).prompts == CHUNK + 6


def test_a_run_deletes_and_replaces_only_its_own_files(tiny_model, tmp_path, monkeypatch):
    model, file, save = tiny_model("gpt2"), tmp_path / "out.csv", Store.save
    notes = tmp_path / "out.csv.partial" / "notes.txt"
    with monkeypatch.context() as patch:
        patch.setattr(Store, "save", lambda *chunk: file.write_text("mine") and save(*chunk))
        with pytest.raises(PathsumError, match="appeared"):
            model.run(prompts(2), output=file)
    file.rename(notes)
    assert model.run(prompts(2), output=file).prompts == 2
    assert [(f.name, f.read_text()) for f in notes.parent.iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize("change", ["attn.c_attn.weight", "mlp.c_fc.weight", "config"])
def test_a_changed_model_is_refused_whether_the_run_finished_or_stopped(
    folder, tmp_path, monkeypatch, change
):
    def run(name):
        return pathsum.load(folder).run(prompts(CHUNK + 1), output=tmp_path / name)

    run("finished.csv")
    stopped(monkeypatch, lambda: run("stopped.csv"))
    if change == "config":
        tiny.edit_config(folder, layer_norm_epsilon=0.1)
    else:
        scale(folder, change)
    for name in ("finished.csv", "stopped.csv"):
        part = "config" if change == "config" else "weights"
        with pytest.raises(PathsumError, match=rf"another model \(other {part}\)"):
            run(name)
    assert pathsum.open_run(tmp_path / "stopped.csv.partial").prompts == CHUNK


def test_a_change_in_the_middle_of_a_long_array_is_refused(tmp_path):
    ids = np.zeros(1010, int)
    toy().run([{"prompt": ids, "target": 0}], output=tmp_path / "out.csv")
    ids[500] = 1
    with pytest.raises(PathsumError, match=r"other options \(prompt"):
        toy().run([{"prompt": ids, "target": 0}], output=tmp_path / "out.csv")


def test_weights_that_change_during_a_run_are_not_stored(tmp_path, monkeypatch):
    model, save = toy(), Store.save
    query = model._loaded.weights.blocks[0].mixer.query.weight
    monkeypatch.setattr(Store, "save", lambda *chunk: (save(*chunk), query.add_(1)))
    with pytest.raises(PathsumError, match="changed while the run lasted"):
        model.run(PROMPTS * CHUNK, output=tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())


def test_a_revision_that_has_moved_is_refused(hub, tmp_path):  # noqa: F811
    def run():
        options = {"revisions": ["main", "step1"], "output": tmp_path / "out.csv"}
        return pathsum.load("me/tiny").run(prompts(2), **options)

    first = run()
    opened = pathsum.open_run(tmp_path / "out.csv")
    assert run().to_dict() == first.to_dict()
    assert [one.to_dict() for one in opened.results] == [one.to_dict() for one in first.results]
    (reference,) = tmp_path.glob("cache/*/refs/step1")
    reference.write_text(reference.with_name("main").read_text())
    with pytest.raises(PathsumError, match=f"step1 was commit {first.revision}, and is now"):
        run()


def test_a_revision_with_no_usable_prompt_costs_no_other(hub, tmp_path):  # noqa: F811
    scale(hub.repos["tiny", "step1"], "ln_f.weight", float("nan"))
    options = {"revisions": ["main", "step1"], "output": tmp_path / "out.csv"}
    result = pathsum.load("me/tiny").run(prompts(2), **options)
    assert (result.revisions, pathsum.open_run(tmp_path / "out.csv").prompts) == (["main"], 2)
    assert "step1 is left out" in result.notes[-1]
    assert "not finite" in result.notes[-1]


def test_workers_use_the_callers_model_and_pathsum_or_refuse(folder, monkeypatch):
    from distributed import Client

    def totals(model, **more):
        return model.run(prompts(3), **more).total, model.patch(prompts(3), "L0H0", **more).total

    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **local) as client:
        old = pathsum.load(folder)
        before = totals(old, client=client)
        scale(folder, "attn.c_attn.weight")
        new = pathsum.load(folder)
        assert totals(new, client=client) == totals(new) != before
        for ask in (old.run, old.patch):
            with pytest.raises(PathsumError, match=r"worker finds another model .*other weights"):
                ask(prompts(3), client=client)
        # The work is packed with one version, and the worker, which is in this process, has another.
        submit = client.submit

        def submit_to_another(*arguments, **options):
            monkeypatch.setattr(cluster, "VERSION", cluster.VERSION + "0")
            return submit(*arguments, **options)

        monkeypatch.setattr(client, "submit", submit_to_another)
        with pytest.raises(PathsumError, match="A worker has another pathsum"):
            new.run(prompts(3), client=client)


EDITS = {
    "cut at a prompt": lambda rows: rows[rows.line < 2],
    "cut within one": lambda rows: rows[:-2],
    "one row lost": lambda rows: rows.drop(index=1),
    "filtered": lambda rows: rows[rows.question == "split"],
    "doubled": lambda rows: pandas.concat([rows, rows]),
    "one column sorted": lambda rows: rows.assign(value=rows.value.sort_values().to_numpy()),
    "infinite": lambda rows: rows.assign(total=rows.total.mask(rows.index == 0, float("inf"))),
    "rounded": lambda rows: rows.round({"value": 2}),
}


def rewritten(file, edit, **how):
    if file.suffix == ".csv":
        edit(pandas.read_csv(file)).to_csv(file, **how)
    else:
        edit(pandas.read_parquet(file)).to_parquet(file)


@pytest.mark.parametrize("name", ["run-1.csv", "run-1.parquet", "new.csv", "new.parquet"])
@pytest.mark.parametrize("edit", EDITS)
def test_lost_doubled_or_changed_rows_are_noticed(released, name, edit):
    file = released / name
    toy().run(PROMPTS, **OPTIONS, output=file)
    rewritten(file, EDITS[edit])
    before = file.read_bytes()
    with pytest.raises(PathsumError, match="not as its run wrote it"):
        toy().run(PROMPTS, **OPTIONS, output=file)
    assert file.read_bytes() == before


def test_a_file_that_is_cut_anywhere_is_noticed(tmp_path):
    file = tmp_path / "out.csv"
    toy().run(PROMPTS[:2], output=file)
    whole = file.read_bytes().rstrip()
    for size in [*range(0, len(whole), 97), *range(len(whole) - 60, len(whole))]:
        file.write_bytes(whole[:size])
        with pytest.raises(PathsumError):
            pathsum.open_run(file)


@pytest.mark.parametrize("name", ["run-1.csv", "run-1.parquet", "new.csv", "new.parquet"])
@pytest.mark.parametrize("how", [{}, {"sep": ";", "decimal": ",", "float_format": "%.9g"}])
def test_a_sorted_file_gives_the_same_means(released, name, how):
    file = released / name
    first = toy().run(PROMPTS, **OPTIONS, output=file)
    rewritten(file, lambda rows: rows.sort_values("name").iloc[::-1, ::-1], **how)
    for again in (toy().run(PROMPTS, **OPTIONS, output=file), pathsum.open_run(file)):
        assert list(values_of(again)) == list(values_of(first))
        assert values_of(again) == pytest.approx(values_of(first), abs=1e-8)
        assert again.interval == pytest.approx(first.interval, abs=1e-7)
        assert (again.prompts, again.first, again.skipped) == (2, first.first, first.skipped)


@pytest.mark.parametrize("name", ["run-1.csv", "run-1.parquet", "stopped-1.csv"])
def test_format_1_says_what_was_not_checked_and_refuses_what_it_can(released, name):
    other = toy()
    other._loaded.weights.blocks[1].mixer.query.weight.mul_(3)
    assert other._loaded.fingerprint == toy()._loaded.fingerprint
    with pytest.raises(PathsumError, match=r"another model \(line 1 had the total \+0.612"):
        other.run(PROMPTS, **OPTIONS, output=released / name)
    for _ in range(2):
        notes = toy().run(PROMPTS, **OPTIONS, output=released / name).notes
        assert "the tokenizer could not be checked" in notes[-1]


def test_a_damaged_chunk_of_format_1_is_done_again(released):
    chunk = released / "stopped-1.csv.partial" / "0.json"
    chunk.write_text(chunk.read_text().replace("0.54746", "0.94746"))
    resumed = toy().run(PROMPTS, **OPTIONS, output=released / "stopped-1.csv")
    assert_same(values_of(resumed), values_of(toy().run(PROMPTS, **OPTIONS)))


@pytest.mark.parametrize(
    "text",
    ["\n=2+2", "\r\n=2+2", "\t=2+2", " \n +2", "\xa0-2", "\ufeff@a", "\x0b=1", "\uff1d2", "'tis"],
)
def test_what_could_be_a_formula_is_stored_as_text(text):
    assert as_text(text) == "'" + text


def test_text_comes_back_as_it_was(folder_of, tmp_path):
    texts = ["\n=2+2", " 'a", 'a, "b"\r\n;c = 1']
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?"))
    pathsum.load(folder_of("gpt2"), tokenizer).run(texts, output=tmp_path / "out.csv")
    assert list(pandas.read_csv(tmp_path / "out.csv").prompt.unique()) == ["'\n=2+2", *texts[1:]]
    assert pathsum.open_run(tmp_path / "out.csv").first["prompt"] == texts[0]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_run_opens_with_no_model_or_prompts(shell, folder, tmp_path, suffix):
    rows = [
        {"prompt": tiny.IDS, "contrast": tiny.CONTRAST},
        {"prompt": [1], "target": ["\udc80", 1.5]},
    ]
    file = tmp_path / f"out.{suffix}"
    made = pathsum.load(folder).run(rows, pairs=True, top=2, metric="prob", output=file)
    shutil.rmtree(folder)
    opened = shell.json("open", file)
    assert (opened.pop("finished"), opened.pop("options")["top"]) == (True, 2)
    apart = dict.fromkeys(["skipped", "notes"])
    assert opened | apart == made.to_dict() | apart
    assert [skip["line"] for skip in opened["skipped"]] == [2]
    assert made[0].name in shell.text("open", file, "--figure", tmp_path / "means.svg")
    assert (tmp_path / "means.svg").exists()


def test_an_unfinished_run_opens_only_as_that(shell, tiny_model, tmp_path, monkeypatch):
    model, file = tiny_model("gpt2"), tmp_path / "out.csv"
    stopped(monkeypatch, lambda: model.run(prompts(CHUNK + 6), output=file))
    assert "has not finished" in shell.error("open", file)
    assert shell.text("open", f"{file}.partial").startswith("This run has NOT finished")
    opened = pathsum.open_run(f"{file}.partial")
    assert not opened.finished
    assert_same(values_of(opened), values_of(model.run(prompts(CHUNK + 6)[:CHUNK])))


def test_what_is_not_a_run_is_refused(shell, released, monkeypatch):
    (released / "prompts.csv").write_text("prompt,target\na,b\n")
    (released / "cut.parquet").write_bytes((released / "run-1.parquet").read_bytes()[:-9])
    (released / "later.csv").write_bytes(
        (released / "run-1.csv").read_bytes().replace(b"\n1,", b"\n9,")
    )
    for name, message in {
        "nothing.csv": "There is no file",
        "prompts.csv": "no column format",
        "cut.parquet": "cannot be read",
        "later.csv": "Upgrade pathsum",
        "circuit-1.json": "ends in .parquet or .csv",
        ".": "run.json is missing",
    }.items():
        assert message in shell.error("open", released / name)
    with pytest.raises(PathsumError, match="by its path"):
        pathsum.open_run(None)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "[parquet]" in shell.error("open", released / "run-1.parquet")


@pytest.mark.parametrize("title", ["Results, with a comma\n,,\n", "sep=,\n", "Format\n"])
def test_a_title_above_a_stored_runs_header_changes_nothing(tiny_model, tmp_path, title):
    file = tmp_path / "a.csv"
    tiny_model("gpt2").run(["3 17 5", "4 2"], output=file)
    expected = pathsum.open_run(file).to_dict()
    file.write_bytes(title.encode() + file.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    assert pathsum.open_run(file).to_dict() == expected
