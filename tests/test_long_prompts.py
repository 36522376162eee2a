"""Memory that grows in step with the prompt: tiles of attention, and lean runs."""

import gc
import weakref

import pytest
import torch
from allocations import Allocations
from asker import answers, differences, groups_for

import pathsum
from pathsum import PathsumError
from pathsum.circuits import experiment, scores
from pathsum.edits import edges
from pathsum.model import maps, memory, positions, runs
from pathsum.model.mixer import Mixer
from pathsum.model.softmax import Softmax

import tiny


def make_lean(monkeypatch, lean=True):
    monkeypatch.setattr(runs, "is_lean", lambda *_: lean)
    monkeypatch.setattr(memory, "is_lean", lambda *_: lean)


def as_if_long(monkeypatch):
    """Four tokens take every way that thousands do."""
    make_lean(monkeypatch)
    monkeypatch.setattr(positions, "_ONE_TILE", 1)
    monkeypatch.setattr(positions, "_TILE_ON_CPU", 2)
    for module in ("model", "linear"):
        monkeypatch.setattr(f"pathsum.{module}.deltanet.CHUNK", 2)
    monkeypatch.setattr(maps, "_ROWS_AT_ONCE", 3)
    monkeypatch.setattr("pathsum.paths.through._NUMBERS_AT_ONCE", 1)
    monkeypatch.setattr("pathsum.linear.targets._TOKENS_IN_A_SUM", 5)
    monkeypatch.setattr(scores, "ROWS_AT_ONCE", 3)
    monkeypatch.setattr(edges, "_SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(experiment, "_MOST_SCORES", 0)
    monkeypatch.setattr("pathsum.linear.attention._LENGTH_WORTH_SORTING", 0)
    monkeypatch.setattr("pathsum.linear.attention._MOST_KEPT", 14)
    monkeypatch.setattr("pathsum.linear.attention._COLUMNS_IN_A_CACHE", 1)


def cases():
    for name in tiny.SMALL:
        some = {"gpt_neox": ["two_runs", "experiments"], "bloom": ["two_runs", "targets"]}
        every = name in ("gpt2", "gemma2")
        for group in groups_for(name) if every else ["basics", *some.get(name, [])]:
            yield name, group
    for name in ("qwen3_5_text", "gemma4_text"):
        yield from (
            (name, group) for group in groups_for(name) if group not in ("neurons", "features")
        )


@pytest.mark.parametrize(("name", "group"), list(cases()))
def test_tiles_and_lean_runs_give_the_same_answers(tiny_model, monkeypatch, name, group):
    expected = answers(tiny_model(name), group)
    as_if_long(monkeypatch)
    assert not differences(answers(tiny_model(name), group), expected, 1e-9)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "bloom", "mistral"])
def test_a_long_pair_has_the_ends_of_transformers(tmp_path, name):
    windowed = name not in ("llama", "bloom")
    longer = {"max_position_embeddings": 400} | ({"sliding_window": 70} if windowed else {})
    model = pathsum.load(tiny.save(name, tmp_path, **longer), dtype="float64")
    ids = ids_of(200)
    other = [*ids[:9], *ids[12:90], 1, 2, 3, 4, *ids[90:]]
    paths = model.expand(ids, 7, 2, contrast=other)
    reference = tiny.reference_model(name, **longer)
    ends = [reference(torch.tensor([each])).logits[0, -1] for each in (ids, other)]
    assert paths.ends == pytest.approx([float(x[7] - x[2]) for x in ends], abs=1e-3)
    assert abs(paths.error) < 1e-9
    assert sum(row.value for row in paths.split("token")) == pytest.approx(paths.total)


def ids_of(length):
    return torch.randint(1, tiny.VOCAB, (length,), generator=torch.manual_seed(0)).tolist()


