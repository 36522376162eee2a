"""Graphs, against counting every path off a list."""

import math
import pickle
import re
import statistics

import pytest

import pathsum
from pathsum import PathsumError
from pathsum.questions.graph import diagram_of

import test_features
import tiny
from enumeration import assert_same, every_path
from graph_listing import counted, facts_of, owners_of, sizes_of, walks
from secant_enumeration import list_contrast, list_key_side

IDS, CONTRAST = tiny.IDS, tiny.CONTRAST
KINDS = pytest.mark.parametrize("contrast", [None, CONTRAST], ids=["frozen", "contrast"])
MARY = "When Mary and John went to the store, John gave a drink to"


def listed(model, contrast, view, ids=IDS):
    if contrast:
        return list_contrast(model, ids, 7, contrast=contrast, view=view).paths
    return every_path(model.expand(ids, 7), view)


def assert_counted(graph, walked):
    assert_same(facts_of(graph), counted(walked, owners_of(graph)))


def assert_chosen(graph, walked, most, wanted, *on_wire):
    sizes = {name: size for name, size in sizes_of(walked, *on_wire).items() if wanted(name)}
    found = [sizes[row.name] for row in graph if wanted(row.name)]
    assert sorted(found) == pytest.approx(sorted(sizes.values())[-most:])


def has_layer(name):
    return name[0] in "LM"


@KINDS
@pytest.mark.parametrize("view", ["carry", "source", "step"])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma2", "gpt_oss"])
def test_a_graph_agrees_with_listing_every_path(tiny_model, name, view, contrast):
    model = tiny_model(name)
    graph = model.expand(IDS, 7, contrast=contrast, mlp=view).graph(6)
    walked = list(walks(listed(model, contrast, view)))
    assert_counted(graph, walked)
    assert_chosen(graph, walked, 6, has_layer)
    assert graph.inside + graph.rest + graph.constant == pytest.approx(graph.total)


@KINDS
def test_with_every_node_nothing_is_outside(tiny_model, contrast):
    paths = tiny_model("gpt2").expand(IDS, 7, contrast=contrast, mlp="step")
    graph = paths.graph(200)
    assert graph.share == pytest.approx(1)
    assert [row.other_in for row in graph] == pytest.approx([0] * len(graph), abs=1e-9)


@KINDS
@pytest.mark.parametrize("view", ["carry", "source", "step"])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
def test_neurons_agree_with_listing_every_path(tmp_path, name, view, contrast):
    narrow = {"n_inner" if name == "gpt2" else "intermediate_size": 3}
    model = pathsum.load(tiny.save(name, tmp_path, **narrow), device="cpu", dtype="float64")
    ids, contrast = IDS[:3], contrast and contrast[:3]
    graph = model.expand(ids, 7, contrast=contrast, mlp=view).graph(3, neurons=4)
    paths = listed(model, contrast, "neuron sources" if view == "source" else "neuron steps", ids)
    assert_chosen(
        graph, list(walks(paths)), 4, lambda n: "N" in n, lambda n: view == "carry" and "N" in n
    )
    # In view carry, the neurons that are no nodes stay on the wire.
    owners = owners_of(graph)
    assert_counted(graph, walks(paths, lambda n: view != "carry" or "N" not in n or n in owners))


@KINDS
@pytest.mark.parametrize(("site", "reads"), [("R1", None), ("M0", test_features.DIVIDED)])
def test_features_agree_with_listing_every_path(tiny_model, site, reads, contrast):
    model = tiny_model("gpt2")
    _, dictionary = test_features.prepared(model, site, reads)
    graph = model.expand(IDS, 7, contrast=contrast, dictionary=dictionary).graph(30)
    walked = list(walks(test_features.listed(model, site, reads, contrast)))
    if site == "R1":
        walked = [(v, [(n.replace("input", "bias"), p) for n, p in stops]) for v, stops in walked]
    assert_counted(graph, walked)
    assert {row.label for row in graph if "F1@" in row.name} == {"one"}


def test_a_target_may_be_read_at_many_positions(tiny_model):
    model = tiny_model("gpt2")
    graph = model.expand(IDS, contrast=CONTRAST).key("L1H0", source=1).graph(3)
    assert_counted(graph, walks(list_key_side(model, IDS, CONTRAST, "carry", 1, 0, 1)))


