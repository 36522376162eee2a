"""Steps that read an earlier stage. A parallel block is the oracle: it is one such stage, cut in two."""

from dataclasses import replace

import pytest

from pathsum.linear.stages import Phase, Stage

import tiny
from enumeration import assert_same, values_of


def cut_in_two(stage):
    """The MLP and the sources come first. Then the heads write what they read before those."""
    heads = tuple(branch for branch in stage.steps if branch.units.kind == "head")
    if not heads:
        return [stage]
    first = replace(stage, steps=tuple(branch for branch in stage.steps if branch not in heads))
    return [first, Stage(stage.layer, heads, phase=Phase.MLP, reads_at=first.moment)]


def answers(paths):
    patterns = ["... > L0H1 > ...", "input > head > head", "not (... > L1H*)"]
    yield {row.name: row.value for row in paths.sum(*patterns)}
    yield {row.name: row.count for row in paths.sum(*patterns)}
    for keys in ("head", "token", "through,port", "order,token", "head,source", "path", "neuron"):
        yield values_of(paths.split(keys))
    yield values_of(paths.split("through", matching=patterns[1]))
    yield values_of(paths.top(12, prove=True))
    yield values_of(paths.top(5, prove=True, matching=patterns[1]))
    yield values_of(paths.top(3, prove=False))
    yield values_of(paths.path("input > L0H1 > L1H0"))
    yield values_of(paths.graph(8))
    yield {str(edge["name"]): edge["value"] for edge in paths.graph(8).to_dict()["edges"]}


@pytest.mark.parametrize("contrast", [None, tiny.CONTRAST])
@pytest.mark.parametrize("view", ["carry", "step", "source"])
def test_heads_that_write_a_stage_after_they_read_give_the_same_paths(tiny_model, view, contrast):
    whole, cut = (
        tiny_model("gpt_neox").expand(tiny.IDS, 7, mlp=view, contrast=contrast) for _ in range(2)
    )
    stages = tuple(half for stage in cut._run.every_stage for half in cut_in_two(stage))
    assert len(stages) == len(cut._run.every_stage) + 2
    object.__setattr__(cut._run, "every_stage", stages)
    for cached in ("stages", "steps"):
        vars(cut._run).pop(cached, None)
    assert cut._run.stages == stages
    assert abs(cut.error) < 1e-9
    for ours, expected in zip(answers(cut), answers(whole), strict=True):
        assert expected
        assert_same(ours, expected)
