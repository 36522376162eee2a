"""Metrics and weighted targets in experiments, against plain hooks on transformers."""

import pytest
import torch

from pathsum import PathsumError

import tiny

OTHER = [3, 8, 20, 11]
WEIGHTS = {7: 2.0, 8: -0.5, 2: 1.0}


def weighted(values):
    return sum(weight * values[token] for token, weight in WEIGHTS.items())


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum()


# Options, and the same as a function of some logits and those of the untouched model.
METRICS = [
    ({"target": WEIGHTS}, lambda x, _: weighted(x - x.mean())),
    ({"target": WEIGHTS, "raw": True}, lambda x, _: weighted(x)),
    ({"target": WEIGHTS, "metric": "prob"}, lambda x, _: weighted(x.softmax(-1))),
    ({"target": WEIGHTS, "metric": "logprob"}, lambda x, _: weighted(x.log_softmax(-1))),
    ({"target": [7, 8], "metric": "logprob"}, lambda x, _: x.softmax(-1)[7:9].sum().log()),
    (
        {"target": 7, "versus": 2, "metric": "prob"},
        lambda x, _: x.softmax(-1)[7] - x.softmax(-1)[2],
    ),
    ({"metric": "kl"}, lambda x, own: own.softmax(-1) @ (own.log_softmax(-1) - x.log_softmax(-1))),
    ({"metric": entropy}, lambda x, _: entropy(x)),
]


@pytest.fixture(scope="module")
def logits():
    """On the prompt, on the contrast, and on the prompt with the first MLP's output zeroed."""
    model = tiny.reference_model("gpt2").double()
    found = [model(torch.tensor([ids])).logits[0, -1] for ids in (tiny.IDS, OTHER)]
    model.transformer.h[0].mlp.register_forward_hook(lambda module, x, y: 0 * y)
    return [*found, model(torch.tensor([tiny.IDS])).logits[0, -1]]


@pytest.mark.parametrize(("options", "plain"), METRICS)
def test_every_command_measures_the_metric(tiny_model, logits, options, plain):
    model = tiny_model("gpt2")
    whole, other, zeroed = (float(plain(each, logits[0])) for each in logits)
    assert min(abs(whole - other), abs(whole - zeroed)) > 1e-3
    patched = model.patch(tiny.IDS, "M0", "M1", **options)
    assert (patched.total, patched[0].after) == pytest.approx((whole, zeroed), abs=1e-9)
    assert (patched[0].direct is None) == ("metric" in options)
    circuit = model.circuit(tiny.IDS, contrast=OTHER, edges=10**6, **options)
    assert (circuit.total, circuit.empty, circuit.kept) == pytest.approx(
        (whole, other, whole), abs=1e-9
    )
    assert str(patched)
    assert ("heads (exact)" in str(circuit)) == (options.get("metric") is not entropy)
    if options.get("metric") is not entropy:
        assert circuit.path_share == pytest.approx(1)
        paths, run = (
            model.expand(tiny.IDS, contrast=OTHER, **options),
            model.run([tiny.IDS], contrast=OTHER, **options),
        )
        difference = other if options.get("metric") == "kl" else whole - other
        assert (paths.total, run.total, paths.error) == pytest.approx(
            (difference, difference, 0), abs=1e-9
        )


def test_a_frozen_run_weights_its_target_and_a_stored_one_knows_the_weights(tiny_model, tmp_path):
    model, file = tiny_model("gemma2"), tmp_path / "run.csv"
    alone = {token: model.expand(tiny.IDS, token).split("head") for token in WEIGHTS}
    split = model.expand(tiny.IDS, WEIGHTS).split("head")
    for read in (lambda r: r.total, lambda r: r.capped, lambda r: r["L1H0"].value):
        assert read(split) == pytest.approx(weighted({t: read(r) for t, r in alone.items()})) != 0
    assert model.run([tiny.IDS], target=WEIGHTS, output=file).total == pytest.approx(split.total)
    with pytest.raises(PathsumError, match=r"other options \(target\)"):
        model.run([tiny.IDS], target=WEIGHTS | {7: 1.0}, output=file)


def test_a_direction_and_a_tensor_of_ids_go_everywhere(tiny_model, tmp_path):
    model, direction, ids = tiny_model("gpt2"), torch.linspace(-1, 2, 12), torch.tensor(tiny.IDS)
    whole, other = (model.expand(each, direction).total for each in (tiny.IDS, OTHER))
    patched = model.patch(ids, "input", target=direction, contrast=torch.tensor(OTHER))
    circuit = model.circuit(ids, target=direction, contrast=OTHER, edges=5)
    run = model.run(ids, target=direction, output=tmp_path / "run.csv")
    assert [patched.total, circuit.total, run.total] == pytest.approx([whole] * 3)
    assert [patched[0].after, circuit.empty] == pytest.approx([other] * 2)
    assert whole != pytest.approx(other)
    assert "a direction" in str(patched)


def test_a_sweep_that_would_take_too_long_is_refused_first(tiny_model, monkeypatch):
    monkeypatch.setenv("PATHSUM_MAX_MINUTES", "1e-10")
    with pytest.raises(PathsumError, match="Patching 4 sites on 4 tokens would take"):
        tiny_model("gpt2").patch(tiny.IDS)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.expand(tiny.IDS, {7: "much"}), "must be a number"),
        (lambda m: m.expand(tiny.IDS, {}), "empty"),
        (lambda m: m.expand(tiny.IDS, WEIGHTS, 3), "negative ones"),
        (lambda m: m.expand(tiny.IDS, 3, WEIGHTS), "negative ones"),
        (lambda m: m.expand(tiny.IDS, contrast=OTHER, metric=entropy), "no sum of paths"),
        (lambda m: m.run([tiny.IDS], metric=entropy), "no sum of paths"),
        (lambda m: m.patch(tiny.IDS, metric=lambda logits: logits), "one finite number"),
        (lambda m: m.patch(tiny.IDS, target=3, metric="kl"), "no target"),
        (lambda m: m.patch(tiny.IDS, target=torch.ones(12), metric="prob"), "no `metric=`"),
        (
            lambda m: m.circuit(tiny.IDS, contrast=OTHER, metric=lambda x: x[0].item()),
            "no gradient",
        ),
        (lambda m: m.circuit(tiny.IDS, ablation="zero", metric="kl"), "no slope"),
    ],
)
def test_bad_metrics_and_weights_are_refused(tiny_model, ask, message):
    with pytest.raises(PathsumError, match=message):
        ask(tiny_model("gpt2"))
