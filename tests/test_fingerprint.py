"""A model's fingerprint changes with whatever can change its numbers, and with nothing else."""

import copy
import hashlib
import json
import struct
import typing
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, normalizers

import pathsum
from pathsum.model import fingerprint as hashing
from pathsum.model import mlp, watching
from pathsum.model.attention import Attention
from pathsum.model.chat import ChatTemplate
from pathsum.model.deltanet import DeltaNet
from pathsum.model.linear import Blend
from pathsum.model.mixer import Gate, Lender
from pathsum.model.mlp import Experts
from pathsum.model.transformer import Compound, Transformer

import tiny

# What release 0.1.0 gave. Stored runs hold such hashes, so a line may be added but never changed.
PINNED = json.loads((Path(__file__).parent / "fingerprints.json").read_text())
OTHERS = ("toy-rotary", "matrices", "chat")


def of(model):
    return hashing.fingerprint(model._loaded)


def changed(first, second):
    return [part for part in first._fields if getattr(first, part) != getattr(second, part)]


def plain_row_sums(rows, letter):
    """In Python's integers, from the bytes of each number."""
    noise = hashlib.shake_128(b"pathsum").digest(8 * len(rows[0]))
    sums = []
    for row in rows:
        total = 0
        for column, number in enumerate(row):
            bits = int.from_bytes(struct.pack(f"<{letter}", number), "little", signed=letter == "f")
            bits = bits ^ (bits >> 32) if letter == "d" else bits
            total += bits * (int.from_bytes(noise[8 * column : 8 * column + 8], "little") | 1)
        sums.append(total % 2**64)
    return sums


@pytest.mark.parametrize(("dtype", "letter"), [(torch.float32, "f"), (torch.float64, "d")])
@pytest.mark.parametrize("tile", [3, 512])
def test_row_sums_are_exact_in_any_layout_and_tiling(monkeypatch, dtype, letter, tile):
    monkeypatch.setattr(watching, "_TILE_ON_CPU", tile)
    matrix = torch.randn(7, 10, dtype=dtype, generator=torch.Generator().manual_seed(0))
    for laid in (matrix, matrix.T.contiguous().T, matrix.repeat(1, 2)[:, 10:], matrix.bfloat16()):
        sums = [total % 2**64 for total in watching.row_sums(laid, dtype).tolist()]
        assert sums == plain_row_sums(laid.tolist(), letter)


@pytest.mark.parametrize("name", tiny.SMALL)
def test_every_family_has_one_that_use_does_not_change(tiny_model, folder_of, name):
    fresh = of(pathsum.load(folder_of(name), dtype="float64"))
    assert tiny_model(name).expand(tiny.IDS).total
    assert of(tiny_model(name)) == fresh


def exactly_random(tensors):
    """Normal numbers differ in their last digit from one processor to another."""
    generator = torch.Generator().manual_seed(0)
    for _, tensor in sorted(tensors, key=lambda pair: pair[0]):
        tensor.data = torch.randint(-64, 64, tensor.shape, generator=generator) / 64


def pinned_model(name, folder):
    if name in ("matrices", "chat"):
        eye = torch.eye(3)
        heads = [{"ov": 2 * eye, "qk": eye}, {"ov": eye, "pattern": torch.ones(3, 3).tril()}]
        model = pathsum.from_matrices(eye, -eye, [heads], tokens=list("abc"), positions=eye / 2)
        if name == "chat":
            tokens = {"eos_token": "c", "bos_token": "a"}
            model._loaded.vocabulary.template = ChatTemplate("{{ messages }}", tokens)
        return model
    if name != "toy-rotary":
        return pathsum.load(tiny.save(name, folder), device="cpu")
    config, tensors = tiny.toy_checkpoint(
        n_layers=1, positional_embedding_type="rotary", rotary_dim=4
    )
    del tensors["pos_embed.W_pos"]
    table = torch.arange(128.0).view(32, 4) / 128
    tensors |= {"blocks.0.attn.rotary_cos": table, "blocks.0.attn.rotary_sin": 1 - table}
    return pathsum.load(tiny.save_toy(folder, config, tensors), device="cpu")


@pytest.mark.parametrize("name", [*tiny.FAMILIES, *tiny.RECENT, *tiny.TOYS, *OTHERS])
def test_every_family_keeps_the_one_that_stored_runs_hold(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "randomise", exactly_random)
    model = pinned_model(name, tmp_path)
    assert " ".join(of(model)) == PINNED.get(name)
    assert of(copy.deepcopy(model)).weights == of(model).weights


