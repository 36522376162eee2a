import pytest

from pathsum.model.cases import VIEWS

import tiny


def every_row(row):
    return [row, *(found for member in row.rows for found in every_row(member))]


@pytest.mark.parametrize("most", [1, 2, 7, 40])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["gpt2-deep", "gpt_neox"])
def test_families_are_disjoint_add_up_and_are_named_by_their_patterns(tiny_model, name, view, most):
    paths = tiny_model(name).expand(tiny.IDS, 7, mlp=view)
    tree = paths.tree(most)
    assert len(tree) == most
    summed = paths.sum(*(row.name for row in tree))
    assert [row.value for row in tree] == pytest.approx([row.value for row in summed], abs=1e-9)
    # Together they cover every path, and their counts add up, so they cannot overlap.
    assert summed.rest == pytest.approx(0, abs=1e-9)
    assert sum(row.count for row in summed) == summed.count
    for family in every_row(tree.tree):
        if family.rows:
            assert family.value == pytest.approx(float(paths.sum(family.name)), abs=1e-9)
            assert family.value == pytest.approx(sum(row.value for row in family.rows), abs=1e-9)


def test_the_largest_family_is_opened_first(tiny_model):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7)
    members = [f"...@{j} > L{layer}H{h}@3" for j in range(4) for layer in (0, 1) for h in (0, 1)]
    largest = max(paths.sum("input@3", *members), key=lambda row: abs(row.value))
    assert paths.tree(2)[0].value == pytest.approx(largest.value)


def test_with_room_for_every_path_there_are_no_others(tiny_model):
    paths = tiny_model("gpt2").expand(tiny.IDS[:2], 7)
    assert {row.name for row in paths.tree(200)} == {row.name for row in paths.top(200)}
