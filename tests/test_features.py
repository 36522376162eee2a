"""Paths that start at a dictionary's features, against listing each from the plain model."""

import functools
from collections import defaultdict

import pytest
import torch

from pathsum import PathsumError

import plain_model as plain
import tiny
from autoencoders import SIZE, Autoencoder, fitted
from enumeration import assert_largest, assert_same, every_path, merged, sources, values_of
from secant_enumeration import both_runs, list_contrast, norm_change

IDS, CONTRAST = tiny.IDS, tiny.CONTRAST
KINDS = pytest.mark.parametrize("contrast", [None, CONTRAST], ids=["frozen", "contrast"])
MID, DIVIDED = "blocks.0.hook_resid_mid", "blocks.0.ln2.hook_normalized"
# A model, what is reconstructed, and what a transcoder reads.
SITES = [
    ("gpt2", "R1", None),
    ("gpt2", "R2", None),
    ("gpt2", MID, None),
    ("gpt2", "L0H*", None),
    ("gpt2", "L1H*:O", None),
    ("gpt2", "M0N*", None),
    ("gpt2", "M0", DIVIDED),
    ("gpt_neox", "R1", None),
    ("gpt_neox", "M0", None),
    ("gpt_neox", "L1H*", None),
    ("gemma2", "L0H*:O", None),
    ("gemma2", "M0N*", None),
    ("gemma2", "model.layers.0.mlp", MID),
    ("gemma2", "R1", "R0"),
    ("granite", "model.layers.1.mlp", None),
]


def layer_of(site):
    return int(next(character for character in site if character.isdigit()))


def vector_at(weights, run, site):
    layer = layer_of(site)
    if site[0] == "R":
        return run.streams[layer]
    heads, mlp = run.attention[layer], run.mlps[layer]
    if site == DIVIDED:
        norm = weights.blocks[layer].mlp.norm
        return (plain.centred_pieces(norm, mlp.x) / plain.divisors(norm, mlp.x)).flatten(-2)
    return {
        MID: mlp.x,
        f"L{layer}H*": heads.output,
        f"L{layer}H*:O": (heads.pattern @ heads.sides[plain.VALUE]).transpose(0, 1).flatten(1),
        f"M{layer}": mlp.output,
        f"M{layer}N*": mlp.experts[0].hidden,
        f"model.layers.{layer}.mlp": mlp.unnormed,
    }[site]


def onward(weights, runs, site):
    """From the site to the stream: the linear map, and what its biases add in a frozen run."""
    layer, inner = layer_of(site), site.endswith((":O", "N*", ".mlp"))
    if not inner:
        return (lambda x: x), None
    block = weights.blocks[layer]
    part = block.mixer if site[0] == "L" else block.mlp
    held = [(run.attention if site[0] == "L" else run.mlps)[layer].unnormed for run in runs]
    matrix = None if site.endswith(".mlp") else getattr(part, "neurons", part).output

    def affine(x):
        return plain.normed(part.out_norm, plain.affine(matrix, x) if matrix else x, held[0])

    def changed(x):
        return norm_change(part.out_norm, *held, x @ matrix.weight.double() if matrix else x)

    if len(runs) == 2:
        return changed, None
    bias = affine(torch.zeros_like(vector_at(weights, runs[0], site)))
    return (lambda x: affine(x) - bias), bias


@functools.cache
def prepared(model, site, reads):
    coder = fitted(model, site, reads)
    return coder, model.dictionary(coder, site, reads=reads, labels={1: "one"})


def listed(model, site, reads, contrast, view="carry"):
    weights, layer, (coder, _) = model._loaded.weights, layer_of(site), prepared(model, site, reads)
    runs = both_runs(weights, IDS, contrast) if contrast else [plain.run_on(weights, tuple(IDS))]
    to_stream, bias = onward(weights, runs, site)
    parts = defaultdict(list)
    for run in runs:
        vectors, activations = (
            vector_at(weights, run, site),
            coder.encode(vector_at(weights, run, reads or site)),
        )
        for n in range(SIZE):
            parts[f"L{layer}F{n}"].append(activations[:, n, None] * coder.down[n])
        parts[f"L{layer}offset"].append(coder.mean.expand_as(vectors))
        parts[f"L{layer}error"].append(vectors - coder.decode(activations))
    starts = [] if bias is None else sources("bias", bias)
    for name, both in parts.items():
        starts += sources(name, to_stream(both[0] - both[1] if contrast else both[0]))
    kind = "middle" if site == MID else "M" if site.endswith(".mlp") else site[0]
    stand_ins = {f"{kind}{layer}": starts}
    if contrast:
        return list_contrast(model, IDS, 7, contrast=contrast, view=view, stand_ins=stand_ins).paths
    return every_path(model.expand(IDS, 7), view, stand_ins)


