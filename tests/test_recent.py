"""Gated DeltaNet, gated attention, per-layer embeddings, shared keys and values, and scaled streams."""

import copy
import functools
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import asker
import pytest
import torch
from recent_enumeration import every_path
from transformers import AutoConfig, AutoModelForCausalLM

import pathsum
from pathsum import PathsumError
from pathsum.linear import deltanet as linear_deltanet
from pathsum.model import deltanet, generating
from pathsum.model.checkpoint import Checkpoint
from pathsum.model.config import Config
from pathsum.model.families import assemble

import tiny
from enumeration import assert_largest, assert_same, values_of

DISTINCT = ["qwen3_5_text", "qwen3_next", "gemma4_text", "gemma4_text-dense", "gemma4_text-experts"]
ONE_OF_EACH = ["qwen3_5_text", "gemma4_text"]
PROMPT, OTHER = [3, 17, 5, 11, 2, 8, 13], [3, 17, 9, 11, 20, 8, 13]
DIRECTION = torch.linspace(-1, 2, 12).double()

reference = functools.cache(tiny.reference_model)


@pytest.fixture(autouse=True)
def _chunks_of_two(monkeypatch, request):
    """So that the memory crosses from chunk to chunk even in a short prompt."""
    if "real_chunks" not in request.node.name:
        for module in (deltanet, linear_deltanet):
            monkeypatch.setattr(module, "CHUNK", 2)


def logits_of(name, ids):
    return reference(name)(torch.tensor([ids])).logits[0].double()


@pytest.mark.parametrize("name", tiny.RECENT)
def test_the_logits_are_those_of_transformers_from_files_and_from_memory(tiny_model, name):
    expected = logits_of(name, PROMPT)
    assert expected.std() > 0.1
    for model in (tiny_model(name), pathsum.load(reference(name), dtype="float64")):
        assert not model.info().notes[1:]
        found = model.expand(PROMPT).frozen(PROMPT, hold=())
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_long_prompt_in_real_chunks_equals_transformers_and_closes():
    live = tiny.reference_model("qwen3_5_text", max_position_embeddings=512)
    for layer in (0, 2):
        live.model.layers[layer].linear_attn.A_log -= 3
    ids = torch.randint(1, tiny.VOCAB, (400,), generator=torch.Generator().manual_seed(0)).tolist()
    other = [*ids[:140], 0, *ids[141:]]
    expected = live(torch.tensor([ids, other])).logits[:, -1, 7].tolist()
    paths = pathsum.load(live, dtype="float64").expand(ids, 7, contrast=other, raw=True)
    assert paths.total == pytest.approx(expected[0] - expected[1], abs=1e-4)
    assert abs(paths.error) < 1e-11
    assert paths.split("token").rows[0].value == pytest.approx(paths.total, abs=1e-11)
    # The first layer's memory reaches over two chunks.
    assert abs(float(paths.sum("input@140 > L0H*:V@399 > ..."))) > 1e-5


