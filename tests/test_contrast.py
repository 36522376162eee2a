"""The difference between two prompts as a sum of paths: totals, targets, blanks and bad input."""

import json
import math

import pytest
import torch

import pathsum
from pathsum import PathsumError

import tiny
from enumeration import assert_largest, assert_same, merged, values_of
from secant_enumeration import both_runs, list_contrast, measured

LONGER = [3, 17, 5, 11, 0, 22, 5, 9, 14]
LONGER_CONTRAST = [3, 17, 8, 11, 0, 22, 1, 9, 14]
METRICS = [
    ("logit", 7, None),
    ("logit", [7, 8], [1, 2, 4]),
    ("logprob", 7, None),
    ("logprob", [7, 8], [1, 2]),
    ("prob", [7, 8], None),
    ("prob", 7, [1, 2]),
    ("kl", None, None),
]
LOGIT_AND_KL = [METRICS[0], METRICS[-1]]
EMBED, UNEMBED = [[1, 0], [0, 1], [1, 1], [-1, 2]], [[1, 0, 0, 2], [0, 1, 0, -1.5]]
NAMES = ["a", "b", "c", "d"]
OV, QK = [[0.5, 1], [1, -0.25]], torch.tensor([[0.5, 2], [-1, 0.25]])


def assert_agrees(paths, listing, k=25):
    """The ends, the number of paths and the k largest are those of the listing."""
    assert abs(listing.total) > 1e-6
    assert paths.ends == pytest.approx(listing.ends, abs=1e-9)
    assert paths.total == pytest.approx(listing.total, abs=1e-9)
    assert paths.constant == 0
    assert abs(paths.error) < 1e-9
    values = merged(listing.paths)
    # A path that should be zero may be rounded to anything tiny, so those are not asked for.
    k = min(k, sum(abs(value) > 1e-9 for value in values.values()))
    top = paths.top(k, prove=True)
    assert top.proven
    assert top.count == len(values)
    assert_largest(top, values, k)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_metrics_are_the_difference_of_two_runs_of_transformers(tiny_model, name):
    own, other = tiny.reference_model(name)(torch.tensor([LONGER, LONGER_CONTRAST])).logits[:, 6]
    # A metric sees only the logits, so families differ in it only by their softcap.
    for metric, target, versus in METRICS if name in ("gpt2", "gemma2") else LOGIT_AND_KL:
        ends = [measured(logits, own, metric, target, versus) for logits in (own, other)]
        paths = tiny_model(name).expand(
            LONGER, target, versus, contrast=LONGER_CONTRAST, metric=metric, at=6
        )
        assert abs(ends[0] - ends[1]) > 2e-4
        assert paths.ends == pytest.approx(ends, abs=1e-4)
        assert paths.total == pytest.approx(ends[0] - ends[1], abs=1e-4)
        assert float(paths.sum("...")) == pytest.approx(paths.total, abs=1e-9)
        assert abs(paths.error) < 1e-9


@pytest.mark.parametrize(
    ("name", "view"),
    [
        *((name, "carry") for name in tiny.SMALL),
        *((name, view) for name in ("gpt2", "gpt_neox", "gpt_oss") for view in ("source", "step")),
    ],
)
def test_paths_add_up_and_the_largest_are_those_of_enumeration(tiny_model, name, view):
    model = tiny_model(name)
    assert_agrees(
        model.expand(tiny.IDS, 7, contrast=tiny.CONTRAST, mlp=view),
        list_contrast(model, tiny.IDS, 7, contrast=tiny.CONTRAST, view=view),
    )


@pytest.mark.parametrize(("metric", "target", "versus"), METRICS)
@pytest.mark.parametrize("name", ["gelu", "gemma2"])
def test_each_metric_has_the_paths_of_enumeration(tiny_model, name, metric, target, versus):
    model, options = tiny_model(name), {"contrast": tiny.CONTRAST, "metric": metric, "at": 2}
    assert_agrees(
        model.expand(tiny.IDS, target, versus, **options),
        list_contrast(model, tiny.IDS, target, versus, **options),
    )


