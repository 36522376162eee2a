"""What the weights say, against dense matrices and against figures from elsewhere."""

import itertools
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import pathsum
from pathsum import LowRank, PathsumError
from pathsum.weights import low_rank

import tiny


def random(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def dense_toy():
    """Each head's QK and OV matrices, and the embedding and unembedding, with the norms folded in."""
    t = {name: tensor.double() for name, tensor in tiny.toy_checkpoint(n_layers=3)[1].items()}
    centre = torch.eye(12).double() - 1 / 12
    qk, ov = {}, {}
    for layer, head in itertools.product(range(3), range(2)):
        q, k, v, o = (t[f"blocks.{layer}.attn.W_{letter}"][head] for letter in "QKVO")
        norm = centre * t[f"blocks.{layer}.ln1.w"]
        qk[f"L{layer}H{head}"] = norm @ q @ (norm @ k).T / 2
        ov[f"L{layer}H{head}"] = norm @ v @ o @ centre
    unembed = centre * t["ln_final.w"] @ t["unembed.W_U"]
    return t["embed.W_E"], qk, ov, unembed - unembed.mean(1, keepdim=True)


def test_a_low_rank_matrix_behaves_as_its_product():
    a, b = LowRank(random(0, 9, 3), random(1, 3, 9)), LowRank(random(2, 9, 2), random(3, 2, 7))
    dense, other = a.dense(), random(4, 9, 9)
    assert_close((a @ b).dense(), dense @ b.dense())
    assert_close((b.T @ a).dense(), b.dense().T @ dense)
    assert_close((other @ a @ other).dense(), other @ dense @ other)
    assert_close((a.row(2), a.column(4)), (dense[2], dense[:, 4]))
    assert a.norm() == pytest.approx(float(dense.norm()))
    assert a.norm() != pytest.approx(float((a.right @ a.left).norm()))
    assert_close(
        a.eigenvalues().abs().sort().values, torch.linalg.eigvals(dense).abs().sort().values[-3:]
    )
    u, s, vh = a.svd()
    assert_close((u * s @ vh, s), (dense, torch.linalg.svdvals(dense)[:3]))


@given(
    st.integers(0, 999),
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 4),
    st.integers(1, 60),
)
def test_the_largest_entries_equal_those_of_the_dense_matrix(seed, m, n, rank, k):
    table = LowRank(random(seed, m, rank) * random(seed + 1, m, 1).exp(), random(seed + 2, rank, n))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(low_rank, "_ROWS", 4)
        patch.setattr(low_rank, "_COLUMNS", 7)
        values, rows, columns = table.largest(k)
    assert_close(values, table.dense().flatten().topk(min(k, m * n)).values)
    assert_close(values, table.dense()[rows, columns])