def classes_within(annotation):
    if is_dataclass(annotation):
        for kind in (annotation, *annotation.__subclasses__()):
            yield kind
            for field in fields(kind):
                yield from classes_within(field.type)
    for argument in typing.get_args(annotation):
        yield from classes_within(argument)


def fields_read_by_the_schema(kind):
    read = set()

    class Spy:
        __class__ = kind

        def __getattr__(self, name):
            read.add(name)
            return {"name": mlp.GELU.name, "special_tokens": {}}.get(name)

    hashing._schema(Spy())
    return read


def test_the_schema_has_every_field_of_the_normal_form():
    # A blend is made only from two models, which are hashed before it is.
    kinds = {
        *classes_within(Transformer),
        Attention,
        DeltaNet,
        Gate,
        Lender,
        Compound,
        Experts,
        mlp.Neurons,
        mlp.CappedSwish,
        ChatTemplate,
    } - {Blend}
    for kind in kinds:
        names = {field.name for field in fields(kind) if not field.name.startswith("_")}
        if issubclass(kind, mlp.Activation):
            names -= {"name", "function", "gate"}  # Each is known by its name or its class.
        assert names - fields_read_by_the_schema(kind) == set(), kind


def test_each_scaling_of_rotary_has_its_own(tiny_model):
    names = ["llama-llama3", "llama-linear", "llama-dynamic", "llama-yarn"]
    assert len({of(tiny_model(name)).config for name in names}) == len(names)


@pytest.mark.parametrize("name", ["gpt_neox", "gpt_oss"])
def test_the_least_change_to_any_weight_shows(name):
    live = tiny.reference_model(name)
    seen = {of(pathsum.load(live))}
    for key, tensor in live.named_parameters():
        if "layers.0" in key:
            continue
        last = tensor.view(-1)[-1:]
        last.copy_(last.nextafter(last + 1))
        now = of(pathsum.load(live))
        assert now not in seen, key
        seen.add(now)
    assert len({one[1:] for one in seen}) == 1


def test_weights_that_only_change_places_or_signs_show():
    eye = torch.eye(4)
    matrices = [eye, eye.flip(0), eye[[1, 0, 2, 3]], -eye, eye * torch.tensor([-1, -1, 1, 1])]
    heads = [{"ov": matrix, "qk": eye} for matrix in matrices] + [{"ov": eye, "qk": -eye}]
    assert len({of(pathsum.from_matrices(eye, eye, [[head]])) for head in heads}) == len(heads)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", {"layer_norm_epsilon": 1e-4}),
        ("gpt2", {"activation_function": "gelu"}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("mistral", {"sliding_window": 4}),
        ("gpt_oss", {"swiglu_limit": 2.0}),
        ("phi3-longrope", {"original_max_position_embeddings": 8}),
    ],
)
def test_a_change_to_the_config_shows(tiny_model, tmp_path, name, change):
    other = pathsum.load(tiny.save(name, tmp_path, **change), dtype="float64")
    assert changed(of(tiny_model(name)), of(other)) == ["config"]


def test_a_change_to_the_tokenizer_shows(folder_of):
    def loaded(words, normalizer=None):
        tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
        if normalizer:
            tokenizer.normalizer = normalizer
        return pathsum.load(folder_of("gpt2"), tokenizer)

    first, chatty = of(loaded("?ab")), loaded("?ab")
    assert of(chatty) == first
    chatty._loaded.vocabulary.template = ChatTemplate("{{ messages }}", {})
    for other in (loaded("?ba"), loaded("?ab", normalizers.Lowercase()), chatty):
        assert changed(first, of(other)) == ["tokenizer"]


def test_how_the_weights_are_held_makes_no_difference(tmp_path, monkeypatch):
    tiny.reference_model("llama").bfloat16().save_pretrained(tmp_path)
    wide = pathsum.load(tmp_path)._loaded
    monkeypatch.setattr("pathsum.model.precision.free_memory", lambda device: 0)
    narrow = pathsum.load(tmp_path)._loaded
    assert (wide.weights.embed.dtype, narrow.weights.embed.dtype) == (torch.float32, torch.bfloat16)
    assert hashing.fingerprint(wide) == hashing.fingerprint(replace(narrow, name="a copy"))