@pytest.mark.parametrize(
    "question",
    [
        {"target": 7, "raw": True},
        *({"target": torch.linspace(-1, 2, 12), "layer": layer} for layer in (0, 1, 2, None)),
    ],
)
def test_a_raw_logit_or_a_direction_has_the_paths_of_enumeration(tiny_model, question):
    model, options = tiny_model("gpt2"), {"contrast": tiny.CONTRAST, **question}
    assert_agrees(model.expand(tiny.IDS, **options), list_contrast(model, tiny.IDS, **options))


@pytest.mark.parametrize(
    ("ids", "where", "positions"),
    [
        (tiny.IDS, 0, [0]),
        (tiny.IDS, 2, [2]),
        (tiny.IDS, "1..2", [1, 2]),
        (tiny.IDS, "all", [0, 1, 2, 3]),
        ([0, 17, 5, 11], "all", [1, 2, 3]),
    ],
)
@pytest.mark.parametrize("name", ["bloom", "gemma"])
def test_a_blank_is_the_mean_embedding(tiny_model, name, ids, where, positions):
    model = tiny_model(name)
    paths = model.expand(ids, 7, blank=where)
    assert paths.contrast == ["<blank>" if j in positions else str(ids[j]) for j in range(4)]
    assert_agrees(paths, list_contrast(model, ids, 7, blank=positions))


def test_every_result_names_the_contrast_its_ends_and_its_metric(tiny_model):
    model, options = tiny_model("gpt2"), {"contrast": tiny.CONTRAST, "metric": "logprob"}
    paths = model.expand(tiny.IDS, 7, **options)
    ends = list_contrast(model, tiny.IDS, 7, **options).ends
    assert all(ends)
    assert paths.contrast == ["3", "9", "5", "20"]
    for result in (
        paths.explain(),
        paths.top(3),
        paths.split("port"),
        paths.split("path"),
        paths.sum("..."),
        paths.tree(3),
        paths.path("input@1 > L0H1:K@3"),
    ):
        assert (result.contrast, result.metric, result.constant) == (paths.contrast, "logprob", 0)
        assert result.ends == pytest.approx(ends, abs=1e-9)
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["ends"] == result.ends
        assert f"{ends[0] - ends[1]:+.3f}" in str(result)


@pytest.mark.parametrize("metric", ["logit", "logprob"])
def test_each_token_of_an_answer_follows_both_prompts(tiny_model, metric):
    model, ids, other = tiny_model("llama"), [3, 17, 5, 11], [3, 9, 5, 11]
    contrasted = model.expand_answer(ids[:2], ids[2:], contrast=other[:2], metric=metric)
    blanked = model.expand_answer(ids[:2], ids[2:], blank=1, metric=metric)
    for expansions, options in ((contrasted, {"contrast": other}), (blanked, {"blank": [1]})):
        for at, paths in zip((1, 2), expansions, strict=True):
            assert_agrees(
                paths, list_contrast(model, ids, ids[at + 1], at=at, metric=metric, **options)
            )


@pytest.mark.parametrize("name", tiny.VARIED)
def test_the_query_and_the_keys_share_the_change_in_a_weights_log_odds(tiny_model, name):
    model = tiny_model(name)
    paths = model.expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
    sides = [side("L1H1", to=3, source=2) for side in (paths.query, paths.key)]
    for side in sides:
        assert abs(side.total) > 1e-5
        assert abs(side.error) < 1e-9
        assert float(side.sum("...")) == pytest.approx(side.total, abs=1e-9)
    change = sides[0].total + sides[1].total
    runs = both_runs(model._loaded.weights, tiny.IDS, tiny.CONTRAST)
    own, other = (float(run.attention[1].pattern[1, 3, 2].logit()) for run in runs)
    assert change == pytest.approx(own - other, abs=1e-9)
    if name in tiny.FAMILIES:
        both = torch.tensor([tiny.IDS, tiny.CONTRAST])
        patterns = tiny.reference_model(name)(both, output_attentions=True).attentions[1]
        own, other = patterns[:, 1, 3, 2].double().logit().tolist()
        assert change == pytest.approx(own - other, abs=1e-3)


