import functools
import json
import os
import shlex

import pytest
import torch
from hypothesis import HealthCheck, settings

import pathsum

import shapes
import tiny

shapes.install()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

collect_ignore = ["peers"]


@pytest.fixture(autouse=True)
def _shapes_checked_afresh():
    shapes.calls.clear()


@pytest.fixture(autouse=True)
def _seeded():
    """peft and transformers draw new weights from torch's own generator."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Where a tiny model is saved. Tests that change the files save their own."""
    return functools.cache(lambda name: tiny.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_model(folder_of):
    return functools.cache(
        lambda name: pathsum.load(folder_of(name), device="cpu", dtype="float64")
    )


@pytest.fixture(scope="session")
def real_model():
    """A model from the hub. The test is skipped, with the reason, if the hub will not serve it.

    In CI it fails instead, unless the model is one of the toy checkpoints, which some mirrors refuse.
    """

    @functools.lru_cache(maxsize=3)
    def load(name):
        try:
            return pathsum.load(name)
        except pathsum.PathsumError as error:
            if "could not be fetched" not in str(error):
                raise
            if os.environ.get("CI") and not str(error).startswith("NeelNanda/"):
                raise
            pytest.skip(str(error))

    return load


@pytest.fixture(scope="session")
def gpt2(real_model):
    return real_model("gpt2")


@pytest.fixture(scope="session")
def mary(gpt2):
    prompt = "When Mary and John went to the store, John gave a drink to"
    return gpt2.expand(prompt, " Mary", " John")


@pytest.fixture
def prompts_run(monkeypatch):
    """The ids of each prompt that any model is run on from here on. Every pass starts by embedding."""
    from pathsum.model.loading import Loaded

    seen, embed = [], Loaded.embed
    monkeypatch.setattr(Loaded, "embed", lambda model, ids: seen.extend(ids) or embed(model, ids))
    return seen


class Shell:
    """Runs the command line in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *words):
        from pathsum.cli import run

        self.capsys.readouterr()
        split = [shlex.split(w) if index == 0 else [str(w)] for index, w in enumerate(words)]
        status = run([word for some in split for word in some])
        return status, *self.capsys.readouterr()

    def text(self, *words):
        status, out, err = self.run(*words)
        assert status == 0, err
        return out

    def json(self, *words):
        return json.loads(self.text(*words, "--json"), parse_constant=pytest.fail)

    def error(self, *words):
        status, out, err = self.run(*words)
        assert (status, out) == (2, "")
        assert "Traceback" not in err
        return err


@pytest.fixture
def shell(capsys):
    return Shell(capsys)
