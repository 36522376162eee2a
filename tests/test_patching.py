"""Interventions, against the same ones made with plain hooks on transformers."""

import json

import pytest
import torch
from test_real_models import DIFFERENCES

from pathsum import PathsumError
from pathsum.circuits import patching
from pathsum.circuits.scores import estimated_scores
from pathsum.edits import replacements
from pathsum.edits.graph import Graph
from pathsum.linear.run import freeze
from pathsum.model.cases import Case
from pathsum.model.forward import Hooks
from pathsum.model.recording import record_from
from pathsum.model.runs import Run
from pathsum.model.units import Unit

import indirect_object
import tiny

OTHER = [3, 8, 20, 11]
AIM = {"target": 7, "versus": 2}


class Hooked:
    """A tiny GPT-2 of transformers, with two heads of width 6."""

    def __init__(self):
        self.model = tiny.reference_model("gpt2").double()
        self.blocks = self.model.transformer.h

    def run(self, ids, before=None, after=None):
        """The target, and each module's input and output. Hooks map a module to an edit."""
        seen, handles = {}, []
        for module, edit in (before or {}).items():
            handles.append(
                module.register_forward_pre_hook(lambda m, x, edit=edit: edit(x[0].clone()))
            )
        for module, edit in (after or {}).items():
            handles.append(module.register_forward_hook(lambda m, x, y, edit=edit: edit(y.clone())))
        for module in self.model.modules():
            handles.append(module.register_forward_hook(lambda m, x, y: seen.update({m: (x, y)})))
        logits = self.model(torch.tensor([ids])).logits[0, -1]
        for handle in handles:
            handle.remove()
        return float(logits[7] - logits[2]), seen

    def head(self, seen, layer, head):
        projection, own = self.blocks[layer].attn.c_proj, slice(6 * head, 6 * head + 6)
        return seen[projection][0][0][..., own] @ projection.weight[own]


def put(index, values):
    def edit(tensor):
        tensor[index] = values[index]
        return tensor

    return edit


def test_an_edited_run_leaves_the_trace_of_the_edited_model(tiny_model):
    class WithoutAnMlp(Hooks):
        def write(self, part, inner):
            return 0 * inner if part == Unit("mlp", 0) else inner

    hooked, run = Hooked(), Run(tiny_model("gpt2")._loaded, [Case(tuple(tiny.IDS), (), 3)])
    _, seen = hooked.run(tiny.IDS, after={hooked.blocks[0].mlp: torch.zeros_like})
    edited = record_from(run.trace, 0, WithoutAnMlp())
    torch.testing.assert_close(edited.mlps[1].output, seen[hooked.blocks[1].mlp][1])
    torch.testing.assert_close(
        run.output_under(WithoutAnMlp()), seen[hooked.model.transformer.ln_f][1]
    )


def test_heads_and_mlps_at_chosen_positions(tiny_model):
    hooked = Hooked()
    projection, mlp = hooked.blocks[0].attn.c_proj, hooked.blocks[1].mlp
    clean, other = hooked.run(tiny.IDS)[1], hooked.run(OTHER)[1]
    z, output = clean[projection][0][0], clean[mlp][1]
    value_bias = hooked.blocks[0].attn.c_attn(hooked.blocks[0].ln_1.bias)[24:]
    replacements = {
        "contrast": (other[projection][0][0], other[mlp][1]),
        "zero": (value_bias.expand_as(z), 0 * output),
        "mean": (z[:, 1:].mean(1).expand_as(z), output[:, 1:].mean(1).expand_as(output)),
    }
    for ablation, (heads, neurons) in replacements.items():
        edits = (
            {projection: put((0, slice(1, 3), slice(6, 12)), heads)},
            {mlp: put((0, 3), neurons)},
        )
        expected = [hooked.run(tiny.IDS, *hooks)[0] for hooks in (edits[:1], ({}, edits[1]), edits)]
        sites, contrast = (
            ("L0H1@1..2", "M1@-1", 'L0H1@1..2, M1@"11"'),
            OTHER if ablation == "contrast" else None,
        )
        result = tiny_model("gpt2").patch(
            tiny.IDS, *sites, **AIM, ablation=ablation, contrast=contrast
        )
        assert [row.after for row in result] == pytest.approx(expected, abs=1e-9)
        assert min(abs(row.value) for row in result) > 1e-4