@pytest.mark.parametrize("contrast", [None, [3, 17, 6, 20, 2]], ids=["frozen", "contrast"])
@pytest.mark.parametrize(
    ("name", "view"), [*((name, "carry") for name in DISTINCT), ("gemma4_text", "step")]
)
def test_paths_equal_an_independent_enumeration(tiny_model, name, view, contrast):
    prompt = PROMPT[:5]
    values, ends = every_path(reference(name), prompt, contrast, DIRECTION, view)
    paths = tiny_model(name).expand(prompt, DIRECTION, contrast=contrast, mlp=view)
    assert paths.total == pytest.approx(ends[0] - (ends[1] if contrast else 0), abs=1e-9)
    assert sum(values.values()) == pytest.approx(paths.total, abs=1e-9)
    assert abs(paths.error) < 1e-11
    top = paths.top(20)
    assert_largest(top, values, 20)
    assert top.proven == name.startswith("gemma")
    assert all(row.value == pytest.approx(values[row.name]) for row in paths.top(5, prove=False))
    through, by_token, by_node = (defaultdict(float) for _ in range(3))
    for path, value in values.items():
        source, *steps = path.split(" > ")
        by_token[int(source.partition("@")[2])] += value
        for step in steps:
            through[step.partition("@")[0]] += value
            by_node[step] += value
    split = paths.split("through,port" if contrast else "through")
    assert_same(values_of(split), through)
    assert_same({row.position: row.value for row in paths.split("token")}, by_token)
    for node in sorted(by_node, key=lambda node: -abs(by_node[node]))[:6]:
        assert float(paths.sum(f"... > {node} > ...")) == pytest.approx(by_node[node], abs=1e-9)
    graph, along = paths.graph(8), defaultdict(float)
    for path, value in values.items():
        nodes = path.split(" > ")
        for sender, receiver in zip(nodes, [*nodes[1:], "target"], strict=True):
            unit, _, at = receiver.partition("@")
            head, _, port = unit.partition(":")
            own = sender.partition("@")[0].partition(":")[0] + "@" + sender.partition("@")[2]
            along[
                own, f"{head}@{at}" if at else head, port or ("V" if head[0] == "L" else None)
            ] += value
    assert len(graph.edges) > 8
    for edge in graph.edges:
        assert edge.value == pytest.approx(along[edge.sender, edge.receiver, edge.port], abs=1e-9)
    for family in paths.tree(8):
        assert family.value == pytest.approx(float(paths.sum(family.name)), abs=1e-9)


def tuned(model):
    loaded = model._loaded
    return pathsum.Model(replace(loaded, weights=asker.shuffled(loaded.weights), watch=None))


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize(
    "kind", ["tokens", "longer", "shorter", "blank", "edit", "edge", "input", "weights"]
)
def test_any_two_runs_close_forwards_and_backwards(tiny_model, name, kind):
    model = tiny_model(name)
    last = model.info().layers - 1
    asked = {
        "tokens": {"contrast": OTHER},
        "longer": {"contrast": [*OTHER[:3], 6, 7, *OTHER[3:]]},
        "shorter": {"contrast": [3, 17, 9, 8, 13]},
        "blank": {"blank": 3},
        "edit": {"edit": f"L0H0:V@3, L{last}H1:K@4, R1@2", "contrast": OTHER},
        "edge": {"edit": f"M0 -> L{last}H0, input -> M1", "contrast": OTHER},
        "input": {"edit": "input@2", "contrast": OTHER},
        "weights": {"contrast_model": tuned(model)},
    }[kind]
    paths = model.expand(PROMPT, 7, raw=True, **asked)
    assert abs(paths.total) > 1e-4
    assert abs(paths.error) < 1e-10
    for key in ("token", "head", "order"):
        assert sum(row.value for row in paths.split(key)) == pytest.approx(paths.total, abs=1e-10)
    same_as = {
        "longer": asked.get("contrast"),
        "shorter": asked.get("contrast"),
        "input": [3, 17, 9, *PROMPT[3:]],
    }
    if kind in same_as:
        expected = logits_of(name, PROMPT)[-1, 7] - logits_of(name, same_as[kind])[-1, 7]
        assert paths.total == pytest.approx(
            float(-expected if kind == "input" else expected), abs=1e-4
        )


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_exchanging_the_runs_negates_every_port(tiny_model, name):
    model, other = tiny_model(name), tuned(tiny_model(name))
    for forwards, backwards in (
        (model.expand(PROMPT, 7, contrast=OTHER), model.expand(OTHER, 7, contrast=PROMPT)),
        (
            model.expand(PROMPT, 7, contrast_model=other),
            other.expand(PROMPT, 7, contrast_model=model),
        ),
    ):
        negated = {row.name: -row.value for row in backwards.split("through,port")}
        assert_same(values_of(forwards.split("through,port")), negated)


@pytest.mark.parametrize(
    ("tensor", "port"),
    [("conv1d.weight", "QKV"), ("A_log", "D"), ("dt_bias", "D"), ("norm.weight", "G")],
)
def test_a_change_in_a_memorys_own_weights_starts_at_its_port(tiny_model, tensor, port):
    changed = tiny.reference_model("qwen3_5_text")
    changed.get_parameter(f"model.layers.2.linear_attn.{tensor}").mul_(1.5)
    paths = tiny_model("qwen3_5_text").expand(PROMPT, 7, contrast_model=changed)
    assert abs(paths.total) > 1e-4
    assert float(paths.sum(f"weights > L2H*:{port} > ...")) == pytest.approx(paths.total, abs=1e-11)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("contrast", [None, OTHER, [3, 17, 9, 8, 13]])