def by_source(paths, name_of):
    sums = defaultdict(float)
    for path in paths:
        if path.nodes[0][0].startswith("L"):
            sums[name_of(*path.nodes[0])] += path.value
    return sums


@KINDS
@pytest.mark.parametrize(("name", "site", "reads"), SITES)
def test_a_feature_has_all_paths_from_it_and_the_sum_closes(
    tiny_model, name, site, reads, contrast
):
    model, layer = tiny_model(name), layer_of(site)
    every = listed(model, site, reads, contrast)
    paths = model.expand(IDS, 7, contrast=contrast, dictionary=prepared(model, site, reads)[1])
    assert paths.error == pytest.approx(0, abs=1e-10)
    assert paths.total - paths.constant == pytest.approx(sum(path.value for path in every))
    split, expected = paths.split("feature"), by_source(every, lambda name, _: name)
    assert_same(values_of(split), expected)
    assert split.rest == pytest.approx(
        paths.total - paths.constant - sum(expected.values()), abs=1e-9
    )
    assert_same(values_of(paths.split("feature,position")), by_source(every, "{}@{}".format))
    assert split.dictionaries[0]["error"] == pytest.approx(expected[f"L{layer}error"])
    for prove in (True, False):
        top = paths.top(10, prove=prove)
        apart = any(row.name.startswith("bias") for row in top) and "R" in site.upper()
        assert_largest(top, merged(every, parts=apart), 10)
    for key in ("head", "source", "token", "order", "path", "layer"):
        assert paths.split(key).rest == pytest.approx(0, abs=1e-9)
    tree = paths.tree(8)
    assert [float(paths.sum(row.name)) for row in tree] == pytest.approx([r.value for r in tree])
    if site in ("R1", MID):
        assert not any("input" in row.name for row in (*tree, *paths.split("head")))
    for result in (split, top, tree, paths.explain(3)):
        assert f"L{layer}error" in repr(result)


@KINDS
@pytest.mark.parametrize("view", ["carry", "step", "source"])
@pytest.mark.parametrize("site", ["R1", "M0"])
def test_patterns_that_start_at_features(tiny_model, site, view, contrast):
    model, layer = tiny_model("gpt2"), layer_of(site)
    every = listed(model, site, None, contrast, view)
    dictionary = prepared(model, site, None)[1]
    paths = model.expand(IDS, 7, contrast=contrast, mlp=view, dictionary=dictionary)
    few = {f"L{layer}F{n}" for n in (1, 2, 3, 4)}
    families = {
        f"L{layer}F1-4 > ...": lambda nodes: nodes[0][0] in few,
        f"L{layer}F1-4@1..2 > L1H1 > ... and not L{layer}F2 > ...": lambda nodes: (
            nodes[0][0] in few - {f"L{layer}F2"}
            and nodes[0][1] in (1, 2)
            and nodes[1:]
            and nodes[1][0].startswith("L1H1")
        ),
        "(error|offset) > ...": lambda nodes: nodes[0][0].endswith(("error", "offset")),
        "feature > ...": lambda nodes: "F" in nodes[0][0],
    }
    for pattern, matches in families.items():
        kept = [path for path in every if matches(path.nodes)]
        (row,) = paths.sum(pattern)
        assert row.value == pytest.approx(sum(path.value for path in kept))
        assert_largest(paths.top(4, matching=pattern), merged(kept), 4)
        assert_same(
            values_of(paths.split("feature", matching=pattern)), by_source(kept, lambda n, _: n)
        )
    assert row.count == sum(map(bool, merged(kept).values()))
    first = paths.top(1, matching="feature > head")[0]
    assert paths.path(first.name).value == pytest.approx(first.value)


