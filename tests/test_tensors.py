"""Tensors and covectors out, and the logit lens."""

import pytest
import torch

from pathsum import PathsumError

import plain_model as plain
import tiny
from autoencoders import fitted
from enumeration import values_of
from secant_enumeration import both_runs, measured

IDS, CONTRAST = tiny.IDS, tiny.CONTRAST
close = torch.testing.assert_close


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma2", "solu"])
def test_activations_are_the_plain_models(tiny_model, name):
    model = tiny_model(name)
    weights = model._loaded.weights
    a, b = both_runs(weights, IDS, CONTRAST)
    frozen, both = model.expand(IDS, 7), model.expand(IDS, 7, contrast=CONTRAST)
    for paths, run, contrast in ((frozen, a, False), (both, a, False), (both, b, True)):
        heads, mlp, out_norm = run.attention[1], run.mlps[1], weights.blocks[1].mixer.out_norm
        expected = {
            "input": run.streams[0],
            "R*": torch.stack(run.streams),
            "R2@-1": run.streams[2][-1],
            "M1@1..2": mlp.output[1:3],
            "M1N*": plain.normed(weights.blocks[1].mlp.neurons.inner_norm, mlp.experts[0].hidden),
            "L1H1": plain.normed(out_norm, heads.by_head[1], heads.unnormed),
            "L1H*:Q": heads.sides[plain.QUERY].transpose(0, 1),
            "L1H1:K": heads.sides[plain.KEY][1],
            "L1H0:V@2": heads.sides[plain.VALUE][0, 2],
            "L1H1:O": (heads.pattern @ heads.sides[plain.VALUE])[1],
            "L1H1:A": heads.pattern[1],
            "L1H*:A@3": heads.pattern[:, 3],
            "head:A": torch.stack([each.pattern for each in run.attention]),
            "logits": run.logits,
        }
        expected |= {"M1N3": expected["M1N*"][:, 3], "M1N2-4@1": expected["M1N*"][1, 2:5]}
        for site, tensor in expected.items():
            close(paths.activation(site, contrast=contrast), tensor, msg=site)
            if paths is both:
                assert paths.covector(site).shape == tensor.shape


def test_a_tensor_is_the_callers_own(tiny_model):
    paths = tiny_model("gpt2").expand(IDS, 7)
    before = values_of(paths.split("head")), paths.covector("R1")
    for site in ("R1", "L1H1:A", "L0H0:V", "M0"):
        paths.activation(site).zero_()
        paths.covector(site).zero_()
    assert values_of(paths.split("head")) == pytest.approx(before[0])
    close(paths.covector("R1"), before[1])


@pytest.mark.parametrize("metric", ["logit", "logprob", "kl"])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma2", "olmoe"])
def test_a_change_times_its_covector_is_the_paths_through_it(tiny_model, name, metric):
    model, target = tiny_model(name), None if metric == "kl" else 7
    paths = model.expand(IDS, target, contrast=CONTRAST, metric=metric, mlp="step")
    through = {row.name: row.value for row in paths.split("through,port")}

    def worth(site):
        change = paths.activation(site) - paths.activation(site, contrast=True)
        return float((change * paths.covector(site)).sum())

    for site in ("R2", "logits", *(() if name == "olmoe" else ("input", "R1"))):
        assert worth(site) == pytest.approx(paths.total)
    for head in ("L0H1", "L1H0"):
        q, k, v = (through[f"{head}:{port}"] for port in "QKV")
        found = [worth(f"{head}:{part}") for part in "QKVAO"]
        assert found == pytest.approx([q, k, v, q + k, q + k + v], abs=1e-10)
        if name != "gemma2":
            assert worth(head) == pytest.approx(q + k + v)
    if name != "olmoe":
        assert [worth("M0"), worth("M0N*")] == pytest.approx([through["M0"]] * 2)
        assert worth("M0N3") == pytest.approx(paths.split("neuron")["M0N3"].value)


