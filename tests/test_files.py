"""What every output leaves alone, and how every text file is decoded."""

import io
import json
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

import pathsum
from pathsum import PathsumError
from pathsum.cli.arguments import standard_input
from pathsum.dictionaries.labels import labels_of
from pathsum.files import replacing
from pathsum.many.prompts import ReadingRules, read_prompts

import tiny

ROWS = [{"prompt": "3 5 7", "contrast": "3 6 7", "target_id": 4}]
WRITERS = {
    "result.json": lambda model, file: model.expand("3 5").split("head").save(file),
    "page.html": lambda model, file: model.expand("3 5").view(2).save(file),
    "figure.svg": lambda model, file: model.expand("3 5").split("head").save(file),
    "graph.json": lambda model, file: model.expand("3 5").graph(2).export(file),
    "graph.dot": lambda model, file: model.expand("3 5").graph(2).export(file),
    "circuit.json": lambda model, file: model.circuit(ROWS, edges=2, output=file),
}
OF_JSON = [name for name in WRITERS if name.endswith(".json")]


@pytest.fixture
def model(tiny_model):
    return tiny_model("gpt2")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def mode(file):
    return stat.S_IMODE(file.stat().st_mode)


@pytest.mark.parametrize("writer", OF_JSON)
@pytest.mark.parametrize(
    ("held", "name"),
    [
        (["config.json", "model.safetensors"], "config.json"),
        (["config.json"], "config.json"),
        (["config.json", "model.safetensors"], "adapter_config.json"),
        (["pytorch_model.bin", "preprocessor_config.json"], "preprocessor_config.json"),
        (["a.safetensors", "model.safetensors.index.json"], "model.safetensors.index.json"),
        (["adapter_config.json", "adapter_model.safetensors"], "adapter_config.json"),
        (["cfg.json", "sae.safetensors"], "cfg.json"),
        (["vocab.json", "merges.txt"], "added_tokens.json"),
    ],
)
def test_no_output_changes_a_model_an_adapter_or_a_dictionary(model, tmp_path, writer, held, name):
    folder, link = tmp_path / "model", tmp_path / "link.json"
    folder.mkdir()
    for each in held:
        (folder / each).write_text("{}")
    link.symlink_to(folder / name)
    for file in (folder / name, link):
        with pytest.raises(PathsumError, match="file of a model"):
            WRITERS[writer](model, file)
    assert contents(folder) == dict.fromkeys(held, b"{}")


@pytest.mark.parametrize("name", OF_JSON)
def test_results_can_be_kept_beside_a_model(model, tmp_path, name):
    (tmp_path / "model.safetensors").touch()
    WRITERS[name](model, tmp_path / name)
    first = (tmp_path / name).stat().st_ino
    WRITERS[name](model, tmp_path / name)
    assert (tmp_path / name).stat().st_ino != first


def test_a_link_does_not_lead_an_output_onto_another_kind_of_file(model, tmp_path):
    (tmp_path / "blob").write_text("weights")
    os.mkfifo(tmp_path / "pipe.html")
    for target, message in (("blob", "another kind"), ("pipe.html", "plain"), ("a.html", "links")):
        (tmp_path / "a.html").symlink_to(target)
        with pytest.raises(PathsumError, match=message):
            WRITERS["page.html"](model, tmp_path / "a.html")
        (tmp_path / "a.html").unlink()
    assert (tmp_path / "blob").read_text() == "weights"


def test_a_result_is_never_saved_over_its_inputs(model, tmp_path):
    prompts, labels, circuit = (tmp_path / f"{name}.json" for name in ("rows", "labels", "circuit"))
    prompts.write_text(json.dumps(ROWS))
    labels.write_text('["up"]')
    circuit.write_text('{"edges": {"input->logits": {"in_graph": true}}}')
    before = contents(tmp_path)
    model.dictionary(np.eye(12)[:1], "R1", labels=labels)
    result = model.circuit(prompts, keep=circuit)
    for file in (prompts, labels, circuit):
        with pytest.raises(PathsumError, match="read as an input"):
            result.save(file)
    assert contents(tmp_path) == before


def test_a_circuit_is_not_written_over_the_one_that_is_measured(model, tmp_path):
    file = tmp_path / "circuit.json"
    model.circuit(ROWS, edges=2, output=file)
    with pytest.raises(PathsumError, match="would be lost"):
        model.circuit(ROWS, keep=file, output=file)
    model.circuit(ROWS, keep=file)
    model.circuit(ROWS, edges=3, output=file)
    assert sum(edge["in_graph"] for edge in json.loads(file.read_text())["edges"].values()) == 3


