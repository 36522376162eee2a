"""Edge scores against an enumeration of paths, and the choice of a circuit against plain hooks."""

import json
import random
from collections import defaultdict
from itertools import pairwise

import pytest
import torch

from pathsum import PathsumError, budget
from pathsum.circuits import experiment, search
from pathsum.many.means import dominance

import tiny
from enumeration import assert_same, values_of
from secant_enumeration import list_contrast

OTHER = [3, 8, 20, 11]
AIM = {"target": 7, "versus": 2}
EVERY_EDGE = 10**6


def edges_of(path):
    names = ["input", *(name for name, _ in path.nodes[1:]), "logits"]
    return [f"{sender.partition(':')[0]} -> {receiver}" for sender, receiver in pairwise(names)]


def pairs(count, seed=0):
    choose, rows = random.Random(seed), []
    for _ in range(count):
        prompt = choose.sample(range(tiny.VOCAB), choose.choice([4, 5]))
        rows.append({"prompt": prompt, "contrast": [prompt[0], (prompt[1] + 1) % 23, *prompt[2:]]})
    return rows


@pytest.mark.parametrize("name", [name for name in tiny.SMALL if name not in tiny.WITH_EXPERTS])
def test_an_edges_score_is_the_sum_of_the_paths_that_take_it(tiny_model, name):
    model = tiny_model(name)
    # A circuit measures a logit before any softcap, and the enumeration after it.
    aim = AIM | {"metric": "logprob" if name == "gemma2" else "logit"}
    listed = list_contrast(model, tiny.IDS, contrast=OTHER, view="step", **aim).paths
    expected = defaultdict(float)
    for path in listed:
        for edge in edges_of(path):
            expected[edge] += path.value
    whole = model.circuit(tiny.IDS, **aim, contrast=OTHER, edges=EVERY_EDGE)
    assert_same(values_of(whole.edges), expected)
    some = model.circuit(tiny.IDS, **aim, contrast=OTHER, edges=20)
    kept = {edge.name for edge in some.edges}
    inside = sum(path.value for path in listed if kept.issuperset(edges_of(path)))
    assert some.path_share == pytest.approx(inside / sum(path.value for path in listed), abs=1e-9)
    assert some.path_share != pytest.approx(whole.path_share)


@pytest.mark.parametrize("name", tiny.SMALL)
def test_scores_are_conserved_at_every_node_over_a_batch(tiny_model, name):
    circuit = tiny_model(name).circuit(pairs(5), **AIM, edges=EVERY_EDGE)
    entering, leaving = defaultdict(float), defaultdict(float)
    for edge in circuit.edges:
        entering[edge.receiver] += edge.value
        leaving[edge.sender] += edge.value
    assert entering.pop("logits") == pytest.approx(circuit.total - circuit.empty) != 0
    assert (circuit.path_share, circuit.faithfulness, circuit.kl) == pytest.approx(
        (1, 1, 0), abs=1e-9
    )
    # With experts, an MLP also sends the change in its routing.
    nodes = [node for node in entering if node[0] == "L" or name not in tiny.WITH_EXPERTS]
    assert [entering[node] for node in nodes] == pytest.approx([leaving[node] for node in nodes])


def test_kl_is_that_of_transformers_with_the_same_outputs_replaced(tiny_model):
    reference, seen = tiny.reference_model("gpt2").double(), {}
    mlp = reference.transformer.h[1].mlp
    whole = reference(torch.tensor([tiny.IDS])).logits[0, -1].log_softmax(-1)
    handle = mlp.register_forward_hook(lambda module, x, y: seen.update(output=y))
    empty = reference(torch.tensor([OTHER])).logits[0, -1].log_softmax(-1)
    handle.remove()
    mlp.register_forward_hook(lambda module, x, y: seen["output"])
    kept = reference(torch.tensor([tiny.IDS])).logits[0, -1].log_softmax(-1)
    circuit = tiny_model("gpt2").circuit(tiny.IDS, **AIM, contrast=OTHER, keep=["head", "M0"])
    expected = [float(whole.exp() @ (whole - other)) for other in (kept, empty)]
    assert [circuit.kl, circuit.empty_kl] == pytest.approx(expected, abs=1e-9)
    assert circuit.kept == pytest.approx(float(kept[7] - kept[2]), abs=1e-9)
    assert min(expected) > 1e-3