@pytest.mark.parametrize(
    "groups",
    [
        {"first": "L0H*", "last": ["L1H0", "L1H1@3"]},
        {"crossed": "L0H0, L1H1", "other": "(L0H1|L1H0)@3"},
        {"mixed": "M0, L1H0@-1"},
    ],
)
def test_a_group_holds_each_path_through_it_once(tiny_model, groups):
    model = tiny_model("gpt2")
    graph = model.expand(IDS, 7, contrast=CONTRAST, mlp="step").graph(12, groups=groups)
    assert {row.group for row in graph} == {None, *groups}
    expected = counted(walks(listed(model, CONTRAST, "step")), owners_of(graph))
    for port in "QKV":  # A group of heads and MLPs lists no ports.
        expected.pop(f"mixed@3 {port}", None)
    assert_same(facts_of(graph), expected)


def test_a_unit_that_a_group_names_joins_where_it_is_largest(tiny_model):
    model = tiny_model("gpt2")
    sizes = sizes_of(walks(listed(model, None, "carry")))
    graph = model.expand(IDS, 7).graph(1, groups={"all": "L0H0, L0H1, L1H0, L1H1"})
    members = {member.name for row in graph if row.group for member in row.members}
    heads = ("L0H0", "L0H1", "L1H0", "L1H1")
    assert members == {max((f"{h}@{j}" for j in range(4)), key=lambda n: sizes[n]) for h in heads}


def assert_patterns_sum(paths, graph, edges=6):
    """Every node, the largest edges, and as many again of those that join two groups."""
    groups = {row.name for row in graph if row.group}
    joining = [edge for edge in graph.edges if {edge.sender, edge.receiver} <= groups]
    patterns = {graph._patterns.node(row.name): row.value for row in graph}
    for edge in [*graph.edges[:edges], *joining[:edges]]:
        patterns[graph._patterns.edge(edge.sender, edge.receiver, edge.port)] = edge.value
    if any(row.kind == "neuron" for row in graph):
        sums = [float(paths._paths.subset(pattern).sums) for pattern in patterns]
    else:
        sums = [float(paths.sum(str(pattern))) for pattern in patterns]
    assert sums == pytest.approx(list(patterns.values()), abs=1e-9)


@KINDS
@pytest.mark.parametrize("view", ["carry", "source", "step"])
def test_the_patterns_of_nodes_groups_and_edges_sum_to_their_values(tiny_model, view, contrast):
    paths = tiny_model("gpt2-deep").expand(IDS, 7, contrast=contrast, mlp=view)
    mixed = "L1H0@3, L2H1@3" + ", M0@3" * (view != "carry")
    assert_patterns_sum(paths, paths.graph(3, groups={"ends": "L0H0@3, L2H0@3", "mixed": mixed}))
    assert_patterns_sum(paths, paths.graph(2, neurons=3, groups="auto"), 12)


def test_patterns_hold_for_heads_with_other_ports_and_for_two_models(tiny_model, tmp_path):
    paths = tiny_model("qwen3_5_text").expand(IDS, 7, contrast=CONTRAST)
    graph = paths.graph(3, groups={"all": "L0H0@3, L1H0@3"})
    assert {"W", "D"} <= {edge.port for edge in graph.edges}
    assert_patterns_sum(paths, graph, 20)
    other = tiny.save("gpt2", tmp_path, layer_norm_epsilon=0.1)
    paths = tiny_model("gpt2").expand(IDS, 7, contrast_model=other, mlp="step")
    assert_patterns_sum(paths, paths.graph(8, groups={"both": "M0@3, L1H0@3, M1@3"}), 12)


def test_a_path_that_comes_back_to_a_group_counts_once(tmp_path):
    folder = tiny.save("gpt2", tmp_path, num_hidden_layers=4)
    model = pathsum.load(folder, device="cpu", dtype="float64")
    groups, ids = {"even": "L0H0@-1, L2H0@-1", "odd": "L1H0@-1, L3H0@-1"}, IDS[:2]
    paths, walked = model.expand(ids, 7), list(walks(listed(model, None, "carry", ids)))
    graph = paths.graph(2, groups=groups)
    assert len(graph["even@1"].members) == len(graph["odd@1"].members) == 2
    assert_counted(graph, walked)
    assert_patterns_sum(paths, graph)
    mean = model.graph([ids, ids], target=7, top=2, groups=groups)
    for rows, own in ((mean, graph), (mean.edges, graph.edges)):
        assert [row.value for row in rows] == pytest.approx([row.value for row in own])