def test_the_default_page_replaces_only_a_page(shell, folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = Path("paths.html")
    file.write_text("mine")
    assert "--output" in shell.error("view", folder_of("gpt2"), "3 5")
    assert file.read_text() == "mine"
    shell.text("view", folder_of("gpt2"), "3 5", "-o", file)
    first = file.read_text("utf-8")
    shell.text("view", folder_of("gpt2"), "3 6")
    assert "mine" != first != file.read_text("utf-8")


@pytest.mark.parametrize("name", WRITERS)
def test_an_output_goes_through_a_link_and_keeps_the_mode(model, tmp_path, name):
    link, target = tmp_path / name, tmp_path / f"real-{name}"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target.name)
    WRITERS[name](model, link)
    assert (link.is_symlink(), mode(target)) == (True, 0o640)
    assert target.stat().st_size > 100
    assert len(contents(tmp_path)) == 2


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    old, new, usual = (tmp_path / name for name in ("old.json", "new.json", "usual"))
    old.touch(0o600)
    usual.touch()
    with replacing(old) as temporary, replacing(new):
        temporary.write_text("secret")
        assert mode(temporary) == 0o600
    assert (mode(old), mode(new)) == (0o600, mode(usual))


def test_a_run_goes_through_a_link(model, tmp_path):
    link = tmp_path / "run.csv"
    link.symlink_to("stored.csv")
    total = model.run(ROWS, output=link).total
    assert link.is_symlink()
    assert pathsum.open_run(tmp_path / "stored.csv").total == pytest.approx(total)


@pytest.mark.parametrize("stem", ["run:1", "file:a", "s3:b", "~", "-a b[1]*#?%20", "caf\u00e9"])
@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_run_may_have_any_name(model, tmp_path, monkeypatch, stem, suffix):
    monkeypatch.chdir(tmp_path)
    total = model.run(ROWS, output=stem + suffix).total
    assert pathsum.open_run(stem + suffix).total == pytest.approx(total)
    assert os.listdir() == [stem + suffix]


@pytest.mark.parametrize("name", ["a" * 300 + ".json", "a\0.json"], ids=["long", "null"])
def test_a_name_that_no_file_can_have_is_refused(model, tmp_path, name):
    with pytest.raises(PathsumError, match="cannot be written"):
        WRITERS["circuit.json"](model, tmp_path / name)


def test_what_is_shared_holds_no_absolute_path(tmp_path):
    home = tmp_path / "Ann Private" / "work"
    folder = tiny.save("llama", home / "my model")
    tiny.edit_config(folder, tokenizer_name=str(folder))  # This brings a note that names it.
    np.save(home / "some directions.npy", np.eye(12)[:2])
    model = pathsum.load(folder)
    dictionary = model.dictionary(home / "some directions.npy", "R1")
    paths, features = model.expand("3 5"), model.expand("3 5", dictionary=dictionary)
    paths.view(2).save(tmp_path / "page.html")
    for number, graph in enumerate([paths.graph(2), features.graph(2), model.graph(ROWS, top=2)]):
        for suffix in ("html", "svg"):
            graph.save(tmp_path / f"{number}.{suffix}")
        for suffix in ("json", "dot"):
            graph.export(tmp_path / f"{number}.{suffix}")
    for file in tmp_path.glob("*.*"):
        text = file.read_text("utf-8")
        assert "my model" in text, file.name
        assert "Private" not in text, file.name
        assert tmp_path.name not in text, file.name


def test_a_path_in_a_prompt_is_shown_whole(gpt2):
    figure = gpt2.expand('Run " /usr/bin/env', " python").split("layer").figure()
    assert r'"Run \" /usr/bin/env"' in figure.get_label()


WORDS = "\u041c\u043e\u0441\u043a\u0432\u0430 is"


def from_prompts(file, _):
    return read_prompts(file, ReadingRules()).questions[0].prompt


def from_labels(file, _):
    return labels_of(file, 1)[0]


def from_standard_input(file, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
    return standard_input()


READERS = [
    (from_prompts, f"prompt\r\n{WORDS}\r\n"),
    (from_labels, f"feature,label\r\n0,{WORDS}\r\n"),
    (from_standard_input, f"{WORDS}\r\n"),
]


@pytest.mark.parametrize(("read", "text"), READERS, ids=["prompts", "labels", "input"])
def test_every_reader_takes_unicode_and_guesses_nothing_else(tmp_path, monkeypatch, read, text):
    file = tmp_path / "a.csv"
    marked = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    for data in (text.encode(), *(f"\ufeff{text}".encode(form) for form in marked)):
        file.write_bytes(data)
        assert read(file, monkeypatch) == WORDS
    for data in (text.encode("cp1251"), text.encode("shift_jis"), text.encode("utf-16")[:-1]):
        file.write_bytes(data)
        with pytest.raises(PathsumError, match=r"not Unicode.*Save it as UTF-8"):
            read(file, monkeypatch)


def test_a_stored_run_and_a_circuit_are_decoded_in_the_same_way(model, tmp_path):
    run, circuit = tmp_path / "run.csv", tmp_path / "circuit.json"
    total = model.run(ROWS, output=run).total
    text = run.read_text("utf-8-sig")
    run.write_text(text, "utf-16")
    assert pathsum.open_run(run).total == pytest.approx(total)
    run.write_text(text + WORDS, "cp1251")
    circuit.write_text(f'{{"name": "{WORDS}"}}', "cp1251")
    with pytest.raises(PathsumError, match="Save it as UTF-8"):
        pathsum.open_run(run)
    with pytest.raises(PathsumError, match=r'after "\{\\"name.*Save it as UTF-8'):
        model.circuit(ROWS, keep=circuit)