def test_prompts_held_out_choose_nothing_and_are_judged_alone(tiny_model, tmp_path):
    model, rows, file = tiny_model("gpt2"), pairs(30), tmp_path / "circuit.json"
    found = model.circuit(rows, **AIM, edges=12, output=file)
    order = list(range(30))
    random.Random(0).shuffle(order)
    held, others = ([rows[n] for n in some] for some in (order[:10], order[10:]))
    alone, trained = model.circuit(held, **AIM, keep=file), model.circuit(others, **AIM, edges=12)
    assert found.held_out["prompts"] == 10
    for key in ("faithfulness", "kl", "empty_kl", "interval"):
        assert found.held_out[key] == pytest.approx(getattr(alone, key))
    assert {e.name: e.value for e in found.edges} == pytest.approx(
        {e.name: e.value for e in trained.edges}
    )
    assert found.faithfulness == pytest.approx(model.circuit(rows, **AIM, keep=file).faithfulness)
    assert found.faithfulness != pytest.approx(alone.faithfulness)
    assert trained.held_out is model.circuit(rows, **AIM, edges=12, holdout=0).held_out is None
    assert "10 held out" in str(found)


def test_the_default_search_stops_early_and_says_so(tiny_model, monkeypatch):
    monkeypatch.setattr(search, "_FEWEST_EDGES", 2)
    monkeypatch.setattr(search, "FAITHFUL", 0.999)
    model = tiny_model("attn-only-2l")
    found = model.circuit(tiny.IDS, **AIM, contrast=OTHER)
    assert [size["edges"] for size in found.curve] == [2, 4, 8]
    assert "No circuit of up to 8 edges" in found.notes[0]
    assert "The sizes tried" in str(found)
    assert len(model.circuit(tiny.IDS, **AIM, contrast=OTHER, faithfulness=0.999).edges) > 8


def test_refining_finds_a_nearer_circuit_of_the_same_size(tiny_model):
    def miss(circuit):
        return abs(1 - circuit.faithfulness) + circuit.kl / circuit.empty_kl

    model, options = tiny_model("gpt2-deep"), {**AIM, "contrast": OTHER, "edges": 15}
    plain, refined = (model.circuit(tiny.IDS, **options, refine=each) for each in (False, True))
    assert len(refined.edges) == 15
    assert miss(refined) < 0.9 * miss(plain)


