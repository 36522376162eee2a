"""Slips on the command line are refused in words, and cost neither a file nor a finished result."""

import io
import json
import sys

import numpy as np
import pytest

IDS = "3 17 5 11"
ROWS = json.dumps([{"prompt": IDS, "contrast": "3 9 5 11", "target": "7"}])


@pytest.fixture
def model(folder_of):
    return folder_of("gpt2")


@pytest.mark.parametrize(
    ("verb", "more", "message"),
    [
        ("explain", ["--layer", "1.5"], "--layer is 1.5, but it must be a whole number"),
        ("graph", ["--top", "2.5"], "--top is 2.5, but it must be a whole number"),
        ("patch", ["--generate", "0.5"], "--generate is 0.5, but it must be a whole number"),
        ("explain", ["--query", ""], "--query is empty"),
        ("run", ["--key", ""], "--key is empty"),
        ("split", ["--key", "L1H0", "--from", ""], "--from is empty"),
        ("tree", ["--from", "1"], "Give the head as --query or --key"),
        ("explain", ["--versus", "1", "--key", "L1H0"], "--versus and --key each say"),
        ("explain", ["--answer", "4", "--at", "1"], "leave out --at"),
        ("explain", ["--any-model"], "--any-model goes with --dictionary"),
        ("graph", ["--groups", "movers="], 'like "name movers=L9H9,L9H6"'),
        ("neurons", ["--mlp", "source"], "Unknown option: --mlp"),
        ("circuit", ["--mlp", "source"], "Unknown option: --mlp"),
        ("neurons", ["--edit", "L0H0"], "neurons takes no --edit"),
        ("patch", ["--edit", "L0H0"], "patch takes its sites with no flag"),
        ("attention", ["L1H0", "--contrast", IDS], "attention takes no --contrast"),
        ("importance", ["--blank=1"], "importance takes no --blank"),
        ("explain", ["--ids", "--system", "Hi"], "a chat is made from text"),
        ("explain", ["--nothing"], "See pathsum explain --help"),
        ("patch", ["L1H0", "--ablation", "noise", "--scale", "1e38"], "not a finite number"),
    ],
)
def test_a_slip_is_named(shell, model, verb, more, message):
    assert message in shell.error(verb, model, IDS, *more)


@pytest.mark.parametrize(
    "command",
    [
        "graph MODEL FILE -o FILE",
        "circuit MODEL FILE -o FILE",
        "circuit MODEL 3 --keep FILE -o FILE",
        "graph MODEL 3 --dictionary any --labels FILE -o FILE",
    ],
)
def test_an_output_never_replaces_a_file_that_is_read(shell, model, tmp_path, command):
    file = tmp_path / "own.json"
    file.write_text(ROWS)
    words = [{"MODEL": model, "FILE": file}.get(word, word) for word in command.split()]
    assert "also reads" in shell.error(*words)
    assert file.read_text() == ROWS


def test_a_result_is_printed_although_its_figure_cannot_be_drawn(shell, model, tmp_path):
    options = "--figure", tmp_path / "a.svg", "--figure-option", "kind=loss", "--json"
    status, out, err = shell.run("split", model, IDS, *options)
    assert status == 2
    assert "'loss' is not a known kind" in err
    assert json.loads(out)["rows"]


def test_a_vector_with_a_damaged_header_is_refused(shell, model, tmp_path):
    file = tmp_path / "vector.npy"
    np.save(file, np.ones(12))
    file.write_bytes(file.read_bytes().replace(b"}", b"("))
    options = "R1", "--ablation", "add", "--vector", file
    assert "not an array of numbers" in shell.error("patch", model, IDS, *options)


def test_standard_input_is_not_both_prompt_and_contrast(shell, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(IDS.encode())))
    assert "not for two of them" in shell.error("explain", model, "-", "--contrast", "-")


def test_the_two_meanings_of_input_are_told_where_it_is_named(tiny_model):
    model, ids = tiny_model("gpt2"), [3, 17, 5, 11]
    frozen, contrast = model.expand(ids), model.expand(ids, blank=1)
    assert "In `patch`" in repr(frozen.sum("input > ..."))
    assert "In `patch`" not in repr(frozen.sum("token > ...")) + repr(contrast.sum("input > ..."))
    assert "In `sum`" in repr(model.patch(ids, "input@1"))
    assert "In `sum`" not in repr(model.patch(ids, "L0H0"))
