"""The reference for contrasts is exact on its own, before pathsum is held to it."""

import pytest
import torch

import tiny
from secant_enumeration import list_contrast

VIEWS = ("carry", "source", "step")


def assert_exact(listing):
    assert abs(listing.total) > 1e-5
    assert sum(path.value for path in listing.paths) == pytest.approx(listing.total, abs=1e-9)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", tiny.SMALL)
def test_listed_paths_sum_to_the_difference_of_two_plain_runs(tiny_model, name, view):
    assert_exact(list_contrast(tiny_model(name), tiny.IDS, 7, contrast=tiny.CONTRAST, view=view))


@pytest.mark.parametrize(
    "question",
    [
        {"target": 7, "raw": True},
        {"target": [7, 8], "versus": [1, 2, 4]},
        {"target": [7, 8], "metric": "logprob"},
        {"target": [7, 8], "versus": [1, 2], "metric": "logprob"},
        {"target": [7, 8], "versus": 2, "metric": "prob"},
        {"metric": "kl"},
        {"target": torch.linspace(-1, 2, 12)},
        {"target": torch.linspace(-1, 2, 12), "layer": 1},
    ],
)
@pytest.mark.parametrize("name", ["bloom", "gemma2"])
def test_listed_paths_sum_to_any_metric_against_a_blank(tiny_model, name, question):
    assert_exact(list_contrast(tiny_model(name), tiny.IDS, blank=[0, 2], at=2, **question))
