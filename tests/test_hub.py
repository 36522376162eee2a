"""Downloads, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import pathsum
from pathsum import PathsumError

import tiny

REFUSALS = {"private": (403, ""), "missing": (404, "RepoNotFound"), "gated": (403, "GatedRepo")}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        if len(parts) < 5 or parts[2] in REFUSALS:
            status, code = REFUSALS.get(parts[2], REFUSALS["missing"])
            return self.answer(status, b"", {"X-Error-Code": code})
        repo, action, revision = parts[2:5]
        folder = self.server.repos.get((repo, revision))
        if folder is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if action == "tree":
            files = [
                {"type": "file", "path": f.name, "size": 1, "oid": "0"} for f in folder.iterdir()
            ]
            return self.answer(200, json.dumps(files).encode(), {})
        body = (folder / parts[5]).read_bytes()
        commit, tag = (hashlib.sha1(data).hexdigest() for data in (revision.encode(), body))
        return self.answer(200, body, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, gpt2):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    main = tiny.save("gpt2", tmp_path / "main")
    gpt2._loaded.vocabulary._tokenizer.save(str(main / "tokenizer.json"))
    for unwanted in ("pytorch_model.bin", "optimizer.pt", "modeling.py"):
        (main / unwanted).write_text("never fetched")
    toy = tiny.save("attn-only", tmp_path / "toy", tokenizer_name="me/tiny")
    server.repos = {
        ("tiny", "main"): main,
        ("tiny", "step1"): tiny.save("gpt2-deep", tmp_path / "step1"),
        ("toy", "main"): toy,
    }
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fetched(hub):
    return {line.rpartition("/")[2] for line in hub.requests if "GET" in line and "resolve" in line}


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    first = pathsum.load("me/tiny").expand(tiny.IDS).total
    assert fetched(hub) == {"config.json", "tokenizer.json", "model.safetensors"}
    hub.requests.clear()
    assert pathsum.load("me/tiny").expand(tiny.IDS).total == first
    assert hub.requests == []


def test_a_toy_model_fetches_the_tokenizer_that_it_names(hub):
    assert pathsum.load("me/toy").expand("#").tokens == ["#"]
    assert fetched(hub) == {"config.json", "tokenizer.json", "model_final.pth"}
    hub.requests.clear()
    pathsum.load("me/toy")
    assert hub.requests == []


def test_a_revision_is_a_model_of_its_own(hub):
    main, step = pathsum.load("me/tiny").info(), pathsum.load("me/tiny", revision="step1").info()
    assert (main.layers, step.layers) == (2, 3)
    assert step.revision == hashlib.sha1(b"step1").hexdigest()


def test_info_and_refusals_need_no_weights(hub, shell):
    info = shell.json("info me/tiny")
    assert info["parameters"] == tiny.reference_model("gpt2").num_parameters()
    tiny.edit_config(hub.repos["tiny", "step1"], activation_function="mish")
    assert "mish" in shell.error("explain me/tiny 1 --revision step1")
    assert "model.safetensors" not in fetched(hub)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("me/private", None, "answered 403.*hf auth login"),
        ("me/missing", None, "answered 404. Check the name"),
        ("me/gated", None, "is gated. Accept its terms"),
        ("me/tiny", "step2", "revision does not exist"),
    ],
)
def test_a_refusal_gives_the_cause_and_the_next_step(hub, name, revision, message):
    with pytest.raises(PathsumError, match=message):
        pathsum.load(name, revision=revision)


def test_offline_a_missing_model_says_so(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PathsumError, match="not in the cache"):
        pathsum.load("me/tiny")
