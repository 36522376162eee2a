from itertools import product

import pytest
import torch
from allocations import Allocations
from jaxtyping import TypeCheckError

import pathsum
from pathsum.model import precision

import tiny
from enumeration import values_of
from simulated_gpu import CUDA, simulated_gpu


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("stored", [torch.float64, torch.bfloat16])
def test_a_product_is_the_same_however_the_weight_is_cut(monkeypatch, threads, stored):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(precision, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(precision, "_WIDENED_ON_CPU", 200)
    random = torch.Generator().manual_seed(0)
    whole = torch.randn(50, 50, generator=random).to(stored)
    for matrix, m, n, batch in product(
        (whole, whole.T), (48, 49), (1, 7, 12), ([], [0], [2, 3], [200])
    ):
        x, weight = torch.randn(*batch, m, generator=random).double(), matrix[:m, :n]
        torch.testing.assert_close(precision.matmul(x, weight), x @ weight.double())


def test_the_shapes_in_signatures_are_enforced_in_these_tests():
    with pytest.raises(TypeCheckError):
        precision.matmul(torch.ones(2, 3), torch.ones(4, 5))


def narrow_llama():
    return tiny.reference_model("llama", head_dim=8).bfloat16()


def products_on_a_gpu(folder, monkeypatch, mm=None):
    """A contrast's split, and the dtype of each weight that a product was given."""
    stored, matmul = set(), precision._widened
    monkeypatch.setattr(precision, "_WORTH_TWO_PIECES", 0)
    monkeypatch.setattr(precision, "room_for_a_copy", lambda *_: False)
    monkeypatch.setattr(precision, "_widened", lambda x, w: stored.add(w.dtype) or matmul(x, w))
    if mm:
        monkeypatch.setattr(torch, "mm", mm)
    with simulated_gpu():
        paths = pathsum.load(folder).expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
        return values_of(paths.split("through,port")), stored


def test_two_pieces_keep_sixteen_bits_of_the_stream():
    random = torch.Generator().manual_seed(0)
    x = torch.randn(3, 5, 300, generator=random) * torch.logspace(-20, 20, 5)[:, None]
    weight = torch.randn(300, 40, generator=random).bfloat16()
    exact, sizes = x.double() @ weight.double(), x.double().abs() @ weight.double().abs()
    with simulated_gpu():
        found = precision.matmul(x.cuda(), weight.cuda()).cpu()
    assert ((found - exact).abs() < 2**-16 * sizes).all()
    assert ((x.bfloat16().double() @ weight.double() - exact).abs() > 2**-16 * sizes).any()


def rounded(a, b, out_dtype):
    return (a.float() @ b.float()).bfloat16().to(out_dtype)


@pytest.mark.parametrize("mm", [None, rounded, lambda a, b: a @ b], ids=["right", "wrong", "old"])
def test_two_pieces_are_used_only_if_they_agree(tmp_path, monkeypatch, mm):
    narrow_llama().save_pretrained(tmp_path)
    exact = pathsum.load(tmp_path, dtype="float64").expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
    expected = values_of(exact.split("through,port"))
    found, widened = products_on_a_gpu(tmp_path, monkeypatch, mm)
    assert widened == ({torch.bfloat16} if mm else set())
    assert found == pytest.approx(expected, abs=2e-4)


def test_only_a_large_bfloat16_model_stays_narrow_for_tensor_cores(monkeypatch):
    monkeypatch.setattr(precision, "free_memory", lambda device: 1e12)
    narrow, wide = [torch.bfloat16], torch.float32
    with simulated_gpu():
        assert not precision.widens(10**10, narrow, wide, CUDA)
        assert precision.widens(10**9, narrow, wide, CUDA)
        assert precision.widens(10**10, [torch.float16], wide, CUDA)
        assert precision.widens(10**10, narrow, torch.float64, CUDA)
        assert precision.widens(10**10, narrow, wide, torch.device("cpu"))


def test_a_gradient_keeps_no_widened_weight():
    weight, x = torch.randn(300, 200).bfloat16(), torch.randn(2, 300, requires_grad=True)
    with Allocations() as made:
        y = precision.matmul(x, weight)
    assert made.held < weight.nbytes / 10
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0][0], weight.float().sum(1))


def test_two_pieces_invent_no_source_of_an_edit(tmp_path, monkeypatch):
    narrow_llama().save_pretrained(tmp_path)
    monkeypatch.setattr(precision, "_WORTH_TWO_PIECES", 0)
    ids = [11, 8, 2, 15, 20, 4, 9, 3, 7, 5]
    with simulated_gpu():
        paths = pathsum.load(tmp_path).expand(ids, 7, edit="mlp@2", contrast=[11, 8, 0, *ids[3:]])
        assert [row.name for row in paths.split("token")] == ["edit@2"]
