"""Greedy replies: against transformers, and with a cache against whole passes."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from test_long_prompts import as_if_long

import pathsum
from pathsum import PathsumError
from pathsum.model import generating

import tiny
from autoencoders import fitted

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SITES = (
    *("M0", "R1@-1", "input", "L0H0", "L1H1:Q", "L0H1:K", "L0H0:V", "L1H0:O", "head ignores @1"),
    *("L0H0 -> L1H1:K", "input -> M1", "L0H1 > L1H0"),
)
ROWS = [
    {"prompt": tiny.IDS, "contrast": tiny.CONTRAST},
    {"prompt": [3, 8, 2, 17, 5, 11], "contrast": [3, 1, 2, 17, 6, 11]},
]
UNEQUAL = [
    {"prompt": [3, 8, 17, 5, 11], "contrast": [3, 17, 5, 9, 4, 11]},
    {"prompt": [3, 17, 5, 11], "contrast": [3, 9, 11]},
]


def theirs(model, ids, count):
    batch = torch.tensor([ids])
    found = model.generate(
        batch, attention_mask=torch.ones_like(batch), max_new_tokens=count, do_sample=False
    )
    return found[0, len(ids) :].tolist()


def endless(model):
    return pathsum.Model(replace(model._loaded, end_tokens=frozenset))


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_reply_is_that_of_transformers(tiny_model, name):
    reference = tiny.reference_model(name)
    for ids in (tiny.IDS, [9], [5, 1, 20, 4, 4, 7, 13]):
        reply = tiny_model(name).generate(ids, 12)
        assert [*reply.ids, *[0] * reply.finished] == theirs(reference, ids, 12)


@pytest.fixture
def last_rows(monkeypatch):
    """The logits that each token was chosen from. Those of a tiny model seldom change the choice."""
    seen, likeliest = [], generating._likeliest

    def watched(run, normed):
        rows = normed.reshape(len(run.cases), -1, normed.shape[-1])
        last = [-1 if run.added else case.length - 1 for case in run.cases]
        seen.append(run.model.weights.logits(rows[range(len(last)), last]))
        return likeliest(run, normed)

    monkeypatch.setattr(generating, "_likeliest", watched)
    return seen


@pytest.mark.parametrize("name", [*tiny.FAMILIES, "gelu", "solu", "shortformer"])
def test_each_tokens_logits_are_those_of_the_whole_text(tiny_model, last_rows, name):
    model = endless(tiny_model(name))
    ids = [*tiny.IDS, *model.generate(tiny.IDS, 6).ids]
    assert len(last_rows) == 6
    for stop, found in enumerate(last_rows, len(tiny.IDS)):
        whole = model.expand(ids[:stop]).activation("logits")[-1]
        torch.testing.assert_close(found[0], whole, atol=1e-9, rtol=0)


def test_a_given_pattern_is_followed_into_the_reply():
    # The head copies the token two before, which its fixed pattern finds.
    pattern = torch.eye(8).roll(-2, 1).tril()
    head = {"ov": 3 * torch.eye(3), "pattern": pattern}
    model = pathsum.from_matrices(torch.eye(3), torch.eye(3), [[head]], tokens="abc")
    assert model.generate("a b c") == "a b c a b"


def assert_cache_changes_nothing(monkeypatch, last_rows, ask):
    ask()
    cached, last_rows[:] = list(last_rows), []
    with monkeypatch.context() as patch:
        patch.setattr(generating, "_keys_hold", lambda *_: False)
        ask()
    assert len(cached) == len(last_rows) > 0
    for found, expected in zip(cached, last_rows, strict=True):
        torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    last_rows.clear()


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "phi3-longrope", "bloom", "gpt_oss"])
@pytest.mark.parametrize(
    ("rows", "options"),
    [(ROWS, {}), (UNEQUAL, {}), (UNEQUAL, {"reverse": True}), (ROWS, {"ablation": "zero"})],
)
def test_a_cache_changes_no_experiment(tiny_model, monkeypatch, last_rows, name, rows, options):
    model = endless(tiny_model(name))
    assert_cache_changes_nothing(
        monkeypatch, last_rows, lambda: model.patch(rows, *SITES, "L1H0:A", generate=4, **options)
    )


@pytest.mark.parametrize("long", [False, True])
def test_nor_any_other_replacement(tiny_model, tmp_path, monkeypatch, last_rows, long):
    model, other = endless(tiny_model("llama")), tiny.reference_model("llama")
    tiny.randomise(other.named_parameters(), seed=1)
    features = model.dictionary(fitted(model, "R1"), "R1")
    if long:
        as_if_long(monkeypatch)
    prompts = [row["prompt"] for row in ROWS]
    for rows, sites, options in (
        (ROWS, ["M0", "L1H0", "M0N1", "M0N1 -> M1N2"], {"ablation": "mean"}),
        (ROWS, ["M0", "L0H0:K"], {"ablation": "noise", "scale": 0.5}),
        (ROWS, ["L1F1"], {"dictionary": features}),
        (ROWS, ["L0H0"], {"keep": ["L0H0", "M1"]}),
        (prompts, ["L0H0", "M1"], {"contrast_model": other}),
    ):

        def ask(rows=rows, sites=sites, options=options):
            return model.patch(rows, *sites, generate=3, **options)

        assert_cache_changes_nothing(monkeypatch, last_rows, ask)


def test_each_new_token_is_one_row(tiny_model, prompts_run):
    model = endless(tiny_model("llama"))
    model.generate(tiny.IDS, 5)
    assert list(map(len, prompts_run)) == [4, 1, 1, 1, 1]
    lengths = []
    for count in (2, 9):
        prompts_run.clear()
        model.patch(tiny.IDS, "M0", contrast=tiny.CONTRAST, generate=count)
        lengths.append([len(ids) for ids in prompts_run if len(ids) > 1])
    assert lengths[0] == lengths[1]


def test_it_stops_at_the_generation_configs_tokens(tiny_model, tmp_path):
    ids = endless(tiny_model("gpt_neox")).generate(tiny.IDS, 12).ids
    end = next(n for n, token in enumerate(ids) if token != ids[0])
    live = tiny.reference_model("gpt_neox")
    live.generation_config.eos_token_id = [22, ids[end]]
    live.save_pretrained(tmp_path)
    assert theirs(live, tiny.IDS, 12) == list(ids[: end + 1])
    saved = pathsum.load(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    for model in (pathsum.load(live), saved):
        reply = model.generate(tiny.IDS)
        assert (reply.ids, reply.finished) == (ids[:end], True)
        assert model.patch(tiny.IDS, "M0", generate=12).generated == [reply]
    tiny.edit_config(tmp_path, eos_token_id=ids[0])
    assert pathsum.load(tmp_path).generate(tiny.IDS) == ""
    with pytest.raises(PathsumError, match="no reply to explain"):
        pathsum.load(tmp_path).expand_answer(tiny.IDS)


def test_a_damaged_generation_config_stops_only_a_reply(tmp_path):
    (tiny.save("gpt2", tmp_path) / "generation_config.json").write_text("{")
    model = pathsum.load(tmp_path)
    assert model.expand(tiny.IDS).total
    with pytest.raises(PathsumError, match=r"generation_config\.json"):
        model.generate(tiny.IDS)


def test_it_stops_where_the_context_is_full(tiny_model):
    model = endless(tiny_model("gpt2"))
    reply = model.generate([1] * 29)
    assert (len(reply.ids), reply.finished) == (3, False)
    assert "context is full" in model.expand_answer([1] * 29).top(1).notes[-1]
    with pytest.raises(PathsumError, match="no room for a reply"):
        model.generate([1] * 32)
    with pytest.raises(PathsumError, match="max_tokens is 0"):
        model.generate([1], 0)


def test_a_real_chat(real_model, shell):
    from harness import reference

    model, prompt = real_model(INSTRUCT), "Who wrote Hamlet? Answer in a sentence."
    reply, ids = (
        model.generate(prompt, 20, chat=True),
        model.expand(prompt, chat=True)._run.case.ids,
    )
    assert "Shakespeare" in reply
    assert [*reply.ids, 2] == theirs(reference(INSTRUCT), ids, 20)
    assert pickle.loads(pickle.dumps(reply)).ids == reply.ids
    found = json.loads(shell.text("generate", INSTRUCT, prompt, "--chat", "--json"))
    assert (found["text"], found["finished"]) == (reply, True)


def test_a_reply_keeps_its_own_tokens_in_its_own_model(gpt2):
    ids = [*gpt2._loaded.vocabulary.encode(" Par"), *gpt2._loaded.vocabulary.encode("is")]
    reply = gpt2._loaded.reply(ids)
    assert reply == " Paris"
    assert len(gpt2.expand_answer("It is in", reply)) == 2
    assert len(gpt2.expand_answer("It is in", type(reply)(" Paris", [5, 6]))) == 1
