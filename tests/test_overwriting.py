"""A model whose files change after it is loaded."""

import copy
import os
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file

import pathsum
from pathsum import PathsumError
from pathsum.many import workers
from pathsum.model import loading, watching

import tiny
from adapters import adapted
from autoencoders import fitted

OVERWRITTEN = "has been overwritten since the model was loaded"


@pytest.fixture(autouse=True)
def _files_are_old(monkeypatch):
    """Files that were only just written are read through at each use, which would hide a fault."""
    monkeypatch.setattr(watching, "_TICK_NS", 0)


def save(folder, kind="single", seed=0):
    """The last file of weights, which is never the first of several shards."""
    model = tiny.reference_model("gpt_neox")
    tiny.randomise(model.named_parameters(), seed)
    if kind == "16 bits":
        model.bfloat16()
    model.save_pretrained(folder, max_shard_size="8KB" if kind == "shards" else "1GB")
    file = max(folder.glob("*.safetensors"))
    if kind != "pickle":
        return file
    torch.save(load_file(file), folder / "pytorch_model.bin")
    file.unlink()
    return folder / "pytorch_model.bin"


def answers(model):
    return model.expand(tiny.IDS, 7).top(3).to_dict()


def write_keeping_times(file, other):
    before = file.stat()
    with file.open("r+b") as stream:
        stream.write(other.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_then_delete(file, other):
    write_keeping_times(file, other)
    file.unlink()


WRITES = {
    "copied over": lambda file, other: shutil.copyfile(other, file),
    "emptied": lambda file, other: os.truncate(file, 0),
    "same size and time": write_keeping_times,
    "written and deleted": write_then_delete,
    "moved and emptied": lambda file, other: os.truncate(file.replace(other), 0),
}
HARMLESS = {
    "replaced": lambda file, other: other.replace(file),
    "deleted": lambda file, other: shutil.rmtree(file.parent),
    "touched": lambda file, other: os.utime(file, (5, 5)),
    "made read-only": lambda file, other: file.chmod(0o400),
    "written the same": lambda file, other: file.write_bytes(file.read_bytes()),
}


@pytest.mark.parametrize("kind", ["single", "shards", "pickle"])
@pytest.mark.parametrize("write", WRITES)
def test_nothing_answers_from_a_file_that_was_overwritten(tmp_path, kind, write):
    file, other = save(tmp_path / "a", kind), save(tmp_path / "b", kind, seed=1)
    model = pathsum.load(file.parent)
    paths = model.expand(tiny.IDS, 7)
    unread, read, kept = paths.split("head"), paths.split("head"), copy.deepcopy(model)
    printed, expected = repr(read), answers(model)
    WRITES[write](file, other)
    uses = [
        lambda: answers(model),
        model.compose,
        paths.top,
        lambda: unread.prediction,
        lambda: copy.deepcopy(model),
    ]
    for use in uses:
        with pytest.raises(PathsumError, match=f"{file.name} {OVERWRITTEN}"):
            use()
    assert repr(read) == printed
    assert answers(kept)["total"] == pytest.approx(expected["total"], abs=1e-5)


@pytest.mark.parametrize("change", HARMLESS)
def test_a_change_that_leaves_the_loaded_weights_alone_changes_no_answer(tmp_path, change):
    file, other = save(tmp_path / "a"), save(tmp_path / "b", seed=1)
    model = pathsum.load(file.parent)
    paths, expected = model.expand(tiny.IDS, 7), answers(model)
    HARMLESS[change](file, other)
    assert answers(model) == paths.top(3).to_dict() == expected


@pytest.mark.parametrize(
    ("kind", "dtype"), [("16 bits", "float32"), ("single", "float64"), ("pickle", "float64")]
)
def test_weights_that_were_all_converted_no_longer_need_their_file(tmp_path, kind, dtype):
    file = save(tmp_path, kind)
    model = pathsum.load(tmp_path, dtype=dtype)
    expected = answers(model)
    os.truncate(file, 0)
    assert answers(model) == expected


def test_an_adapter_no_longer_needs_its_file(tmp_path):
    tiny.save("llama", tmp_path)
    adapted("llama", modules_to_save=["lm_head", "norm"]).save_pretrained(tmp_path)
    model, file = pathsum.load(tmp_path), tmp_path / "adapter_model.safetensors"
    expected = answers(model)
    file.write_bytes(bytes(file.stat().st_size))
    assert answers(model) == expected


def test_a_dictionary_no_longer_needs_its_file(folder_of, tmp_path):
    model = pathsum.load(folder_of("gpt2"))
    folder = fitted(model, "R1").save(tmp_path / "sae", "blocks.1.hook_resid_pre")
    dictionary, file = model.dictionary(folder), folder / "sae_weights.safetensors"
    expected = model.expand(tiny.IDS, 7, dictionary=dictionary).activation("L1F*")
    file.write_bytes(bytes(file.stat().st_size))
    assert model.expand(tiny.IDS, 7, dictionary=dictionary).activation("L1F*").equal(expected)


def test_a_write_during_a_question_is_an_error_even_once_it_is_undone(tmp_path):
    file, other = save(tmp_path / "a"), save(tmp_path / "b", seed=1)
    model, original = pathsum.load(file.parent), file.read_bytes()

    def rows():
        write_keeping_times(file, other)
        yield tiny.IDS

    with pytest.raises(PathsumError, match=OVERWRITTEN):
        model.patch(rows(), "L0H0", target=7)
    file.write_bytes(original)
    with pytest.raises(PathsumError, match=OVERWRITTEN):
        answers(model)


def test_a_write_during_loading_is_an_error(tmp_path, monkeypatch):
    file, other = save(tmp_path / "a", "shards"), save(tmp_path / "b", "shards", seed=1)
    read = loading.read_tensors

    def overtaken(files, **options):
        tensors = read(files, **options)
        other.replace(file)
        return tensors

    monkeypatch.setattr(loading, "read_tensors", overtaken)
    with pytest.raises(PathsumError, match="changed while it was being read"):
        pathsum.load(file.parent)


def test_a_write_within_one_tick_of_the_file_systems_clock_is_noticed(tmp_path, monkeypatch):
    file, other = save(tmp_path / "a"), save(tmp_path / "b", seed=1)
    stamp = watching._Stamp.of(file.stat())
    monkeypatch.setattr(watching._Stamp, "of", lambda status: stamp)
    monkeypatch.setattr(watching, "_TICK_NS", 10**15)
    model = pathsum.load(file.parent)
    write_keeping_times(file, other)
    with pytest.raises(PathsumError, match=OVERWRITTEN):
        answers(model)


def test_a_worker_does_not_keep_a_model_whose_file_was_overwritten(tmp_path):
    file, other = save(tmp_path / "a"), save(tmp_path / "b", seed=1)
    model = pathsum.load(file.parent)._loaded
    wanted = workers.ModelId(model.origin, workers.fingerprint(model))
    workers.loaded(wanted)
    write_keeping_times(file, other)
    with pytest.raises(PathsumError, match="finds another model"):
        workers.loaded(wanted)


def test_a_model_that_is_dropped_closes_its_files(tmp_path):
    def is_open():
        return str(file.resolve()) in [each.path for each in psutil.Process().open_files()]

    file = save(tmp_path)
    model = pathsum.load(tmp_path)
    assert is_open()
    del model
    assert not is_open()
