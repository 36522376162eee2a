"""One model against another of the same shapes."""

import copy
import functools
from dataclasses import is_dataclass

import pytest
import torch

import pathsum
from pathsum import PathsumError
from pathsum.model import comparing
from pathsum.model.linear import Blend

import tiny
from adapters import adapted
from enumeration import assert_same, merged, values_of
from two_run_checks import assert_consistent, assert_listed
from two_run_enumeration import list_weights

IDS = tiny.IDS


def tuned(name, only=""):
    """The model of that name, with noise in each tensor whose name has this in it."""
    model, random = tiny.reference_model(name), torch.Generator().manual_seed(1)
    for key, tensor in model.named_parameters():
        if only in key:
            tensor.data += 0.1 * torch.randn(tensor.shape, generator=random)
    return model


@pytest.fixture(scope="module")
def tuned_folder(tmp_path_factory):
    @functools.cache
    def save(name, only=""):
        tuned(name, only).save_pretrained(folder := tmp_path_factory.mktemp("tuned"))
        return folder

    return save


@pytest.fixture(scope="module")
def tuned_model(tuned_folder):
    return functools.cache(
        lambda *which: pathsum.load(tuned_folder(*which), device="cpu", dtype="float64")
    )


def metric_of(model):
    return float(model(torch.tensor([IDS])).logits[0, -1].log_softmax(-1)[7])


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_both_ends_are_those_of_transformers(tuned_model, folder_of, name):
    paths = tuned_model(name).expand(IDS, 7, metric="logprob", contrast_model=folder_of(name))
    ends = [metric_of(tuned(name)), metric_of(tiny.reference_model(name))]
    assert paths.ends == pytest.approx(ends, abs=1e-4)
    assert abs(paths.error) < 1e-9
    assert paths.constant == 0


@pytest.mark.parametrize(
    ("name", "view"),
    [
        *(
            (name, "carry")
            for name in (
                "gpt2",
                "gpt_neox",
                "llama",
                "gemma2",
                "phi",
                "bloom",
                "olmo",
                "olmo2",
                "granite",
            )
        ),
        *((name, view) for name in ("gpt2", "gpt_neox") for view in ("source", "step")),
    ],
)
def test_the_paths_are_those_of_enumeration(tuned_model, tiny_model, name, view):
    own, other = tuned_model(name), tiny_model(name)
    listing = list_weights(own, other, IDS, 7, view)
    top = assert_listed(own.expand(IDS, 7, raw=True, mlp=view, contrast_model=other), listing)
    assert top.count == len(merged(listing.paths))


@pytest.mark.parametrize("view", ["carry", "source", "step"])
@pytest.mark.parametrize(
    ("matrix", "start"),
    [
        ("0.mlp.up_proj", "weights > M0"),
        ("1.mlp.down_proj", "weights > M1"),
        ("0.post_attention_layernorm", "weights > M0"),
        ("0.self_attn.q_proj", "weights > L0H*:Q"),
        ("1.self_attn.k_proj", "weights > L1H*:K"),
        ("0.self_attn.v_proj", "weights > L0H*:V"),
        ("0.self_attn.o_proj", "weights > L0H*:O"),
        ("embed_tokens", "input"),
        ("lm_head", "weights"),
        ("model.norm", "weights"),
    ],
)
def test_a_change_in_one_matrix_starts_all_of_the_total_there(
    tuned_model, tiny_model, matrix, start, view
):
    base = tiny_model("llama-biases")
    paths = tuned_model("llama-biases", matrix).expand(IDS, 7, mlp=view, contrast_model=base)
    assert abs(paths.total) > 1e-4
    pattern = start if start == "weights" else f"{start} > ..."
    if view == "source" and start != "weights":  # Later MLPs start paths of their own.
        pattern += " or mlp > ..."
    assert float(paths.sum(pattern)) == pytest.approx(paths.total, abs=1e-9)
    assert len(paths.explain().starts["kinds"]) == 1