@KINDS
@pytest.mark.parametrize(("name", "site", "reads"), SITES)
def test_a_feature_as_the_target_is_its_preactivation(tiny_model, name, site, reads, contrast):
    model = tiny_model(name)
    weights, (coder, dictionary) = model._loaded.weights, prepared(model, site, reads)
    runs = both_runs(weights, IDS, CONTRAST)
    a, b = (coder.preactivations(vector_at(weights, run, reads or site))[2] for run in runs)
    number = int(a.argmax())
    feature = f"L{layer_of(site)}F{number}"
    paths = model.expand(IDS, feature, at=2, contrast=contrast, dictionary=dictionary)
    assert paths.total == pytest.approx(float((a - b if contrast else a)[number]))
    assert paths.error == pytest.approx(0, abs=1e-10)
    assert all(row.name.startswith("input") for row in paths.top(3))
    one = model.expand(IDS, 7, contrast=contrast, dictionary=dictionary).unit(f"{feature}@2")
    assert one.fed_by["total"] == pytest.approx(paths.total)
    assert one[2].activation == pytest.approx(float(a[number]))
    feeds = sum(row.value for row in one.feeds["rows"]) + one.feeds["rest"]
    assert feeds == pytest.approx(one[2].value, abs=1e-10)


def normalised(x, normalise):
    """As SAELens does it: the encoder's input, and what the decoder's output is multiplied by."""
    if normalise == "layer_norm":
        spread = x.std(-1, keepdim=True)
        return (x - x.mean(-1, keepdim=True)) / (spread + 1e-5), spread
    spread = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
    return (x, 1) if normalise == "none" else (x / spread, spread)


def normalising(model, folder, normalise, *, centred=False):
    """A dictionary for the last stream, which is saved in the folder."""
    x = model.expand([0, *range(tiny.VOCAB)]).activation("R2@1..-1")
    x, _ = normalised(x - x.mean(-1, keepdim=True) if centred else x, normalise)
    coder = Autoencoder(12).fit(x, x)
    coder.save(folder, "blocks.1.hook_resid_post", normalize_activations=normalise)
    return coder


@KINDS
@pytest.mark.parametrize("normalise", ["layer_norm", "constant_norm_rescale"])
def test_under_a_normalising_dictionary_a_covector_gives_the_row(
    tiny_model, tmp_path, normalise, contrast
):
    model = tiny_model("gpt2")
    coder = normalising(model, tmp_path, normalise)
    paths = model.expand(IDS, 7, contrast=contrast, dictionary=tmp_path)
    moved, written = 0, 0
    for other, sign in ((False, 1), (True, -1)) if contrast else ((False, 1),):
        x, scales = normalised(paths.activation("R2", contrast=other), normalise)
        written = written + sign * coder.encode(x) * scales
        moved = moved + sign * paths.activation("L1F*", contrast=other)
    expected = (written * (paths.covector("R2") @ coder.down.T)).sum(0)
    rows = {row.number: row.value for row in paths.split("feature")}
    assert [rows.get(n, 0) for n in range(SIZE)] == pytest.approx(expected.tolist())
    torch.testing.assert_close((moved * paths.covector("L1F*")).sum(0), expected)
    torch.testing.assert_close(paths.covector("L1F2@-1"), paths.covector("L1F*")[-1, 2])