def test_whole_answers_share_a_pass_as_if_each_were_run_alone(tiny_model, name, contrast):
    def margin(prompt):
        def log_p(answer):
            logits = logits_of(name, [*prompt, *answer])[len(prompt) - 1 :].log_softmax(-1)
            return float(sum(logits[n, token] for n, token in enumerate(answer)))

        return log_p([4, 5, 6]) - log_p([7, 8, 9, 1])

    paths = tiny_model(name).expand(PROMPT, "4 5 6", versus="7 8 9 1", contrast=contrast)
    assert paths.total == pytest.approx(
        margin(PROMPT) - (margin(contrast) if contrast else 0), abs=1e-4
    )
    assert abs(paths.error) < 1e-10
    by_token = sum(row.value for row in paths.split("token"))
    assert by_token == pytest.approx(paths.total - paths.constant, abs=1e-10)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_padded_batch_gives_each_prompt_its_own_numbers(tiny_model, name):
    model = tiny_model(name)
    rows = [
        {"prompt": PROMPT, "contrast": OTHER, "target": 7},
        {"prompt": PROMPT[:6], "contrast": [3, 17, 9, 8], "target": 4},
        {"prompt": PROMPT[1:], "contrast": [17, 5, 1, 1, 1, 8, 13], "target": 2},
    ]
    expected = defaultdict(float)
    for row in rows:
        for each in model.expand(**row).split("through,port"):
            expected[each.name] += each.value / len(rows)
    assert_same(values_of(model.run(rows, by="through,port", pairs=True)), expected)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "qwen3_next"])
def test_generating_with_a_cache_equals_running_the_whole_prompt_again(tiny_model, name):
    model, prompts = tiny_model(name), [PROMPT, PROMPT[:2], PROMPT[3:4]]
    loaded = replace(model._loaded, end_tokens=frozenset)
    cases = [model.expand(prompt, 7)._run.case for prompt in prompts]
    for prompt, reply in zip(prompts, generating.generate(loaded, cases, 6), strict=True):
        assert (
            list(reply)
            == logits_of(name, [*prompt, *reply])[len(prompt) - 1 : -1].argmax(-1).tolist()
        )


@pytest.mark.parametrize("port", "VWDG")
def test_patching_a_memorys_port_equals_a_hook_on_transformers(tiny_model, port):
    live = reference("qwen3_5_text")
    matrix, columns = {
        "V": ("qkv", slice(23, 26)),
        "W": ("b", 1),
        "D": ("a", 1),
        "G": ("z", slice(3, 6)),
    }[port]

    def from_contrast(module, inputs, output):
        output[0, 4, columns] = output[1, 4, columns]

    with live.get_submodule(f"model.layers.0.linear_attn.in_proj_{matrix}").register_forward_hook(
        from_contrast
    ):
        patched = live(torch.tensor([PROMPT, OTHER])).logits[0, -1, 7]
    expected = float(patched - logits_of("qwen3_5_text", PROMPT)[-1, 7])
    assert abs(expected) > 1e-4
    (row,) = tiny_model("qwen3_5_text").patch(
        PROMPT, f"L0H1:{port}@4", target=7, contrast=OTHER, raw=True
    )
    assert row.value == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("view", ["carry", "step"])
def test_removing_a_path_or_an_edge_from_the_frozen_model_takes_away_its_value(
    tiny_model, name, view
):
    model = tiny_model(name)
    last = model.info().layers - 1
    paths = model.expand(PROMPT, DIRECTION, mlp=view)

    def removed(site):
        (row,) = model.patch(PROMPT, site, target=DIRECTION, ablation="zero", mlp=view)
        return row

    path = f"input@5 > L0H1@5 > L{last}H0@6"
    for site, pattern in {
        path: path.replace("input", "token"),
        f"input@5 > L{last}H0@6": f"token@5 > L{last}H0@6",
        "input@5": "token@5 > ...",
    }.items():
        assert abs(value := float(paths.sum(pattern))) > 1e-7
        assert -removed(site).frozen == pytest.approx(value, abs=1e-10)
    if view == "step" and "dense" not in name:
        value = float(paths.sum(f"... > L0H1 > L{last}H0 > ..."))
        assert -removed(f"L0H1 -> L{last}H0").frozen == pytest.approx(value, abs=1e-10)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("contrast", [OTHER, [3, 17, 9, 8, 13]])