def test_a_change_in_one_head_starts_there(tiny_model):
    model = tiny.reference_model("llama-biases")
    model.model.layers[0].self_attn.o_proj.weight[:, 4:] += 0.3
    paths = pathsum.load(model, dtype="float64").expand(
        IDS, 7, contrast_model=tiny_model("llama-biases")
    )
    sums = paths.sum(
        "weights > L0H1:O > ...", "... > L0H1 > ...", "weights > L0H0 > ...", "input > ..."
    )
    assert [row.value for row in sums] == pytest.approx([paths.total, paths.total, 0, 0], abs=1e-9)
    assert paths.split("through,port")["L0H1:O"].value == pytest.approx(paths.total)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt_oss"])
def test_exchanging_the_models_negates_every_path(tuned_model, tiny_model, name):
    both = tuned_model(name), tiny_model(name)
    there, back = (
        a.expand(IDS, 7, contrast_model=b).top(30, prove=True) for a, b in (both, both[::-1])
    )
    assert_same(values_of(there), {row.name: -row.value for row in back})


@pytest.mark.parametrize(
    ("name", "view"),
    [("gpt2", "carry"), ("gemma2", "step"), ("gpt_neox", "source"), ("gpt_oss", "carry")],
)
def test_every_row_is_the_sum_of_its_pattern(tuned_model, tiny_model, name, view):
    paths = tuned_model(name).expand(IDS, 7, mlp=view, contrast_model=tiny_model(name))
    assert_consistent(paths)
    starts = paths.explain().starts
    rows = [
        *starts["kinds"],
        *starts["layers"],
        *(paths.split("neuron", top=3) if name != "gpt_oss" else ()),
    ]
    patterns = [row.get("pattern", row.name) for row in rows]
    assert [row.value for row in paths.sum(*patterns)] == pytest.approx([row.value for row in rows])
    among = paths.split("through,port", matching="... > L1H0 > ...")
    assert [float(paths.sum(row.pattern)) for row in among] == pytest.approx(
        [row.value for row in among]
    )


def test_other_targets_and_both_runs_tensors(tuned_model, tiny_model):
    own, other = tuned_model("gpt2"), tiny_model("gpt2")
    for asked in (
        {"target": "M1N2"},
        {"target": "#7#2"},
        {"target": 7, "layer": 1},
        {"target": torch.ones(12)},
    ):
        paths = own.expand(IDS, contrast_model=other, **asked)
        assert paths.ends == pytest.approx(
            [model.expand(IDS, **asked).total for model in (own, other)]
        )
        assert abs(paths.error) < 1e-9
        assert str(paths.explain())
    paths = own.expand(IDS, contrast_model=other, metric="kl")
    assert abs(paths.error) + abs(own.expand(IDS, contrast_model=other).key("L1H0").error) < 1e-9
    assert str(paths.unit("M1N2"))
    for site in ("L1H0", "L0H*:K", "L1H1:A", "M0N*", "logits"):
        assert torch.allclose(paths.activation(site), own.expand(IDS).activation(site))
        assert torch.allclose(
            paths.activation(site, contrast=True), other.expand(IDS).activation(site)
        )


def test_with_no_room_for_the_mean_the_paths_are_the_same(
    tuned_folder, tuned_model, folder_of, monkeypatch
):
    def top():
        paths = tuned_model("gpt2").expand(IDS, 7, contrast_model=folder_of("gpt2"))
        return paths._run.trace.weights.unembed, values_of(paths.top(20, prove=True))

    multiplied, wanted = top()
    monkeypatch.setattr(comparing, "room_for_a_copy", lambda *_: False)
    blended, found = top()
    assert isinstance(blended, Blend) != isinstance(multiplied, Blend)
    assert_same(found, wanted)


def test_other_rotary_angles_are_a_change_in_queries_and_keys(tiny_model, tmp_path):
    folder = tiny.save(
        "llama", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 7.0}
    )
    paths = tiny_model("llama").expand(IDS, 7, contrast_model=folder)
    assert float(paths.sum("weights > head:QK > ...")) == pytest.approx(paths.total)
    assert paths.ends[1] == pytest.approx(pathsum.load(folder).expand(IDS, 7).total, abs=1e-4)


def storages_of(part):
    if isinstance(part, torch.Tensor):
        yield part.untyped_storage()
    elif isinstance(part, tuple) or is_dataclass(part):
        for each in part if isinstance(part, tuple) else vars(part).values():
            yield from storages_of(each)


