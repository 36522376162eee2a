"""Downloads, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, hf_api, hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.utils import _http
from tokenizers import Tokenizer, decoders, models

import pathsum
from pathsum import PathsumError

import tiny
from adapters import adapted
from autoencoders import fitted

REFUSALS = {"private": (403, ""), "missing": (404, "RepoNotFound"), "gated": (403, "GatedRepo")}


def commit_of(folder):
    return hashlib.sha1(folder.name.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """`failures` maps a piece of a request to the statuses that such requests get first."""

    def do_GET(self):
        request = f"{self.command} {self.path}"
        self.server.requests.append(request)
        for piece, statuses in self.server.failures.items():
            if piece in request and statuses:
                return self.answer(statuses.pop(), b"", {})
        parts = unquote(self.path).partition("?")[0].removeprefix("/api/models").split("/")
        if len(parts) < 5 or parts[2] in REFUSALS:
            status, code = REFUSALS.get(parts[2], REFUSALS["missing"])
            return self.answer(status, b"", {"X-Error-Code": code})
        repo, action, revision = parts[2:5]
        commits = {
            (name, commit_of(folder)): folder for (name, _), folder in self.server.repos.items()
        }
        folder = (self.server.repos | commits).get((repo, revision))
        if folder is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if action in ("revision", "tree"):
            return self.list(folder, action)
        commit = {"X-Repo-Commit": commit_of(folder)}
        file = folder.joinpath(*parts[5:])
        if not file.exists():
            return self.answer(404, b"", commit | {"X-Error-Code": "EntryNotFound"})
        body = file.read_bytes()
        return self.answer(200, body, commit | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'})

    do_HEAD = do_GET

    def list(self, folder, action):
        names = [
            file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()
        ]
        if action == "tree":
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
        else:
            siblings = [{"rfilename": name} for name in names]
            listing = {"id": "me/any", "sha": commit_of(folder), "siblings": siblings}
        return self.answer(200, json.dumps(listing).encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.failures = [], {}
    main = tiny.save("gpt2", tmp_path / "main")
    letters = {letter: index for index, letter in enumerate("a\n#$%&bcdefghijklmnopqr")}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(main / "tokenizer.json"))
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
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fetched(hub):
    return {line.rpartition("/")[2] for line in hub.requests if "GET" in line and "resolve" in line}


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    first = pathsum.load("me/tiny").expand(tiny.IDS).total
    settings = {"config.json", "generation_config.json"}
    assert fetched(hub) == {*settings, "tokenizer.json", "model.safetensors"}
    hub.requests.clear()
    assert pathsum.load("me/tiny").expand(tiny.IDS).total == first
    assert hub.requests == []


def test_a_cached_model_fetches_its_end_tokens_only_for_a_reply(hub):
    cache("config.json", "tokenizer.json", "model.safetensors")
    hub.requests.clear()
    model = pathsum.load("me/tiny")
    assert fetched(hub) == set()
    model.generate(tiny.IDS, 2)
    assert fetched(hub) == {"generation_config.json"}


def test_a_toy_model_fetches_the_tokenizer_that_it_names(hub):
    assert pathsum.load("me/toy").expand("#").tokens == ["#"]
    assert fetched(hub) == {"config.json", "tokenizer.json", "model_final.pth"}
    hub.requests.clear()
    pathsum.load("me/toy")
    assert hub.requests == []


def test_a_tokenizer_in_the_older_files_is_fetched_for_transformers(hub, tmp_path):
    hub.repos["pairs", "main"] = folder = tiny.save("gpt2", tmp_path / "pairs")
    (folder / "vocab.json").write_text('{"a": 0, "b": 1, "\\u0120": 2, "ab": 3}')
    (folder / "merges.txt").write_text("a b\n")
    assert pathsum.load("me/pairs").expand("ab a", bos=False).tokens == ["ab", " ", "a"]
    hub.requests.clear()
    pathsum.load("me/pairs")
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


CHAT = [{"role": "user", "content": "#"}]
ALWAYS = 100


@pytest.fixture
def chatty(hub):
    """A model whose BOS and chat template are each in a file of their own."""
    folder = hub.repos["tiny", "main"]
    (folder / "tokenizer_config.json").write_text('{"bos_token": "$"}')
    (folder / "chat_template.jinja").write_text("% {{- messages[0].content }}")
    return folder


def cache(*names):
    for name in names or ("config.json", "model.safetensors", "tokenizer.json"):
        hf_hub_download("me/tiny", name)


def assert_whole(model):
    assert model.info().bos == "$"
    assert "".join(model.expand(CHAT, chat=True).tokens) == "%#"
    assert model.info().notes == []


def test_what_a_partly_filled_cache_lacks_is_fetched_once(hub, chatty):
    cache()
    hub.requests.clear()
    assert_whole(pathsum.load("me/tiny"))
    assert fetched(hub) == {"tokenizer_config.json", "chat_template.jinja"}
    hub.requests.clear()
    assert_whole(pathsum.load("me/tiny"))
    assert hub.requests == []


def test_a_missing_shard_is_fetched(hub):
    expected, folder = pathsum.load(hub.repos["tiny", "main"]), hub.repos["tiny", "step1"]
    (folder / "model.safetensors").unlink()
    tiny.reference_model("gpt2").save_pretrained(folder, max_shard_size="5KB")
    hub.repos["tiny", "main"] = folder
    first, *others = sorted(file.name for file in folder.glob("model-*"))
    cache("config.json", "model.safetensors.index.json", first)
    hub.requests.clear()
    assert pathsum.load("me/tiny").expand(tiny.IDS, 7).total == expected.expand(tiny.IDS, 7).total
    assert fetched(hub) - {"generation_config.json"} == set(others) != set()


@pytest.mark.parametrize("squashed", [False, True])
def test_files_from_two_commits_are_never_mixed(hub, chatty, tmp_path, squashed):
    cache()
    newer = shutil.copytree(chatty, tmp_path / "newer")
    (newer / "tokenizer_config.json").write_text('{"bos_token": "&"}')
    hub.repos["tiny", "main"] = newer
    if squashed:
        with pytest.raises(PathsumError, match=r"has a new commit.*Load it again"):
            pathsum.load("me/tiny")
    else:
        hub.repos["tiny", "old"] = chatty
    info = pathsum.load("me/tiny").info()
    assert (info.bos, info.revision) == (
        ("&", commit_of(newer)) if squashed else ("$", commit_of(chatty))
    )


def lose(hub, monkeypatch, away):
    if away == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif away == "closed":
        hub.shutdown()
        hub.socket.shutdown(socket.SHUT_RDWR)  # The port is still ours, and refuses connections.
    else:
        hub.failures[""] = [503] * ALWAYS


@pytest.mark.parametrize("away", ["offline", "closed", "503"])
def test_a_cache_that_was_never_listed_says_so_if_the_hub_is_away(hub, chatty, monkeypatch, away):
    cache()
    lose(hub, monkeypatch, away)
    if away == "closed":
        monkeypatch.setattr(_http, "time", None)  # Any wait for a retry would fail.
    (note,) = pathsum.load("me/tiny").info().notes
    assert "cache has no tokenizer_config.json for me/tiny" in note


def test_with_no_cache_a_hub_out_of_reach_is_not_waited_for(hub, monkeypatch):
    lose(hub, monkeypatch, "closed")
    monkeypatch.setattr(_http, "time", None)  # Any wait for a retry would be another error.
    with pytest.raises(PathsumError, match=r"did not answer \(Connect"):
        pathsum.load("me/tiny")


@pytest.fixture
def with_adapter(chatty):
    adapted("gpt2").save_pretrained(chatty)
    (chatty / "special_tokens_map.json").write_text('{"eos_token": "&"}')
    return chatty


def cached(name):
    return Path(hf_hub_download("me/tiny", name, local_files_only=True))


@pytest.mark.parametrize(
    ("name", "away"),
    [
        *(("adapter_config.json", away) for away in ("offline", "closed", "503")),
        ("adapter_model.safetensors", "offline"),
        ("model.safetensors", "offline"),
        ("chat_template.jinja", "offline"),
        ("tokenizer.json", "offline"),
        ("tokenizer_config.json", "offline"),
        ("special_tokens_map.json", "offline"),
    ],
)
def test_a_listed_file_that_the_cache_lacks_is_an_error(hub, with_adapter, monkeypatch, name, away):
    pathsum.load("me/tiny")
    cached(name).unlink()
    lose(hub, monkeypatch, away)
    with pytest.raises(PathsumError, match=rf"me/tiny \({name}\) could not be fetched"):
        pathsum.load("me/tiny")


@pytest.mark.parametrize("cached_first", [False, True])
def test_a_listing_counts_though_no_download_followed(hub, with_adapter, monkeypatch, cached_first):
    if cached_first:
        cache()
    hub.failures["adapter_config.json"] = [503] * ALWAYS
    with pytest.raises(PathsumError, match="answered 503"):
        pathsum.load("me/tiny")
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []
    cache()
    lose(hub, monkeypatch, "offline")
    with pytest.raises(PathsumError, match=r"adapter_config.json.*HF_HUB_OFFLINE is set"):
        pathsum.load("me/tiny")


@pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="This release keeps no listings."
)
def test_a_listing_that_huggingface_hub_kept_counts(hub, with_adapter, monkeypatch):
    commit = commit_of(with_adapter)
    snapshot_download("me/tiny", revision=commit, ignore_patterns="adapter*")
    lose(hub, monkeypatch, "offline")
    with pytest.raises(PathsumError, match=r"adapter_config.json.*HF_HUB_OFFLINE is set"):
        pathsum.load("me/tiny", revision=commit)


def test_a_link_whose_file_is_gone_is_an_error(hub, with_adapter, monkeypatch):
    cache(*(file.name for file in with_adapter.iterdir()))
    link = cached("adapter_config.json")
    link.resolve().unlink()
    lose(hub, monkeypatch, "offline")
    for name in ("me/tiny", link.parent):
        with pytest.raises(PathsumError, match=r"adapter_config\.json"):
            pathsum.load(name)


def test_a_commit_that_is_listed_with_no_adapter_needs_none(
    hub, with_adapter, tmp_path, monkeypatch
):
    pathsum.load("me/tiny")
    skip = shutil.ignore_patterns("adapter*")
    hub.repos["tiny", "main"] = shutil.copytree(with_adapter, tmp_path / "newer", ignore=skip)
    cache()
    pathsum.load("me/tiny")
    lose(hub, monkeypatch, "offline")
    assert_whole(pathsum.load("me/tiny"))


def test_a_damaged_listing_is_asked_for_again(hub, chatty):
    pathsum.load("me/tiny")
    cached("chat_template.jinja").unlink()
    (listing,) = Path(constants.HF_HUB_CACHE).glob(f"*/*/{commit_of(chatty)}.json")
    listing.write_text('{"files": [')
    assert_whole(pathsum.load("me/tiny"))


def test_a_whole_cache_needs_no_hub_and_gets_no_note(hub, chatty, monkeypatch):
    cache(*(file.name for file in chatty.iterdir()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_whole(pathsum.load("me/tiny"))


@pytest.mark.parametrize("status", [403, 404, 429, 500])
def test_files_are_asked_for_by_name_if_only_the_listing_fails(hub, chatty, status):
    hub.failures["/api/"] = [status] * ALWAYS
    assert_whole(pathsum.load("me/tiny"))
    assert "pytorch_model.bin" not in fetched(hub)
    hub.requests.clear()
    assert_whole(pathsum.load("me/tiny"))
    assert hub.requests == []
    assert pathsum.load("me/toy").expand("#").tokens == ["$", "#"]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_hub_that_fails_twice_is_tried_again(hub, chatty, status):
    hub.failures = {piece: [status] * 2 for piece in ("/api/", "/config.json", "/model.safe")}
    assert_whole(pathsum.load("me/tiny"))
    assert hub.failures["/config.json"] == hub.failures["/model.safe"] == []


@pytest.mark.parametrize("status", [429, 502])
@pytest.mark.parametrize("piece", ["", "tokenizer_config.json", "GET /me/tiny/resolve/main/model."])
def test_a_hub_that_keeps_failing_is_reported_with_its_status(hub, chatty, piece, status):
    hub.failures[piece] = [status] * ALWAYS
    with pytest.raises(
        PathsumError, match=f"could not be fetched: the hub answered {status}.* Try"
    ):
        pathsum.load("me/tiny")
    hub.failures.clear()
    assert_whole(pathsum.load("me/tiny"))


def test_an_adapter_fetches_the_base_that_it_names(hub, tmp_path, shell):
    model = adapted("gpt2-deep", base_model_name_or_path="me/tiny", revision="step1")
    model.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    hub.repos["lora", "main"] = tmp_path / "lora"
    assert shell.json("info me/lora")["layers"] == 3
    assert fetched(hub) == {"adapter_config.json", "config.json"}
    expected = float(model(torch.tensor([tiny.IDS])).logits[0, -1, 7])
    for _ in range(2):
        hub.requests.clear()
        found = pathsum.load("me/lora").expand(tiny.IDS, 7, raw=True).split("head")
        assert found.total == pytest.approx(expected, abs=1e-4)
        assert found.notes == ["This is a LoRA adapter, merged into me/tiny at step1."]
    assert hub.requests == []


def test_an_adapter_beside_cached_weights_is_not_missed(hub):
    cache()
    model = adapted("gpt2")
    model.save_pretrained(hub.repos["tiny", "main"])
    expected = float(model(torch.tensor([tiny.IDS])).logits[0, -1, 7])
    found = pathsum.load("me/tiny").expand(tiny.IDS, 7, raw=True)
    assert found.total == pytest.approx(expected, abs=1e-4)


def test_a_dictionary_is_fetched_from_its_own_folder(hub, tiny_model, tmp_path, monkeypatch):
    model, hook = tiny_model("gpt2"), "blocks.1.hook_resid_pre"
    saved = fitted(model, hook).save(tmp_path / "saes" / hook, hook)
    fitted(model, hook).save(tmp_path / "saes" / "other", hook)
    hub.repos["saes", "main"] = tmp_path / "saes"

    def features(source):
        return model.expand(tiny.IDS, 7, dictionary=source).activation("L1F*")

    assert torch.equal(features(f"me/saes/{hook}"), features(saved))
    assert fetched(hub) == {"cfg.json", "sae_weights.safetensors"}
    assert not any("other" in request for request in hub.requests)
    with pytest.raises(PathsumError, match=f"in folders: {hook}, other"):
        features("me/saes")
    with pytest.raises(PathsumError, match=r"not a folder here.*403"):
        features("me/private/x")
    hub.requests.clear()
    assert torch.equal(features(f"me/saes/{hook}"), features(saved))
    assert hub.requests == []


def test_a_dictionary_keeps_to_its_commit_and_a_new_one_is_found(hub, tiny_model, tmp_path):
    model, hook = tiny_model("gpt2"), "blocks.1.hook_resid_pre"
    old = fitted(model, hook).save(tmp_path / "old" / "first", hook)
    hub.repos["saes", "main"] = hub.repos["saes", "old"] = old.parent
    hf_hub_download("me/saes", "first/cfg.json")
    new = shutil.copytree(old, tmp_path / "new" / "second")
    hub.repos["saes", "main"] = new.parent
    for name, folder in (("first", old), ("second", new)):
        model.dictionary(f"me/saes/{name}")
        weights = f"{name}/sae_weights.safetensors"
        assert commit_of(folder.parent) in hf_hub_download(
            "me/saes", weights, local_files_only=True
        )


def test_a_cached_model_needs_no_http_client(hub):
    pathsum.load("me/tiny")
    script = "import sys, pathsum; pathsum.load('me/tiny'); print(*sys.modules)"
    variables = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": constants.ENDPOINT}
    imported = subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables)
    unwanted = {"huggingface_hub.file_download", "huggingface_hub.hf_api", "transformers", "jinja2"}
    assert unwanted.isdisjoint(imported.decode().split())


def test_a_name_that_the_hub_would_not_take_is_refused(hub):
    with pytest.raises(PathsumError, match="neither a folder nor a valid hub id"):
        pathsum.load("me/ti--ny")
    assert hub.requests == []