def test_sentences_take_their_digits_from_the_values(gpt2):
    graph = gpt2.expand("The capital of France is", " Berlin", blank=4, metric="prob").graph(3)
    assert abs(graph.total) < 5e-4
    for text in (diagram_of(graph).summary, graph._told.sentence(graph["target"])):
        shown = float(re.findall(r"[+-][\d.]+\d", text)[text.startswith("Paths")])
        assert shown == pytest.approx(graph.total, rel=0.01)


ROWS = [
    {"prompt": [3, 17, 5, 11], "contrast": [3, 9, 5, 11], "at_word": "2"},
    {"prompt": [4, 2, 8, 13], "contrast": [4, 2, 1, 13], "at_word": "1"},
    {"prompt": [6, 1, 12], "contrast": [6, 15, 14], "at_word": "0"},
]
PLACES = {
    False: [
        ["0.only", "-3.only", "word", -1],
        ["0.only", "word", "-2.only", -1],
        ["word", "-2.only", -1],
    ],
    True: [
        ["0.only", "changed", "word", "-1.only"],
        ["0.only", "word", "changed", "-1.only"],
        ["word", "changed", "changed"],
    ],
}


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("groups", [None, {"late": "L1H*"}])
def test_a_mean_graph_is_the_mean_of_each_prompts_paths(tiny_model, pairs, groups):
    model = tiny_model("gpt2")
    graph = model.graph(ROWS, target=7, pairs=pairs, top=6, groups=groups, mlp="step")
    each = []
    for row, places in zip(ROWS, PLACES[pairs], strict=True):

        def aligned(name, places=places):
            unit, at, position = name.partition("@")
            return f"{unit}@{places[int(position)]}" if at else name

        paths = listed(model, row["contrast"] if pairs else None, "step", row["prompt"])
        walked = [(v, [(aligned(n), port) for n, port in stops]) for v, stops in walks(paths)]
        each.append(counted(walked, owners_of(graph)))
    names = {name for facts in each for name in facts}
    assert_same(facts_of(graph), {n: statistics.fmean(facts[n] for facts in each) for n in names})
    rows = {f"{row.name} value": row for row in graph} | {edge.name: edge for edge in graph.edges}
    for name, row in rows.items():
        half = 4.302653 * statistics.stdev(facts[name] for facts in each) / math.sqrt(3)
        assert row.interval == pytest.approx([row.value - half, row.value + half], abs=1e-5)


def test_a_mean_graph_has_each_prompts_own_attention(tiny_model):
    model, prompts = tiny_model("gpt2"), [[3, 17, 5, 11], [4, 2, 8, 13]]
    heads = [row for row in model.graph(prompts, target=7) if row.reads]
    assert heads
    for row in heads:
        (attended,) = row.reads["attention"]
        patterns = [model.expand(p).activation(f"{row.name.partition('@')[0]}:A") for p in prompts]
        weights = [float(pattern[row.position, attended["position"]]) for pattern in patterns]
        assert attended["weights"] == pytest.approx([statistics.fmean(weights)])


def test_rows_that_cannot_be_used_are_listed(tiny_model):
    rows = [*ROWS, {"prompt": [1, 2], "at_word": "0"}, {"prompt": [99], "at_word": "0"}]
    graph = tiny_model("gpt2").graph(rows, target=7, pairs=True)
    assert (graph.prompts, [skip["line"] for skip in graph.skipped]) == (3, [4, 5])
    assert "Skipped line 4: It has no contrast" in str(graph)