def test_a_circuits_edges_carry_the_whole_difference(tiny_model, name, contrast):
    model = tiny_model(name)
    paths = model.expand(PROMPT, DIRECTION, contrast=contrast, mlp="step")
    every = model.circuit(PROMPT, target=DIRECTION, contrast=contrast, edges=10**4)
    assert every.total - every.empty == pytest.approx(paths.total, abs=1e-9)
    from_input = sum(edge.value for edge in every.edges if edge.sender == "input")
    assert from_input == pytest.approx(float(paths.sum("input > ...")), abs=1e-9)
    between_heads = [edge for edge in every.edges if edge.sender[0] == edge.receiver[0] == "L"]
    for edge in between_heads[:6] if len(contrast) == len(PROMPT) else ():
        pattern = f"... > {edge.sender} > {edge.receiver}:{edge.kind} > ..."
        assert edge.value == pytest.approx(float(paths.sum(pattern)), abs=1e-9)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_cutting_every_edge_from_the_input_gives_the_contrast(tiny_model, name):
    (row,) = tiny_model(name).patch(
        PROMPT, "input -> head, input -> mlp, input -> logits", target=DIRECTION, contrast=OTHER
    )
    expected = tiny_model(name).expand(OTHER, DIRECTION, contrast=PROMPT).total
    assert row.value == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_swap_in_the_frozen_model_is_the_sum_of_its_paths(tiny_model, name):
    model = tiny_model(name)
    paths, swapped = model.expand(PROMPT, DIRECTION), [*PROMPT[:3], 6, *PROMPT[4:]]
    a, b = model.embed(PROMPT), model.embed(swapped)
    assert (paths.frozen(a) - paths.frozen(a, hold=())).abs().max() < 1e-10
    assert (paths.frozen(a) - paths.frozen(b)).abs().max() > 1e-3
    torch.testing.assert_close(
        paths.frozen(a.lerp(b, 0.3)), paths.frozen(a).lerp(paths.frozen(b), 0.3)
    )
    assert abs(paths.swap(3, 6).error) < 1e-10


def test_a_swap_enters_no_mlp_that_is_a_source_by_its_per_layer_embedding(tiny_model):
    model = tiny_model("gemma4_text")
    paths, swapped = model.expand(PROMPT, DIRECTION, mlp="source"), [*PROMPT[:3], 6, *PROMPT[4:]]
    change = model.expand(swapped, 7).activation("R0@3") - paths.activation("R0@3")
    expected = float(paths.covector("R0@3") @ change)
    assert paths.swap(3, 6).frozen - paths.total == pytest.approx(expected)


def test_a_gate_has_no_covector_where_a_dictionary_replaces_the_heads(tiny_model):
    model = tiny_model("qwen3_5_text")
    dictionary = model.dictionary(torch.eye(12), "L1H*")
    paths = model.expand(PROMPT, 7, contrast=OTHER, dictionary=dictionary)
    assert not paths.covector("L1H0:G").any()


@pytest.mark.parametrize(("name", "head"), [("qwen3_5_text", "L1H1"), ("gemma4_text", "L3H1")])
def test_attention_is_explained_through_the_stream_that_it_really_reads(tiny_model, name, head):
    model = tiny_model(name)
    for paths in (model.expand(PROMPT, 7), model.expand(PROMPT, 7, contrast=OTHER)):
        for side in (paths.query(head, source=4), paths.key(head, source=4)):
            assert abs(side.total) > 1e-4
            assert abs(side.error) < 1e-10
    assert abs(model.expand(PROMPT, 7).attention(head, source=4).error) < 1e-10