def memory_of(*models):
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages_of(models)}.values())


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("way", ["base", "folder", "live", "reversed"])
def test_an_adapter_is_set_against_its_base_which_is_held_once(tmp_path, name, way):
    base = tiny.reference_model(
        name, hidden_size=128, intermediate_size=256, **({"n_inner": 256} if name == "gpt2" else {})
    )
    for tensor in base.parameters():
        tensor.data *= 0.3
    base.save_pretrained(tmp_path / "a")
    live = adapted(copy.deepcopy(base), base_model_name_or_path=str(tmp_path / "a"))
    live.save_pretrained(tmp_path / "b")
    first, second = {
        "base": (tmp_path / "b", "base"),
        "folder": (tmp_path / "b", tmp_path / "a"),
        "live": (live, "base"),
        "reversed": (tmp_path / "a", tmp_path / "b"),
    }[way]
    paths = pathsum.load(first).expand(IDS, 7, metric="logprob", contrast_model=second)
    ends = [metric_of(live), metric_of(base)]
    assert paths.ends == pytest.approx(ends[::-1] if way == "reversed" else ends, abs=2e-3)
    assert float(paths.sum("weights > ...")) == pytest.approx(paths.total, abs=1e-3)
    assert len(paths.top(5, prove=True)) == 5
    model = paths._run.model
    assert memory_of(model.weights, model.other.weights, model.mean) < 1.25 * memory_of(
        model.weights
    )
    assert metric_of(live) == ends[0]


def test_patch_takes_replacements_from_the_other_models_run(tuned_model, tiny_model):
    own, other = tuned_model("llama", "layers"), tiny_model("llama")
    asked = {"target": 7, "contrast_model": other}
    everything = own.patch(IDS, "head, mlp", "R2", "(head|mlp) -> logits", **asked)
    assert [row.after for row in everything] == pytest.approx([other.expand(IDS, 7).total] * 3)
    one = own.patch(IDS, "L0H1", **asked)
    assert "in the contrast model" in str(one)
    assert own.expand(IDS, edit="L0H1", **asked).total == pytest.approx(one[0].value)
    assert abs(own.expand(IDS, edit="L0H1", **asked).error) < 1e-9


ROWS = [
    {"prompt": IDS, "target": 7},
    {"prompt": [1, 2, 3, 4], "target": 8},
    {"prompt": [5, 6], "target": 8},
]


def test_a_stored_run_knows_both_models(tuned_model, tiny_model, tmp_path):
    own, folder, file = (
        tuned_model("gpt2"),
        tiny.save("gpt2", tmp_path / "base"),
        tmp_path / "run.csv",
    )
    asked = {
        "contrast_model": folder,
        "by": "through,port",
        "top": 2,
        "sums": ["weights > M0 > ..."],
        "output": file,
    }
    run = own.run(ROWS, **asked)
    wanted = own.run(ROWS).total - tiny_model("gpt2").run(ROWS).total
    for result in (
        run,
        pathsum.open_run(file),
        own.run(ROWS, **asked),
        own.graph(ROWS, contrast_model=folder),
    ):
        assert (result.total, result.contrast_model) == (pytest.approx(wanted), str(folder))
        assert "Contrast model: " in str(result)
    alone = [
        float(own.expand(**row, contrast_model=folder).sum("weights > M0 > ...")) for row in ROWS
    ]
    assert run["weights > M0 > ..."].value == pytest.approx(sum(alone) / 3)
    assert (
        pathsum.open_run(file).options["contrast_fingerprint"]
        != pathsum.open_run(file).options["fingerprint"]
    )
    tuned("gpt2", "mlp").save_pretrained(folder)
    with pytest.raises(PathsumError, match="contrast_fingerprint"):
        own.run(ROWS, **asked)


def test_a_change_to_either_model_in_memory_is_followed():
    own, other = tuned("gpt2"), tiny.reference_model("gpt2")
    model, base = pathsum.load(own), pathsum.load(other)
    before = model.expand(IDS, 7, metric="logprob", contrast_model=base)
    other.transformer.h[0].mlp.c_fc.weight.data.mul_(2)
    with pytest.raises(PathsumError, match="have changed since"):
        before.top()
    for given in (base, other):
        after = model.expand(IDS, 7, metric="logprob", contrast_model=given)
        assert after.ends == pytest.approx([metric_of(own), metric_of(other)], abs=1e-4)


