"""The toy of "Paths Through the Model" (Circuits, explained, part 3), which can be done by hand."""

import pytest
import torch

import pathsum

EMBED, UNEMBED = [[1, 0], [0, 1], [1, 1]], [[1, 0, 0], [0, 1, 0]]
HEAD = {"ov": [[0, 1], [1, 0]], "pattern": [[1, 0], [0.5, 0.5]]}


def test_the_toy_by_hand():
    toy = pathsum.from_matrices(EMBED, UNEMBED, [[HEAD]], tokens=["a", "b", "c"])
    each = [toy.expand("a b", token, raw=True) for token in "abc"]
    assert [paths.total for paths in each] == [0.5, 1.5, 0]
    assert [float(paths.sum("input")) for paths in each] == [0, 1, 0]
    assert [float(paths.sum("input > L0H0")) for paths in each] == [0.5, 0.5, 0]
    swaps = [paths.swap("a", "c") for paths in each]
    assert [swap.frozen - swap.total for swap in swaps] == [0.5, 0, 0]
    assert each[0].frozen("c b").tolist() == [[2, 2, 0], [1, 1.5, 0]]


@pytest.mark.parametrize(
    ("heads", "layers", "terms"), [(8, 1, 9), (8, 2, 81), (12, 1, 13), (12, 2, 169)]
)
def test_the_number_of_terms(heads, layers, terms):
    model = pathsum.from_matrices(EMBED, UNEMBED, [[HEAD] * heads] * layers)
    assert model.info()["carry"].terms == terms
    assert model.expand([0]).sum("...")[0].count == terms
    assert sum(row.name.startswith("token") for row in model.expand([0, 1]).split("path")) == terms


def test_a_head_with_a_qk_matrix_uses_a_softmax():
    qk, positions = torch.tensor([[0.0, 2], [-1, 0]]), torch.tensor([[0.5, 0], [0, 0], [0, 0.25]])
    model = pathsum.from_matrices(
        EMBED, UNEMBED, [[{"ov": HEAD["ov"], "qk": qk}]], positions=positions
    )
    x = torch.tensor(EMBED) + positions
    weights = [row.weight for row in model.expand([0, 1, 2]).path("L0H0")]
    assert weights == pytest.approx((x[2] @ qk @ x.T).softmax(-1).tolist())


def test_a_model_with_no_layers_is_its_direct_path():
    paths = pathsum.from_matrices(EMBED, UNEMBED).expand([0, 1], 1, raw=True)
    assert [(row.name, row.value) for row in paths.explain()] == [("input@1", 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((EMBED, EMBED), r"must be \[2, 3\]"),
        (([[1, 2], [3]], UNEMBED), "rows of one length"),
        ((EMBED, UNEMBED, [HEAD]), "list of heads"),
        ((EMBED, UNEMBED, [[{"ov": HEAD["ov"]}]]), 'either "qk" or "pattern"'),
        ((EMBED, UNEMBED, [[HEAD | {"pattern": [[0.5, 0.5], [0.5, 0.5]]}]]), "above its diagonal"),
    ],
)
def test_bad_matrices_are_refused(arguments, message):
    with pytest.raises(pathsum.PathsumError, match=message):
        pathsum.from_matrices(*arguments)