def test_a_graph_outlives_its_model(tiny_model):
    graph = tiny_model("gpt2").expand(IDS, 7, contrast=CONTRAST).graph(groups="auto")
    copy = pickle.loads(pickle.dumps(graph))
    assert (str(copy), copy.to_dict()) == (str(graph), graph.to_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "from 1 to 200"),
        ({"neurons": True}, "whole number"),
        ({"groups": "L0H0"}, 'must be "auto" or a dict'),
        ({"groups": {"": "L0H0"}}, "A group's name"),
        ({"groups": {"input": "L0H0"}}, "the name of a node"),
        ({"groups": {"a": []}}, "is empty"),
        ({"groups": {"a": 3}}, "site"),
        ({"groups": {"a": "L7H0"}}, "does not exist"),
        ({"groups": {"a": "L0H0@9"}}, "Position 9 does not exist"),
        ({"groups": {"a": "L0H0:Q"}}, "no ports"),
        ({"groups": {"a": "L0H0 -> L1H0"}}, "no arrows"),
        ({"groups": {"a": "input"}}, "A group holds heads"),
        ({"groups": {"a": "M0"}}, 'with `mlp="step"`'),
        ({"groups": {"a": "M0N1"}}, "only with `neurons=`"),
        ({"groups": {"a": "M*"}}, "none of the graph's nodes"),
        ({"groups": {"a": "L1H0@1"}}, "No path to the target takes L1H0@1"),
        ({"groups": {"a": "L1H*", "b": "L1H0"}}, 'in both "a" and "b"'),
    ],
)
def test_bad_options_are_refused(tiny_model, options, message):
    paths = tiny_model("gpt2").expand(IDS, 7)
    with pytest.raises(PathsumError, match=message):
        paths.graph(**options)


def test_the_command_takes_a_prompt_or_a_file(shell, folder_of, tiny_model, tmp_path):
    folder, file = folder_of("gpt2"), tmp_path / "prompts.txt"
    one = shell.json("graph", folder, "3 17 5 11", "--groups", "a=L1H0", "--groups", "a=L1H1")
    assert [len(row["members"]) for row in one["rows"] if row["group"]] == [2]
    file.write_text("3 17 5 11\n4 2 9\n")
    many = shell.json("graph", folder, file, "--blank", "1", "--metric", "kl", "--dtype", "float64")
    assert many["inside"] == pytest.approx(
        tiny_model("gpt2").graph(file, blank=1, metric="kl").inside
    )
    for flags, message in [
        (["3 17", "--pairs"], "for a file"),
        (["3 17", "--groups", "L0H0"], "name movers="),
        (["3 17", "-o", "a.png"], "must end in .dot or .json"),
        (["3 17", "--answer", "4 5", "-o", tmp_path / "a.dot"], "a graph for each token"),
        ([file, "--query", "L1H0"], "for one prompt"),
        ([file, "--metric", "kl"], "--contrast or --blank"),
        ([tmp_path / "missing.csv"], "missing.csv"),
    ]:
        assert message in shell.error("graph", folder, *flags)


@pytest.fixture(scope="module")
def flipped(gpt2):
    return gpt2.expand(MARY, " Mary", " John", contrast=MARY.replace("John gave", "Mary gave"))


def test_the_share_inside_grows_with_the_nodes(flipped):
    shares = [flipped.graph(top).share for top in (10, 20, 40, 80)]
    assert shares == pytest.approx([0.26, 0.59, 0.84, 0.96], abs=0.005)


def test_the_suggested_groups_are_the_classes_of_wang_et_al(flipped):
    graph = flipped.graph(groups="auto")
    group_of = {member.name: row for row in graph for member in row.members}
    classes = [
        ["L0H1@10", "L3H0@10"],  # duplicate token
        ["L5H5@10", "L5H9@10", "L6H9@10"],  # induction
        ["L7H3@14", "L7H9@14", "L8H6@14", "L8H10@14"],  # S-inhibition
        ["L9H9@14", "L9H6@14", "L10H0@14"],  # name movers. The paths through L9H6 cancel.
        ["L10H7@14", "L11H10@14"],  # negative name movers
    ]
    names = [{group_of[head].name for head in heads} for heads in classes]
    assert [len(found) for found in names] == [1] * 5
    _, induction, inhibition, movers, _ = (found.pop() for found in names)
    assert len({group_of[heads[0]].name for heads in classes}) == 5
    for receiver, sender, port in [(inhibition, induction, "V"), (movers, inhibition, "Q")]:
        largest = next(edge for edge in graph.edges if edge.receiver == receiver)
        assert (largest.sender, largest.port) == (sender, port)
    sentence = graph._told.sentence(graph[movers])
    assert 'looks more at 2:" Mary" (mean attention' in sentence
    assert "Its ways out partly cancel" in sentence
    assert flipped.graph(groups=graph.suggested).edges == graph.edges