@KINDS
@pytest.mark.parametrize("normalise", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize("centred", [False, True])
def test_an_earlier_dictionary_feeds_a_later_one(
    tiny_model, tmp_path, normalise, centred, contrast
):
    model = tiny_model("gpt2")
    normalising(model, tmp_path, normalise, centred=centred)
    later, earlier = model.dictionary(tmp_path, centred=centred), prepared(model, MID, None)[1]
    whole = model.expand(IDS, 7, contrast=contrast, dictionary=[later, earlier])
    assert whole.error == pytest.approx(0, abs=1e-10)
    assert [facts["error"] is None for facts in whole.split("head").dictionaries] == [False, True]
    activations = whole.activation("L1F*@-1")
    number = int(activations.argmax())
    paths = model.expand(IDS, f"L1F{number}", contrast=contrast, dictionary=[later, earlier])
    assert (paths.ends or [paths.total])[0] == pytest.approx(float(activations[number]))
    assert paths.error == pytest.approx(0, abs=1e-10)
    assert {row.layer for row in paths.split("feature")} == {0}
    with pytest.raises(PathsumError, match="make it the target"):
        whole.sum("L0F1 > ...")


@pytest.mark.parametrize(
    ("name", "first", "site", "reads"),
    [
        ("gpt_neox", "blocks.0.hook_resid_post", "M1", "blocks.1.hook_mlp_in"),
        ("gpt2", "R0", "R1", "R0"),
    ],
)
def test_a_transcoder_is_fed_by_the_dictionary_of_the_stream_that_it_reads(
    tiny_model, name, first, site, reads
):
    model = tiny_model(name)
    coders = [fitted(model, first), fitted(model, site, reads, seed=1)]
    both = [model.dictionary(coders[0], first), model.dictionary(coders[1], site, reads=reads)]
    number = int(model.expand(IDS, dictionary=both).activation("L1F*@-1").argmax())
    paths = model.expand(IDS, f"L1F{number}", dictionary=both)
    edges = paths.activation("L0F*@-1") * (coders[0].down @ coders[1].up[:, number])
    rows = {row.number: row.value for row in paths.split("feature")}
    assert [rows.get(n, 0) for n in range(SIZE)] == pytest.approx(edges.tolist())
    assert edges.any()


def test_directions_share_out_the_projection_onto_their_span(tiny_model):
    model = tiny_model("gpt2")
    directions = torch.randn(3, 12, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    paths = model.expand(IDS, 7, dictionary=model.dictionary(directions.numpy(), "R1"))
    stream = paths.activation("R1")
    expected = torch.linalg.lstsq(directions.T, stream.T).solution.T
    torch.testing.assert_close(paths.activation("L1F*"), expected)
    shares = (expected * (paths.covector("R1") @ directions.T)).sum(0)
    assert [paths.split("feature")[f"L1F{n}"].value for n in range(3)] == pytest.approx(
        shares.tolist()
    )
    assert not any("badly" in note for note in paths.split("feature").notes)
    complete = model.expand(IDS, 7, dictionary=model.dictionary(torch.eye(12), "R1"))
    assert complete.split("feature").dictionaries[0]["error"] == pytest.approx(0, abs=1e-10)


def test_labels_stand_beside_the_numbers_as_plain_text(tiny_model):
    model = tiny_model("gpt2")
    labels = [f"name {n}\x1b[31m" for n in range(SIZE)]
    dictionary = model.dictionary(fitted(model, "R1"), "R1", labels=labels)
    paths = model.expand(IDS, 7, dictionary=dictionary)
    feature = next(row for row in paths.split("feature") if row.number is not None)
    assert feature.label == labels[feature.number]
    for result in (
        paths.split("feature"),
        paths.top(5, matching=f"{feature.name} > ..."),
        paths.sum(f"{feature.name} > ..."),
        paths.tree(60),
        paths.unit(feature.name),
        model.patch(IDS, feature.name, dictionary=dictionary),
    ):
        assert f"name {feature.number}\\u001b" in repr(result)


def test_a_poor_reconstruction_is_reported_with_its_figure(tiny_model):
    model = tiny_model("gpt2")
    coder = fitted(model, "R1", poorly=True)
    paths = model.expand(IDS, 7, dictionary=model.dictionary(coder, "R1"))
    stream = paths.activation("R1@1..-1")
    share = (stream - coder.decode(coder.encode(stream))).square().mean() / stream.var(0).mean()
    result = paths.split("feature")
    assert result.dictionaries[0]["unexplained"] == pytest.approx(float(share))
    assert any("badly" in note and f"{share:.0%}" in note for note in result.notes)


def test_questions_that_follow_tokens_refuse_a_dictionary(tiny_model):
    model = tiny_model("gpt2")
    paths = model.expand(IDS, 7, dictionary=prepared(model, "R1", None)[1])
    for ask in (paths.view, lambda: paths.swap(1, 4), lambda: paths.attention("L1H0")):
        with pytest.raises(PathsumError, match="not from a dictionary"):
            ask()
    assert paths.query("L1H0").split("feature").rest == pytest.approx(0, abs=1e-9)
    assert paths.importance().error == pytest.approx(0, abs=1e-9)
    for pattern, words in {
        "L1F7": "features 0-6",
        "L0F1": "are 1",
        "... > L0H0 > ...": "none",
    }.items():
        with pytest.raises(PathsumError, match=words):
            paths.sum(pattern)