def test_a_circuit_can_be_written_out(tiny_model, shell, folder_of, tmp_path):
    model, options = tiny_model("gpt2"), {**AIM, "contrast": OTHER}
    written = ["input -> L0H1:V", "L0H1 -> L1H0:QK, L1H0 -> logits"]
    names = ["input->a0.h1<v>", "a0.h1->a1.h0<q>", "a0.h1->a1.h0<k>", "a1.h0->logits"]
    (tmp_path / "c.json").write_text(json.dumps({"edges": {n: {"in_graph": True} for n in names}}))
    by_hand, by_file = (
        model.circuit(tiny.IDS, **options, keep=k) for k in (written, tmp_path / "c.json")
    )
    assert (by_hand.edges, by_hand.kept) == (by_file.edges, by_file.kept)
    assert by_hand.kept != pytest.approx(by_hand.empty)
    assert model.patch(tiny.IDS, **options, keep=written)[0].after == pytest.approx(by_hand.kept)
    # With a head left out, every edge from it carries the contrast, as when it is patched.
    heads = model.circuit(tiny.IDS, **options, keep="L0H0, L1H*")
    assert heads.kept == pytest.approx(model.patch(tiny.IDS, "L0H1", **options)[0].after)
    assert "names no MLP" in heads.notes[0]
    printed = shell.json("circuit", folder_of("gpt2"), "3 17 5 11", "--keep", "L0H0, L1H*")
    assert len(printed["edges"]) == len(heads.edges)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "L0H0@1"}, "at all positions"),
        ({"keep": "input > L0H0"}, "cannot be part of a circuit"),
        ({"keep": []}, "empty list"),
        ({"keep": [3]}, "A site is text"),
        ({"keep": "nowhere.json"}, "nowhere.json"),
        ({"keep": "head", "refine": True}, "only measured"),
        ({"steps": 5}, "refine=True"),
        ({"refine": True, "steps": 10**9}, "Refining for .* fewer"),
        ({"holdout": 1}, "share from 0"),
        ({"ablation": torch.ones(12)}, "not a known ablation for a circuit"),
    ],
)
def test_bad_options_are_refused(tiny_model, options, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").circuit(tiny.IDS, contrast=OTHER, **options)


def test_a_prompt_that_dominates_a_mean_is_named():
    usual = [(line, 15 + line % 5) for line in range(19)]
    (note,) = dominance([*usual, (40, -821.0)], "total")
    assert "Line 40" in note
    assert "-821.000" in note
    assert not dominance(usual, "total")
    assert not dominance([*usual, (40, 30.0)], "total")


def test_a_patch_gives_each_prompts_change_by_line(tiny_model):
    model, rows = tiny_model("gpt2"), pairs(6)
    together, alone = (
        model.patch(rows, "M0", **AIM),
        [model.patch([row], "M0", **AIM) for row in rows],
    )
    assert together[0].changes == pytest.approx([one[0].value for one in alone])
    assert [each["total"] for each in together.totals] == pytest.approx(
        [one.total for one in alone]
    )
    assert "{:+.3f} to {:+.3f}".format(*together[0].interval) in str(together)


def test_long_experiments_say_so_first_and_a_long_sweep_is_refused(tiny_model, monkeypatch, capsys):
    model, rows = tiny_model("gpt2"), pairs(3)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    model.circuit(rows, **AIM)
    assert "will take" not in capsys.readouterr().err
    monkeypatch.setattr(budget, "_FLOPS_PER_THREAD", 1.0)
    with pytest.raises(PathsumError, match=r"Patching 4 sites on 5 tokens would take"):
        model.patch(rows, **AIM)
    monkeypatch.setenv("PATHSUM_MAX_MINUTES", "1e9")
    model.circuit(rows, **AIM)
    assert "A circuit for 3 prompts will take about" in capsys.readouterr().err
    model.patch(rows, **AIM)
    assert "Patching 4 sites in 3 prompts will take about" in capsys.readouterr().err


def test_a_prompts_several_contrasts_count_once_in_the_interval(tiny_model):
    """With two prompts there is one degree of freedom, whose quantile is 12.706."""
    rows, model = [{"prompt": tiny.IDS}, {"prompt": OTHER}], tiny_model("gpt2")
    both = model.circuit(rows, **AIM, edges=4)
    keep = [edge.name for edge in both.edges]
    alone = [model.circuit([row], **AIM, keep=", ".join(keep)) for row in rows]
    first, second = (
        (one.kept - one.empty) - both.faithfulness * (one.total - one.empty) for one in alone
    )
    half = 12.706 * abs(first - second) / 2 / abs(both.total - both.empty)
    expected = [both.faithfulness - half, both.faithfulness + half]
    assert both.interval == pytest.approx(expected, rel=1e-3)


def test_batches_shrink_to_the_memory_that_is_free(tiny_model, monkeypatch):
    rows = [{"prompt": tiny.IDS, "contrast": OTHER}, {"prompt": OTHER, "contrast": tiny.CONTRAST}]
    expected, sizes = tiny_model("gpt2").circuit(rows, **AIM, edges=4), set()
    contrast = experiment.contrast
    monkeypatch.setattr("pathsum.many.batches.free_memory", lambda device: 0)
    monkeypatch.setattr(
        experiment, "contrast", lambda *given: sizes.add(len(given[1])) or contrast(*given)
    )
    found = tiny_model("gpt2").circuit(rows, **AIM, edges=4)
    assert sizes == {1}
    assert found.kept == pytest.approx(expected.kept, abs=1e-12)
