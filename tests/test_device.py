"""Every question gives on a GPU what it gives on the CPU.

The GPU is simulated, unless PATHSUM_TEST_DEVICE names a real one, as `make test-gpu` does.
"""

import contextlib
import os

import pytest
import torch
from asker import GROUPS, Asker, answers, differences, groups_for, plain

import pathsum
from pathsum.linear.targets import exact

import tiny
from simulated_gpu import simulated_gpu

REAL = os.environ.get("PATHSUM_TEST_DEVICE")


def gpu():
    return contextlib.nullcontext() if REAL else simulated_gpu()


def cases():
    """A real GPU is asked everything of every family. The simulation is slow, and is asked less."""
    for name in (*tiny.SMALL, "qwen3_5_text", "gemma4_text"):
        for group in groups_for(name):
            if REAL or group == "basics" or name in ("gpt2", "gpt_oss"):
                yield name, group
    if not REAL:
        yield from (
            (name, group)
            for name in ("qwen3_5_text", "gemma4_text")
            for group in ("two_runs", "replies")
        )


@pytest.mark.parametrize(("name", "group"), list(cases()))
def test_a_gpu_gives_what_the_cpu_gives(folder_of, tiny_model, name, group):
    expected = answers(tiny_model(name), group)
    with gpu():
        model = pathsum.load(folder_of(name), device=REAL or "auto", dtype="float64")
        assert "on cuda" in repr(model)
        found = answers(model, group)
    assert not differences(found, expected, 1e-7)


@pytest.mark.parametrize("group", GROUPS)
def test_a_live_bfloat16_model_stays_on_its_gpu_and_gives_float32s_digits(group):
    # With heads of this width, CUDA takes its fused attention, as it does for a real model.
    live = tiny.reference_model("llama", head_dim=8).bfloat16()
    expected = answers(pathsum.load(live, dtype="float64"), group)
    with gpu():
        # Module.to would keep the simulation's old tensors, and only change their data.
        for module in live.modules():
            for held in (module._parameters, module._buffers):
                held |= {name: x.to(REAL or "cuda") for name, x in held.items() if x is not None}
        model = pathsum.load(live)
        assert "on cuda" in repr(model)
        found = answers(model, group)
    assert not differences(found, expected, 1e-3)


def transfers(folder, length, group):
    prompt = [*tiny.IDS, *range(length - len(tiny.IDS))]
    with simulated_gpu() as counted:
        model = pathsum.load(folder, dtype="float64")
        counted.clear()
        for _, answer in getattr(Asker(model, prompt, [*tiny.CONTRAST, *prompt[4:]]), group)():
            plain(answer)
    return counted


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    return tiny.save("gpt2", tmp_path_factory.mktemp("wide"), num_attention_heads=12, n_inner=60)


@pytest.mark.parametrize("group", GROUPS)
def test_transfers_to_the_host_do_not_grow_with_units_or_positions(folder_of, wide_folder, group):
    """Each one makes the host wait for the GPU. Here there are six times as many of everything."""
    few, many = transfers(folder_of("gpt2"), 4, group), transfers(wide_folder, 24, group)
    assert few
    # How often a line runs also depends a little on what a search happens to find.
    growing = {line: (few[line], many[line]) for line in many if many[line] > 2 * few[line] + 4}
    assert not growing


@pytest.mark.parametrize("by", ["head", "through,port", "token", "order"])
def test_transfers_over_a_file_do_not_grow_with_layers_or_prompts(tmp_path, by):
    def counted(layers, prompts):
        folder = tiny.save("gpt2", tmp_path / str(layers), num_hidden_layers=layers)
        rows = [[3, n, 5, 11, 2, 8, 9, 4, 1][: 8 + n % 2] for n in range(prompts)]
        rows = [{"prompt": ids, "contrast": [4, *ids[1:]], "target": 7} for ids in rows]
        with simulated_gpu() as found:
            model = pathsum.load(folder, dtype="float64")
            found.clear()
            model.run(rows, by=by)
        return found

    assert counted(2, 2) == counted(6, 12)


def test_the_simulation_refuses_and_counts_what_a_gpu_would():
    with simulated_gpu() as counted:
        there, here = torch.ones(3, device="cuda") * 2, torch.ones(3)
        for mistake in (
            lambda: there + here,
            lambda: there.sum() * here,
            lambda: torch.cat([here, there]),
            lambda: here[there > 0],
            lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        ):
            with pytest.raises(RuntimeError, match="CPU"):
                mistake()
        with pytest.raises(TypeError, match="NumPy"):
            there.numpy()
        assert (there[torch.tensor([0, 1])] * here.sum()).tolist() == [6, 6]
        assert exact(there).numpy().tolist() == [2, 2, 2]
        assert counted.total() == 1  # Only pathsum's own are counted.