@pytest.mark.parametrize("divisors", [False, True])
def test_tables_equal_dense_products(tiny_model, divisors):
    model = tiny_model("attn-only")
    embed, qk, ov, unembed = dense_toy()
    if divisors:
        embed = embed / (embed.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    expected = {
        ("bigram",): embed @ unembed,
        ("ov", "L1H1"): embed @ ov["L1H1"] @ unembed,
        ("ov", "L0H0", "L1H1 > L2H0"): embed @ ov["L0H0"] @ ov["L1H1"] @ ov["L2H0"] @ unembed,
        ("qk", "L1H0"): embed @ qk["L1H0"] @ embed.T,
        ("qk", "L0H1", "L2H1"): embed @ qk["L2H1"] @ (embed @ ov["L0H1"]).T,
    }
    for name, table in expected.items():
        assert_close(model.matrix(*name, divisors=divisors).dense(), table)
        lookups = [({}, table), ({"row": 4}, table[4]), ({"column": 6}, table[:, 6])]
        for (where, entries), sign in itertools.product(lookups, (1, -1)):
            found = model.table(*name, **where, top=5, smallest=sign < 0, divisors=divisors)
            best = sign * (sign * entries).flatten().topk(5).values
            assert [row.value for row in found] == pytest.approx(best.tolist())
            assert [float(table[tuple(row.ids)]) for row in found] == pytest.approx(best.tolist())


@pytest.mark.parametrize("name", ["llama-llama3", "qwen3", "olmo3", "phi3"])
def test_the_qk_table_of_layer_zero_holds_the_real_scores_at_a_distance(tmp_path, name):
    changes = {"attention_bias": False} if name == "qwen3" else {}
    model = pathsum.load(tiny.save(name, tmp_path, **changes), dtype="float64")
    trace = model.expand(tiny.IDS)._run.trace.attention(0)
    for distance in (0, 2):
        score = trace.queries[0, 1, 3] @ trace.keys[0, 1, 3 - distance] * trace.weights.scale
        where = {"row": tiny.IDS[3], "column": tiny.IDS[3 - distance]}
        assert float(model.table("qk", "L0H1", **where, distance=distance)) == pytest.approx(
            float(score)
        )


def test_the_effective_embedding_is_a_lone_token_after_layer_zero(tiny_model):
    model = tiny_model("llama")
    paths = model.expand([5], 7, mlp="source")
    divisor = float(paths._run.trace.end.norm.divisor)
    entry = model.table("ov", "L1H0", row=5, column=7)
    assert entry.embedding == "effective"
    assert float(entry) / divisor == pytest.approx(paths.split("head")["L1H0"].value)
    assert model.table("ov", "L0H0").embedding == "plain"


def test_a_table_reads_its_query_as_the_matrix_does_when_its_keys_come_from_layer_zero(tiny_model):
    model = tiny_model("gpt2")
    dense = model.matrix("qk", "L0H1", "L1H0").dense()
    assert model.table("qk", "L0H1", "L1H0", top=1)[0].value == pytest.approx(float(dense.max()))


def test_skip_trigrams_join_the_two_tables(tiny_model):
    model = tiny_model("gpt2")
    qk, ov = (model.matrix(kind, "L1H0").dense() for kind in ("qk", "ov"))
    qk = qk - qk[:, :1]  # against BOS
    found = model.table("trigram", "L1H0", top=3)
    expected = (qk.amax(0) * ov.amax(1)).topk(3)
    assert [row.value for row in found] == pytest.approx(expected.values.tolist())
    source = int(expected.indices[0])
    (b1, b2), (c1, c2) = qk[:, source].topk(2).indices.tolist(), ov[source].topk(2).indices.tolist()
    names = [f'"{source}" ... "{b}" -> "{c}"' for b, c in ((b1, c1), (b1, c2), (b2, c1))]
    assert [row.name for row in (found[0], *found[0].forced)] == names
    (alone,) = model.table("trigram", "L1H0", row=source)
    assert [row.name for row in (alone, *alone.forced)] == names
    assert alone.value == pytest.approx(found[0].value, abs=1e-10)


def test_composition_and_copying_scores_equal_dense_ones(tiny_model):
    model = tiny_model("attn-only")
    embed, qk, ov, unembed = dense_toy()
    scores = model.compose()
    assert len(scores) == 3 * 3 * 4
    for row in scores:
        a, b = (
            ov[row.earlier],
            {"Q": qk[row.later], "K": qk[row.later].T, "V": ov[row.later]}[row.kind],
        )
        assert row.value == pytest.approx(float((a @ b).norm() / a.norm() / b.norm()))
        assert row.adjusted == pytest.approx(row.value - scores.baseline)
    mine = [row for row in scores if "L1H0" in row.name and row.kind == "K"]
    assert list(model.compose("1.0", kind="k")) == mine
    for row in model.heads():
        table = embed @ ov[row.name] @ unembed
        eigenvalues = torch.linalg.eigvals(table)
        assert row.copying == pytest.approx(float(eigenvalues.sum().real / eigenvalues.abs().sum()))
        ranks = (table > table.diagonal()[:, None]).sum(1)
        assert row.own_rank == pytest.approx(int(ranks.median()) / 22)
        own = model.table("ov", row.name, own=True)["among the 10 smallest"]
        assert own.value == pytest.approx(float((ranks >= 13).double().mean()))


def test_the_baseline_is_what_random_matrices_score():
    def head(seed):
        return {
            key: random(seed + n, 96, 16) @ random(seed + n + 1, 16, 96)
            for n, key in ((0, "ov"), (2, "qk"))
        }

    layers = [[head(100 * layer + 10 * index) for index in range(4)] for layer in range(2)]
    scores = pathsum.from_matrices(random(1, 5, 96), random(2, 96, 5), layers).compose()
    assert sum(row.value for row in scores) / len(scores) == pytest.approx(
        scores.baseline, rel=0.03
    )


def planted_induction_circuit(vocab=12, context=24):
    """The stream holds the token, the position, the previous token and the output, each one-hot."""
    width = 3 * vocab + context
    token, before, output, position = torch.eye(width).double().split([vocab] * 3 + [context])

    def idle(seed):
        return {
            "qk": 0.05 * random(seed, width, width),
            "ov": 0.01 * random(seed + 1, width, width),
        }

    previous = {"qk": 30 * position[1:].T @ position[:-1], "ov": token.T @ before}
    induction = {"qk": 30 * token.T @ before, "ov": token.T @ output}
    layers = [[idle(0), previous, idle(2)], [idle(4), idle(6), induction]]
    return pathsum.from_matrices(token, 10 * output.T, layers, positions=position)


def test_planted_heads_are_found_and_no_others():
    model = planted_induction_circuit()
    heads = model.heads()
    assert [(r.name, r.fed_by) for r in heads if r.induction > 0.2 or r.fed_by] == [
        ("L1H2", "L0H1")
    ]
    assert [row.name for row in heads if row.previous > 0.2] == ["L0H1"]
    assert not [row for row in heads if row.duplicate > 0.2]
    assert heads["L1H2"].copying == pytest.approx(1)
    assert [row.name for row in model.compose() if row.adjusted > 0.05] == ["L0H1 -> L1H2:K"]
    assert model.table("qk", "L0H1", "L1H2", own=True)["the largest"].value == 1
    paths = model.expand([3, 7, 1, 9, 7])
    assert paths.top(1)[0].name == "input@2 > L1H2@4"
    assert paths.attention("L1H2")[0].name == "token x L0H1"


def test_published_heads_of_gpt2(gpt2):
    """From TransformerLens's demos (commit 52c42edd)."""
    heads = gpt2.heads()
    assert {row.name for row in heads[:4]} == {"L5H1", "L5H5", "L6H9", "L7H10"}
    assert [(row.induction, row.fed_by) for row in heads[:4]] == [
        (pytest.approx(0.9, abs=0.05), "L4H11")
    ] * 4
    assert (heads[4].name, heads[4].induction) == ("L7H2", pytest.approx(0.85, abs=0.03))
    assert heads["L4H11"].previous == pytest.approx(0.99, abs=0.01)
    assert {"L0H5", "L3H0"} <= {row.name for row in sorted(heads, key=lambda r: -r.duplicate)[:3]}
    copying = {"L11H3": 0.9995, "L1H11": -0.9986, "L9H9": 0.2551, "L11H10": 0.9945}
    assert {name: heads[name].copying for name in copying} == pytest.approx(copying, abs=2e-4)
    assert gpt2.compose("L5H5")["L4H11 -> L5H5:K"].value == pytest.approx(0.0972, abs=1e-4)


def test_published_copy_suppression(gpt2):
    """From McDougall et al. (2023)."""
    own = gpt2.table("ov", "L10H7", own=True)
    assert own["among the 10 smallest"].value == pytest.approx(0.8470, abs=1e-4)


@pytest.mark.parametrize("name", tiny.SMALL)
def test_every_command_on_weights_works_on_every_family(shell, folder_of, name):
    for verb, *more in (
        ["table", "bigram"],
        ["table", "trigram", "L1H0"],
        ["table", "qk", "0.0", "1.1"],
        ["compose"],
        ["heads", "--sort", "previous"],
        ["info"],
    ):
        assert any(row["value"] for row in shell.json(verb, folder_of(name), *more)["rows"])
    assert "exact" in shell.text(verb, folder_of(name))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["vo", "L0H0"], {}, "not a known table"),
        (["ov"], {}, "one head or more"),
        (["bigram", "L0H0"], {}, "no head"),
        (["ov", "L1H0", "L0H0"], {}, "cannot read"),
        (["qk", "L1H0"], {"distance": 1}, "no rotary"),
        (["ov", "L1H0"], {"row": 1, "own": True}, "no row"),
        (["ov", "L1H0"], {"embedding": "full"}, "plain, effective"),
    ],
)
def test_bad_tables_are_refused(tiny_model, arguments, options, message):
    with pytest.raises(PathsumError, match=message):
        tiny_model("gpt2").table(*arguments, **options)