def test_a_change_of_the_query_alone_leaves_nothing_to_the_keys():
    # The keys read the second entry alone, in which b and c agree.
    head = {"ov": OV, "qk": [[0, 2], [0, -1]]}
    model = pathsum.from_matrices(EMBED, UNEMBED, [[head]], tokens=NAMES)
    paths = model.expand("a b", "d", contrast="a c")
    # The score of a is zero in both runs. That of the second token is -1 for b, and 1 for c.
    assert paths.query("L0H0", source=0).total == pytest.approx(2)
    assert paths.key("L0H0", source=0).total == pytest.approx(0, abs=1e-12)


def test_a_given_pattern_has_no_query_or_key_terms():
    given = {"ov": OV, "pattern": [[1, 0, 0], [0.5, 0.5, 0], [0.2, 0.3, 0.5]]}
    model = pathsum.from_matrices(EMBED, UNEMBED, [[given, {"ov": OV, "qk": QK}]] * 2)
    paths = model.expand([0, 1, 2], 3, contrast=[0, 3, 2])
    assert_agrees(paths, list_contrast(model, [0, 1, 2], 3, contrast=[0, 3, 2]))
    fixed, free = paths.sum("... > L*H0:QK > ...", "... > L*H1:QK > ...")
    assert (fixed.value, fixed.count) == (pytest.approx(0, abs=1e-12), free.count)
    assert abs(free.value) > 1e-3


@pytest.mark.parametrize("metric", ["logit", "logprob", "prob", "kl"])
@pytest.mark.parametrize("size", [0, 30, 3000])
def test_flat_or_saturated_softmaxes_give_finite_paths(metric, size):
    unembed = torch.tensor(UNEMBED) * (1 + size / 10)
    model = pathsum.from_matrices(EMBED, unembed, [[{"ov": OV, "qk": QK * size}]] * 2)
    ids, target = [0, 1, 2, 1], None if metric == "kl" else 3
    options = {"contrast": [0, 3, 2, 0], "metric": metric}
    paths, listing = (
        model.expand(ids, target, **options),
        list_contrast(model, ids, target, **options),
    )
    assert abs(listing.total) > 1e-3
    assert paths.total == pytest.approx(listing.total, rel=1e-9)
    assert abs(paths.error) < 1e-6
    for prove in (True, False):
        assert_same(values_of(paths.top(300, prove=prove)), merged(listing.paths), 1e-6)
    assert all(math.isfinite(row.value) for row in paths.split("through", "port"))
    json.dumps(paths.explain().to_dict(), allow_nan=False)


@pytest.mark.parametrize("name", ["gelu", "solu"])
def test_neurons_that_are_equal_in_both_runs_give_finite_paths(tmp_path, name):
    config, tensors = tiny.toy_checkpoint(**tiny.TOYS[name])
    tensors["blocks.0.mlp.W_in"][:, :3] = 0
    tensors["blocks.0.mlp.b_in"][0] = 0
    # With the first attention silent, an unchanged token is the same all through the first MLP.
    tensors["blocks.0.attn.W_O"].zero_()
    model = pathsum.load(tiny.save_toy(tmp_path, config, tensors), device="cpu", dtype="float64")
    assert_agrees(
        model.expand(tiny.IDS, 7, contrast=tiny.CONTRAST, mlp="step"),
        list_contrast(model, tiny.IDS, 7, contrast=tiny.CONTRAST, view="step"),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contrast": tiny.IDS}, "same|identical"),
        ({"contrast": [3, 17, 5, 20], "at": 2}, "after"),
        ({"blank": 3, "at": 2}, "after"),
        ({"contrast": tiny.CONTRAST, "blank": 1}, "blank"),
        ({"blank": 4}, "0 to 3"),
        ({"metric": "kl", "target": None}, "compares two predictions"),
        ({"contrast": tiny.CONTRAST, "metric": "kl"}, "target"),
        ({"contrast": tiny.CONTRAST, "metric": "logprobs"}, "logprob"),
    ],
)
def test_a_contrast_that_cannot_be_expanded_is_refused(tiny_model, options, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").expand(tiny.IDS, **{"target": 7} | options)