@pytest.mark.parametrize("kind", "QKV")
def test_an_edge_into_a_query_key_or_value(tiny_model, kind):
    hooked = Hooked()
    block, (_, clean), (_, other) = hooked.blocks[1], hooked.run(tiny.IDS), hooked.run(OTHER)
    change = hooked.head(other, 0, 0) - hooked.head(clean, 0, 0)
    change[:, :2] = 0
    projected = block.attn.c_attn(block.ln_1(clean[block.ln_1][0][0] + change))
    first = 12 * "QKV".index(kind) + 6
    expected, _ = hooked.run(
        tiny.IDS, after={block.attn.c_attn: put((..., slice(first, first + 6)), projected)}
    )
    (row,) = tiny_model("gpt2").patch(tiny.IDS, f"L0H0@2..3 -> L1H1:{kind}", **AIM, contrast=OTHER)
    assert row.after == pytest.approx(expected, abs=1e-9)
    assert abs(row.value) > 1e-5
    assert (abs(row.frozen) > 1e-9) == (kind == "V")


def test_one_path_is_patched_alone(tiny_model):
    hooked = Hooked()
    block, final = hooked.blocks[1], hooked.model.transformer.ln_f
    (_, clean), (_, other) = hooked.run(tiny.IDS), hooked.run(OTHER)
    change = (hooked.head(other, 0, 0) - hooked.head(clean, 0, 0)) * torch.tensor([0, 0, 1, 0])[
        :, None
    ]
    projected = block.attn.c_attn(block.ln_1(clean[block.ln_1][0][0] + change))
    _, moved = hooked.run(tiny.IDS, after={block.attn.c_attn: put((..., slice(30, 36)), projected)})
    arriving = hooked.head(moved, 1, 1) - hooked.head(clean, 1, 1)
    expected, _ = hooked.run(tiny.IDS, before={final: lambda x: x + arriving})
    (row,) = tiny_model("gpt2").patch(
        tiny.IDS, "L0H0@2 > L1H1@3", **AIM, contrast=OTHER, mlp="step"
    )
    assert row.after == pytest.approx(expected, abs=1e-9)
    assert abs(row.value) > 1e-5


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama-biases", "gemma2", "mixtral", "solu"])
def test_frozen_and_direct_effects_are_sums_of_paths(tiny_model, name):
    model = tiny_model(name)
    paths, stepped = model.expand(tiny.IDS, **AIM), model.expand(tiny.IDS, **AIM, mlp="step")
    sweep, through, direct = (
        model.patch(tiny.IDS, **AIM),
        paths.split("through"),
        paths.split("head"),
    )
    assert len(sweep) == 4
    for row in sweep:
        assert (row.frozen, row.direct) == pytest.approx(
            (-through[row.name].value, -direct[row.name].value)
        )
    cases = [
        (paths, "L0H1@2 > L1H0@3", "... > L0H1@2 > L1H0@3"),
        (stepped, "L0H1 > L1H0 ", "... > L0H1 > L1H0"),
        (stepped, "L0H1 > M1", "... > L0H1 > M1"),
        (stepped, "L0H1 -> L1H0", "... > L0H1 > L1H0 > ..."),
    ]
    for expansion, site, pattern in cases:
        (row,) = model.patch(tiny.IDS, site, **AIM, mlp=expansion.top(1).mlp)
        assert row.frozen == pytest.approx(-float(expansion.sum(pattern)))


@pytest.mark.parametrize("name", tiny.SMALL)
def test_all_edges_patched_is_the_contrast_and_scores_add_up_to_the_difference(tiny_model, name):
    model = tiny_model(name)
    loaded, graph = model._loaded, Graph(model._loaded.weights)
    batch = freeze(loaded, [Case(tuple(tiny.IDS), (), 3, (7,), (2,), contrast=tuple(OTHER))])
    other = replacements.FromContrast(batch.real)

    def kept(edges):
        return float(batch.readout.measure(patching.kept(batch, graph, edges, other)))

    total, contrasted = (model.expand(ids, **AIM).total for ids in (tiny.IDS, OTHER))
    assert kept(graph.edges) == pytest.approx(total)
    only_input = graph.edges.clone()
    only_input[:, 0] = False
    assert kept(only_input) == pytest.approx(contrasted)
    assert model.patch(tiny.IDS, "input", **AIM, contrast=OTHER)[0].after == pytest.approx(
        contrasted
    )
    # The input's edges, integrated finely enough, carry the whole difference. Routing is not smooth.
    if name in ("gpt2", "gpt_neox", "qwen3", "bloom", "shortformer"):
        scores = estimated_scores(batch, graph, other, [(n + 0.5) / 24 for n in range(24)])
        assert sum(float(each.scores[..., 0].sum()) for each in scores) == pytest.approx(
            total - contrasted, abs=0.01
        )
    assert len(model.circuit(tiny.IDS, **AIM, edges=5).edges) == 5