def test_the_example_trains_an_induction_circuit_that_pathsum_finds(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_induction.py"))
    torch.manual_seed(0)
    weights = example["train"](1200)
    example["save"](weights, tmp_path / "toy")
    model, ids = pathsum.load(tmp_path / "toy"), example["batch"](1)[0]
    assert_close(
        model.expand(ids).frozen(ids), example["logits"](weights, ids)[0], atol=1e-3, rtol=0
    )
    heads = model.heads()
    assert heads[0].induction > 0.5
    assert heads[heads[0].fed_by].previous > 0.3
    example["take_apart"](tmp_path / "toy")
    assert capsys.readouterr().out.count("===") == 6


@pytest.mark.parametrize(
    "part", ["embed_in", "embed_out", "final_layer_norm", "layers.1.attention"]
)
def test_a_weight_that_is_not_finite_is_refused(shell, folder_of, tmp_path, part):
    folder = shutil.copytree(folder_of("gpt_neox"), tmp_path / "model")
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    name = next(key for key in tensors if part in key and key.endswith("weight"))
    tensors[name].view(-1)[-1] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    commands = [["heads"], ["table", "ov", "L1H0"], ["table", "ov", "L1H0", "--own"]]
    if part != "embed_in":  # A prompt reads only its own tokens' embeddings.
        commands += [
            [verb, "3 17", "--target", "7", "--versus", "2"] for verb in ("explain", "patch")
        ]
    for verb, *rest in commands + [["compose"]] * ("attention" in part):
        assert "not finite" in shell.error(verb, folder, *rest)