@pytest.mark.parametrize(
    ("other", "asked", "message"),
    [
        ("gpt2", {}, "the same weights"),
        ("gpt2-deep", {}, "number of layers is 3, against 2"),
        ("gpt_neox", {}, "width is 16, against 12"),
        ("llama", {}, "not a version of"),
        ("gpt2-untied", {}, "scale of the mixer of layer 0"),
        ("gpt2", {"contrast": tiny.CONTRAST}, "one difference at a time"),
        ("gpt2", {"blank": 1}, "one difference at a time"),
    ],
)
def test_a_model_that_is_no_contrast_is_refused(tiny_model, folder_of, other, asked, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").expand(IDS, 7, contrast_model=folder_of(other), **asked)


def test_other_mixes_with_no_meaning_are_refused(tiny_model, tuned_model, tuned_folder):
    model, other = tiny_model("gpt2"), tuned_model("gpt2")
    for ask, message in (
        (lambda: model.expand(IDS, contrast_model="base"), "not loaded as a LoRA adapter"),
        (lambda: model.expand(IDS, contrast_model=3), "not int"),
        (
            lambda: model.expand(IDS, contrast_model=pathsum.load(tuned_folder("gpt2"))),
            "same dtype",
        ),
        (
            lambda: model.patch(IDS, "M0", contrast_model=other, ablation="zero"),
            "nothing from another",
        ),
        (lambda: model.patch(IDS, "M0", contrast_model=other, reverse=True), "exchange the two"),
        (lambda: model.run(ROWS, contrast_model=other, pairs=True), "one difference at a time"),
    ):
        with pytest.raises(PathsumError, match=message):
            ask()


def test_another_vocabulary_is_refused():
    def model(tokens, scale):
        return pathsum.from_matrices(scale * torch.eye(2), torch.eye(2), tokens=tokens)

    assert (
        model(["a", "b"], 2).expand("a", "a", "b", contrast_model=model(["a", "b"], 1)).total == 1
    )
    with pytest.raises(PathsumError, match='token 1 is "c", against "b"'):
        model(["a", "b"], 2).expand("a", contrast_model=model(["a", "c"], 1))


def test_a_cluster_gives_what_one_process_does(tuned_model, folder_of, tmp_path):
    from distributed import Client

    model, pairs = tuned_model("gpt2"), [row | {"contrast": [3, 2, 2, 9, 4]} for row in ROWS]
    local = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **local) as client:
        for rows, asked in (
            (ROWS, {"contrast_model": folder_of("gpt2")}),
            (pairs, {}),
            (pairs, {"edit": "L0H0", "ablation": "mean"}),
        ):
            there = model.run(rows, by="through", client=client, **asked)
            assert_same(values_of(there), values_of(model.run(rows, by="through", **asked)))
        there, here = (
            model.patch(ROWS, "M0", contrast_model=folder_of("gpt2"), client=c)
            for c in (client, None)
        )
        assert there[0].changes == pytest.approx(here[0].changes)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "olmo2", "gpt_neox", "phi"])
def test_every_unit_of_the_other_model_gives_its_last_stream(tuned_model, tiny_model, name):
    own, other = tuned_model(name), tiny_model(name)
    last = f"R{own.info().layers}"
    theirs = other.expand(IDS, 7)
    for site in ("input, head, mlp", "(input|head|mlp) -> logits"):
        edited = own.expand(IDS, 7, edit=site, contrast_model=other)
        torch.testing.assert_close(edited.activation(last), theirs.activation(last))
        assert abs(edited.error) < 1e-9


def test_a_head_of_the_other_model_writes_with_its_own_matrix(tuned_model, tiny_model):
    own, other = tuned_model("llama"), tiny_model("llama")
    edited = own.expand(IDS, 7, edit="L0H1", contrast_model=other)
    torch.testing.assert_close(edited.activation("L0H1"), other.expand(IDS, 7).activation("L0H1"))
    torch.testing.assert_close(edited.activation("L0H0"), own.expand(IDS, 7).activation("L0H0"))


def test_suggested_groups_can_be_passed_back(tuned_model, tiny_model):
    paths = tuned_model("llama").expand(IDS, 7, contrast_model=tiny_model("llama"))
    suggested = paths.graph(40).suggested
    assert "weights" not in str(suggested)
    assert paths.graph(40, groups=suggested).total == paths.total
