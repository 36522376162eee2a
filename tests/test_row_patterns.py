"""Each row of a split has a pattern, and `sum` makes exactly that row of it."""

import itertools
import pickle
import random

import pytest

from pathsum.model.cases import VIEWS
from pathsum.paths.splits import KEYS

import tiny
from autoencoders import fitted

ALONE = [*zip(KEYS), ("neuron",)]
PAIRS = [*itertools.combinations(KEYS, 2), ("neuron", "position")]
RUNS = [{"mlp": view, "contrast": other} for view in VIEWS for other in (None, tiny.CONTRAST)]
# These make an MLP a step in view carry, take one apart, and bind more loosely than `and`.
MATCHING = ["not ... > M0 > ...", "... > M0N2 > ... or ... > L1H0", "...@1..2 > L1H* > ..."]


def check(paths, *keys, matching=None, most=3):
    """The largest row, and some of the others."""
    rows = sorted(paths.split(*keys, matching=matching), key=lambda row: -abs(row.value))
    others = random.Random(str(keys)).sample(rows[1:], min(most - 1, len(rows[1:])))
    for row in [*rows[:1], *others]:
        found = float(paths.sum(row.pattern))
        assert found == pytest.approx(row.value, abs=1e-10), (keys, row.name, row.pattern)


@pytest.mark.parametrize(("turn", "run"), list(enumerate(RUNS)))
def test_the_pattern_of_a_row_sums_to_it_for_every_key_and_pair(tiny_model, turn, run):
    """Each kind of run has every key, and its own share of the pairs."""
    paths = tiny_model("gpt2").expand(tiny.IDS, 7, **run)
    for keys in ALONE:
        check(paths, *keys, most=2)
    for keys in PAIRS[turn :: len(RUNS)]:
        check(paths, *keys, most=1)


@pytest.mark.parametrize(("view", "matching"), list(zip(VIEWS, MATCHING, strict=True)))
def test_the_pattern_of_a_row_keeps_to_the_matching_paths(tiny_model, view, matching):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7, mlp=view)
    for keys in ("head", "order", "neuron", "path,token"):
        check(paths, keys, matching=matching, most=1)


def test_a_term_avoids_an_mlp_that_the_matching_pattern_made_a_step(tiny_model):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7)
    check(paths, "path", matching="... or ... > M0 > ...", most=8)


def test_an_empty_row_is_summed_although_part_of_the_matching_can_match_nothing(tiny_model):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7)
    row = paths.split("token", "head", matching="... or L0H0")["input@1, input"]
    assert float(paths.sum(row.pattern)) == row.value == 0


@pytest.mark.parametrize("name", ["gpt_neox", "mixtral", "attn-only"])
def test_patterns_hold_in_parallel_blocks_with_experts_and_with_no_mlps(tiny_model, name):
    paths = tiny_model(name).expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
    for key in ("head", "layer", "token"):
        check(paths, key, most=2)


@pytest.mark.parametrize(("site", "contrast"), [("R1", None), ("M0", tiny.CONTRAST)])
def test_patterns_hold_for_paths_from_a_dictionary(tiny_model, site, contrast):
    model = tiny_model("gpt2")
    dictionary = model.dictionary(fitted(model, site), site)
    paths = model.expand(tiny.IDS, 7, contrast=contrast, dictionary=dictionary)
    for keys in ("head", "layer", "token", "order", "path", "feature", "feature,position"):
        check(paths, keys, most=2)


def test_a_name_is_not_a_pattern_and_the_table_shows_both(tiny_model):
    paths = tiny_model("gpt2").expand(tiny.IDS, 7)
    split = paths.split("source")
    assert split["token"].pattern == "token > ..."
    assert float(paths.sum("token")) != pytest.approx(split["token"].value)
    assert "token > ..." in repr(split)


@pytest.mark.parametrize("key", ["head", "path", "neuron"])
def test_patterns_are_in_the_json_and_in_a_copy(tiny_model, key):
    split = tiny_model("gpt2").expand(tiny.IDS, 7).split(key)
    copy = pickle.loads(pickle.dumps(split))
    assert [row["pattern"] for row in split.to_dict()["rows"]] == [row.pattern for row in copy]