def test_a_circuit_is_written_read_and_scored(tiny_model, tmp_path):
    model, file = tiny_model("gpt2"), tmp_path / "circuit.json"
    found = model.circuit(tiny.IDS, **AIM, contrast=OTHER, edges=14, output=file)
    stored = json.loads(file.read_text())
    assert stored["cfg"] == {"n_layers": 2, "n_heads": 2, "parallel_attn_mlp": False, "d_model": 12}
    assert len(stored["edges"]) == 6 + 3 + 24 + 6 + 7
    assert {"input->a0.h1<q>", "a0.h1->m0", "m1->logits"} <= set(stored["edges"])
    again = model.circuit(tiny.IDS, **AIM, contrast=OTHER, keep=file)
    assert (again.edges, again.faithfulness) == (found.edges, found.faithfulness)
    assert model.patch(tiny.IDS, **AIM, contrast=OTHER, keep=file)[0].after == pytest.approx(
        found.kept
    )
    assert found.faithfulness == pytest.approx(
        (found.kept - found.empty) / (found.total - found.empty)
    )


def test_a_circuit_grows_until_it_is_faithful(tiny_model):
    found = tiny_model("attn-only-2l").circuit(tiny.IDS, **AIM, contrast=OTHER, faithfulness=0.999)
    assert abs(1 - found.faithfulness) <= 0.001
    assert all(abs(1 - step["faithfulness"]) > 0.001 for step in found.curve[:-1])
    assert [row.value for row in found] == sorted((row.value for row in found), reverse=True)


def test_many_prompts_give_the_mean_of_each_alone(tiny_model):
    model, prompts = tiny_model("olmoe"), [tiny.IDS, [1, 2, 3], OTHER, [4] * 9]
    sites = ("L0H1@-2", "M0 -> L1H0:K", "input@1 > L1H1")
    together, alone = model.patch(prompts, *sites), [model.patch(ids, *sites) for ids in prompts]
    for index, row in enumerate(together):
        for key in ("value", "frozen"):
            assert row[key] == pytest.approx(sum(one[index][key] for one in alone) / 4)


def test_published_effect_of_zeroing_a_name_mover(gpt2):
    """From TransformerLens's Exploratory Analysis demo (commit 52c42edd)."""
    rows = [
        dict(zip(("prompt", "target", "versus"), case[:3], strict=True)) for case in DIFFERENCES
    ]
    result = gpt2.patch(rows, "L9H9@-1")
    assert result.total == pytest.approx(3.552, abs=1e-3)
    assert (result[0].after, result.total + result[0].direct) == pytest.approx(
        (2.92, 0.57), abs=5e-3
    )


def test_the_published_indirect_object_circuit_is_found(gpt2):
    rows = indirect_object.prompts(18)
    heads, classes, _ = indirect_object.published(gpt2.circuit(rows, edges=400, bos=False))
    assert (heads >= 20, classes) == (True, 7)
    assert (
        indirect_object.published(gpt2.circuit([rows[0] | {"contrast": None}], edges=50))[0] >= 15
    )


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("L1H0 -> L0H0:Q", {}, "no such edge"),
        ("L0H0 -> L1H0:X", {}, "A port is Q, K or V"),
        ("L1H0 > L0H0", {}, "comes after"),
        ("...", {}, "cannot be patched"),
        ("L0H0@9", {}, "positions 0 to 3"),
        ("L0H0", {"ablation": "contrast"}, "no contrast"),
        ("L0H0 > M1", {"each": True}, "cannot be swept"),
    ],
)
def test_bad_sites_are_refused(tiny_model, site, options, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").patch(tiny.IDS, site, **options)


@pytest.mark.parametrize(
    ("circuit", "message"),
    [
        ({"nodes": {}}, "not a circuit"),
        ({"edges": {"m0->logits": 1}}, "not a circuit"),
        ({"edges": {}, "cfg": {"n_layers": 12}}, "n_layers 12"),
        ({"edges": {"a9.h9->logits": {"in_graph": True}}}, "does not have"),
    ],
)
def test_bad_circuit_files_are_refused(tiny_model, tmp_path, circuit, message):
    (tmp_path / "circuit.json").write_text(json.dumps(circuit))
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").circuit(tiny.IDS, keep=tmp_path / "circuit.json")