def test_a_frozen_covector_is_the_gradient_of_the_frozen_run(tiny_model):
    model = tiny_model("gpt2")
    paths = model.expand(IDS, 7, 2)
    embeddings = model.embed(IDS)
    step = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)).double()
    moved = paths.frozen(embeddings + step) - paths.frozen(embeddings)
    assert float((paths.covector("input") * step).sum()) == pytest.approx(
        float(moved[-1, 7] - moved[-1, 2])
    )
    assert float((paths.covector("logits") * paths.activation("logits")).sum()) == pytest.approx(
        paths.total
    )
    by_source = model.expand(IDS, 7, 2, mlp="source")
    shares = by_source.activation("M0N*") * by_source.covector("M0N*")
    assert float(shares[:, 4].sum()) == pytest.approx(by_source.split("neuron")["M0N4"].value)


def test_a_features_covector_gives_its_share_and_later_ones_are_worth_nothing(tiny_model):
    model = tiny_model("gpt2")
    paths = model.expand(IDS, 7, dictionary=model.dictionary(fitted(model, "M0"), "M0"))
    shares = (paths.activation("L0F*") * paths.covector("L0F*")).sum(0)
    rows = {row.number: row.value for row in paths.split("feature")}
    assert shares.tolist() == pytest.approx([rows.get(n, 0) for n in range(7)])
    assert paths.covector("M0").any()
    assert not paths.covector("M0N*").any()
    heads = model.expand(IDS, 7, dictionary=model.dictionary(fitted(model, "L0H*:O"), "L0H*:O"))
    assert [bool(heads.covector(s).any()) for s in ("L0H0", "L0H0:O", "L0H0:V")] == [
        True,
        True,
        False,
    ]
    later = model.expand(IDS, 7, dictionary=model.dictionary(fitted(model, "R1"), "R1"))
    assert later.covector("R*").flatten(1).any(1).tolist() == [False, True, True]
    early = model.expand(IDS, "M0N1")
    assert early.covector("L0H0").any()
    assert not any(early.covector(site).any() for site in ("M0", "R1", "L1H*:V", "M1N*"))


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_the_logit_lens_reads_an_earlier_stream_through_the_final_norm(tiny_model, name):
    model = tiny_model(name)
    weights = model._loaded.weights
    uncapped = [
        plain.affine(weights.unembed, plain.normed(weights.final_norm, run.streams[1]))[-1]
        for run in both_runs(weights, IDS, CONTRAST)
    ]
    paths = model.expand(IDS, 7, 2, layer=1)
    assert (paths.total, paths.error) == pytest.approx((float(uncapped[0][7] - uncapped[0][2]), 0))
    assert {row.name for row in paths.split("head")} == {"input", "L0H0", "L0H1", "M0"}
    logits = [plain.softcapped(weights.softcap, each) for each in uncapped]
    for metric in ("logit", "logprob", "prob"):
        paths = model.expand(IDS, 7, layer=1, contrast=CONTRAST, metric=metric)
        assert paths.ends == pytest.approx(
            [measured(x, logits[0], metric, 7, None) for x in logits]
        )
        assert paths.error == pytest.approx(0, abs=1e-10)
    assert "logit lens" in paths.explain(3).target
    assert model.expand(IDS, 7, layer=2).total == pytest.approx(model.expand(IDS, 7).total)


def test_the_lens_on_gpt2(gpt2):
    paths = gpt2.expand("When Anna and Tom met, Tom gave a pen to", " Anna", " Tom", layer=9)
    assert paths.total == pytest.approx(2.118, abs=1e-3)


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda m: m.expand(IDS).activation("L0H0 > L1H1"), "not one tensor"),
        (lambda m: m.expand(IDS).activation("L0H0:QK"), "not one tensor"),
        (lambda m: m.expand(IDS).activation("R3"), "R2 is the last"),
        (lambda m: m.expand(IDS).activation("R1@9"), "Position 9"),
        (lambda m: m.expand(IDS).activation("R1", contrast=True), "no second run"),
        (lambda m: m.expand(IDS).covector("L0H0:Q"), "attention is held"),
        (lambda m: m.expand(IDS, layer=1).covector("logits"), "not read from the logits"),
        (lambda m: m.expand(IDS, 7, layer=3), "from 0 to 2"),
    ],
)
def test_bad_names_are_refused(tiny_model, ask, words):
    with pytest.raises(PathsumError, match=words):
        ask(tiny_model("gpt2"))