def questions(model, length):
    ids = ids_of(length)
    other, longer = [*ids[:2], 0, *ids[3:]], [*ids[:2], 0, 0, *ids[3:]]
    asked = {"target": 7, "contrast": other}
    yield "frozen", lambda: str(model.expand(ids, 7).explain(3, prove=False))
    yield "contrast", lambda: str(model.expand(ids, **asked).explain(3, prove=False))
    yield "lengths", lambda: model.expand(ids, "4 5", versus="6 7", contrast=longer).split("token")
    yield "blocked", lambda: model.expand(ids, 7, edit="head ignores @1").split("through,port")
    yield "graph", lambda: model.expand(ids, **asked).graph(3)
    yield "keys", lambda: model.expand(ids, **asked).key("L1H0").split("token")
    yield "tree of keys", lambda: model.expand(ids, **asked).key("L1H0").tree(2)
    yield "path", lambda: str(model.expand(ids, 7).path("L0H0 > L1H1"))
    yield "patch", lambda: model.patch(ids, "L0H1:K", "L0H0@2 -> L1H1", "L1H0 ignores @1", **asked)
    yield "circuit", lambda: model.circuit(ids, **asked, edges=5)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_no_tensor_grows_with_the_square_of_the_length(tmp_path, monkeypatch, name):
    monkeypatch.setattr("pathsum.paths.tails._MOST_TAILS", 100)
    longer = {"max_position_embeddings": 1000, "head_dim": 4}
    model = pathsum.load(tiny.save(name, tmp_path, **longer))
    largest = {}
    for length in (140, 420):
        for question, ask in questions(model, length):
            with Allocations() as made:
                ask()
            largest.setdefault(question, []).append(made.largest)
    assert {
        question: sizes for question, sizes in largest.items() if sizes[1] > 3.6 * sizes[0]
    } == {}
    with Allocations() as made:
        model.expand(ids_of(420), 7).activation("L0H*:A")
    assert made.largest >= 2 * 420**2 * 4


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 12}
    folder = tmp_path_factory.mktemp("deep")
    return pathsum.load(tiny.save("llama", folder, **sizes, max_position_embeddings=1000))


@pytest.mark.parametrize("lean", [False, True])
def test_the_estimate_is_within_a_quarter_of_the_peak(deep, monkeypatch, lean):
    make_lean(monkeypatch, lean)
    ids = ids_of(300)
    for runs_held, asked in ((1, {}), (2, {"blank": 2})):
        with Allocations() as made:
            deep.expand(ids, 7, **asked).split("token")
        estimate = memory.run_bytes(deep._loaded.weights, len(ids), runs_held)
        assert 0.75 < estimate / made.peak < 1.25


def test_a_run_keeps_less_when_it_does_not_fit(deep, monkeypatch):
    ids, peaks, totals = ids_of(200), [], []
    for free in (1e12, 1e8):
        monkeypatch.setattr(memory, "free_memory", lambda device, free=free: free)
        with Allocations() as made:
            totals.append([row.value for row in deep.expand(ids, 7, blank=2).split("through")])
        peaks.append(made.peak)
    assert peaks[1] < peaks[0] / 2.5
    assert totals[1] == totals[0]


@pytest.mark.parametrize("asked", [{}, {"contrast": [3, 9, 9, 5, 11]}, {"edit": "M0 -> L1H0"}])
@pytest.mark.parametrize("lean", [False, True])
def test_a_run_is_freed_as_soon_as_it_is_dropped(tiny_model, monkeypatch, asked, lean):
    make_lean(monkeypatch, lean)
    gc.disable()
    try:
        paths = tiny_model("gpt2").expand(tiny.IDS, 7, **asked)
        paths.split("through")
        memo = weakref.ref(paths._run.trace.memo)
        del paths
        assert memo() is None
    finally:
        gc.enable()


def test_only_receivers_that_differ_get_a_stream(tiny_model, monkeypatch):
    model, apart, project = tiny_model("gpt2"), set(), Mixer._project_apart
    monkeypatch.setattr(Mixer, "_project_apart", lambda *a: apart.add((a[2], *a[3])) or project(*a))
    model.patch(tiny.IDS, "L0H0 -> L1H*", target=7)
    assert apart == set()
    model.patch(tiny.IDS, "L0H0 -> L1H1:K", keep=["input -> L1H0:V", "L1H0 -> logits"], target=7)
    assert apart == {("K", 1), ("V", 0)}


def test_running_out_of_memory_is_our_own_error_and_a_batch_is_halved(tiny_model, monkeypatch):
    mix = Softmax.mix

    def one_prompt_fits(weights, order, queries, *others, **named):
        if queries.shape[:-3].numel() > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return mix(weights, order, queries, *others, **named)

    model, rows = tiny_model("gpt2"), [{"prompt": ids} for ids in (tiny.IDS, tiny.CONTRAST)]
    expected = model.run(rows).total
    monkeypatch.setattr(Softmax, "mix", one_prompt_fits)
    assert model.run(rows).total == pytest.approx(expected)
    assert model.graph(rows).total == pytest.approx(expected)
    for ask in (lambda: model.expand(tiny.IDS, blank=1), lambda: model.run(rows, blank=1)):
        with pytest.raises(PathsumError, match="Memory ran out") as caught:
            ask()
        assert caught.value.__context__ is None