@pytest.mark.parametrize(
    ("name", "ask", "message"),
    [
        ("qwen3_5_text", lambda m: m.expand(PROMPT, 7).top(3, prove=True), "no true bound"),
        (
            "qwen3_5_text",
            lambda m: m.expand(PROMPT, 7).attention("L0H1"),
            "Layer 0 has Gated DeltaNet",
        ),
        ("qwen3_5_text", lambda m: m.expand(PROMPT, 7).activation("L*H*:A"), "Layer 0 has Gated"),
        ("qwen3_5_text", lambda m: m.table("ov", "L2H0"), "Layer 2 has Gated DeltaNet"),
        ("qwen3_5_text", lambda m: m.patch(PROMPT, "L0H0@-1 ignores @2"), "Layer 0 has Gated"),
        (
            "qwen3_5_text",
            lambda m: m.patch(PROMPT, "L1H3", ablation="zero"),
            "layer 1 has heads 0-1",
        ),
        ("qwen3_5_text", lambda m: m.patch(PROMPT, "L1H0:D", ablation="zero"), r"and G|G \(gate\)"),
        ("qwen3_5_text", lambda m: m.expand(PROMPT, 7).sum("... > L0H0:D > ..."), "frozen run"),
        (
            "gpt2",
            lambda m: m.expand(PROMPT, 7, contrast=OTHER).sum("... > head:G"),
            "have the ports Q",
        ),
        (
            "gemma4_text",
            lambda m: m.patch(PROMPT, "M1 -> L3H0:K", ablation="zero"),
            "does not read",
        ),
        ("gemma4_text", lambda m: m.table("ov", "L2H0", "L3H0"), "keys and values from layer"),
        ("gemma4_text", lambda m: m.expand(PROMPT, 7).split("neuron"), "per-layer embedding"),
        (
            "gemma4_text",
            lambda m: m.expand(PROMPT, 7, dictionary=m.dictionary(torch.eye(12), "R2")),
            "go round",
        ),
    ],
)
def test_a_question_with_no_meaning_is_refused_by_name(tiny_model, name, ask, message):
    with pytest.raises(PathsumError, match=message):
        ask(tiny_model(name))


def test_each_port_of_a_memory_is_told_in_words(tiny_model):
    paths = tiny_model("qwen3_5_text").expand(PROMPT, 7, contrast=OTHER)
    words = {"Q": "looks up", "K": "the key under", "V": "stores", "W": "writes", "D": "forgets"}
    for port, word in words.items():
        assert word in str(paths.path(f"input@4 > L2H1:{port}@6"))
    assert "its gate" in str(paths.path("input@4 > L0H1:G@4 > L1H0:V@6"))
    assert {row.name[:2] for row in tiny_model("qwen3_5_text").heads()} == {"L1"}


# From copies of each config.json in other public projects. `layer_types` has only its first period, and
# what is for images and sound is left out.
PUBLISHED = json.loads(Path(__file__).with_name("recent_configs.json").read_text())


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_the_tensors_that_transformers_gives_it(name):
    values = copy.deepcopy(PUBLISHED[name])
    text = values.get("text_config", values)
    text["layer_types"] *= text["num_hidden_layers"] // len(text["layer_types"])
    text |= (
        {"num_experts": 16} if text.get("num_experts") else {}
    )  # All of them would take seconds.
    config, checkpoint = Config(values), Checkpoint(None, torch.float32, torch.device("cpu"))
    assemble(config, checkpoint)
    assert config.notes == config.unused_keys == []
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text))
    scalars = text["num_hidden_layers"] * name.startswith("gemma")
    assert checkpoint.parameters == theirs.num_parameters() + scalars


def test_an_adapter_on_a_memory_equals_peft(tiny_model):
    peft = pytest.importorskip("peft")
    modules = ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"]
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=modules, init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.reference_model("qwen3_5_text"), settings).eval()
    paths = pathsum.load(adapted, dtype="float64").expand(
        PROMPT, 7, contrast_model="base", raw=True
    )
    expected = (
        adapted(torch.tensor([PROMPT])).logits[0, -1, 7] - logits_of("qwen3_5_text", PROMPT)[-1, 7]
    )
    assert paths.total == pytest.approx(expected.item(), abs=2e-4)
    assert abs(paths.error) < 1e-10
