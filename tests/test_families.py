"""Every family and option, saved by transformers and read back from disk."""

import copy
import math

import pytest
import torch

import pathsum
from pathsum.model.cases import VIEWS

import plain_model as plain
import tiny
from enumeration import assert_largest, every_path, merged

LONGER = [3, 17, 5, 11, 0, 22, 5, 9, 14]


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_paths_and_constant_equal_the_logit_of_transformers_at_every_position(tiny_model, name):
    model = tiny_model(name)
    expected = tiny.reference_model(name)(torch.tensor([LONGER])).logits[0].double()
    assert expected.std() > 0.1
    logits = model.expand(LONGER).frozen(LONGER, hold=())
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    reference = plain.run_on(model._loaded.weights, tuple(LONGER))
    torch.testing.assert_close(logits, reference.logits, atol=1e-9, rtol=0)
    for at in range(len(LONGER)):
        paths = model.expand(LONGER, 7, at=at, raw=True)
        summed = float(paths.sum("...")) + paths.constant
        if cap := model.info().softcap:
            assert paths.split("head").capped == pytest.approx(float(expected[at, 7]), abs=1e-4)
            summed = cap * math.tanh(summed / cap)
        assert summed == pytest.approx(float(expected[at, 7]), abs=1e-4)


def test_granites_scales_leave_its_streams_and_its_tensors_as_transformers_has_them():
    reference = tiny.reference_model("granite").to(torch.bfloat16)
    model = pathsum.load(reference)
    # Widening is exact, so these are the streams of the same weights.
    streams = copy.deepcopy(reference).float()(torch.tensor([LONGER]), output_hidden_states=True)
    direction = torch.linspace(-1, 2, 12)
    for layer, stream in zip((0, 1, None), streams.hidden_states, strict=True):
        total = model.expand(LONGER, direction, layer=layer).total
        assert total == pytest.approx(float(stream[0, -1] @ direction), abs=1e-4)
    total = model.expand(LONGER, 7, raw=True).total
    assert total == pytest.approx(float(streams.logits[0, -1, 7]), abs=1e-4)


def test_a_shared_expert_is_described_apart(tiny_model):
    assert tiny_model("qwen2_moe").info().mlps == [
        "2 of 4 experts, each 6 gated SiLU neurons, and a shared one of 7 gated SiLU neurons"
    ]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", tiny.SMALL)
def test_paths_add_up_and_the_largest_are_those_of_enumeration(tiny_model, name, view):
    model = tiny_model(name)
    paths = model.expand(tiny.IDS, 7, mlp=view)
    values = merged(every_path(paths, view))
    assert abs(paths.total - paths.constant) > 1e-3
    assert abs(paths.error) < 1e-9
    assert sum(values.values()) == pytest.approx(paths.total - paths.constant, abs=1e-9)
    top = paths.top(25, prove=True)
    assert top.proven
    assert_largest(top, values, 25)
    counts = model.info(len(tiny.IDS))
    assert top.count == len(values) == counts[view if len(counts) > 1 else "carry"].value
