"""A model in memory that changes after it is loaded."""

import copy
import pickle

import pytest
import torch

import pathsum
from pathsum import PathsumError
from pathsum.model.watching import checksums

import tiny
from adapters import adapted
from enumeration import assert_same, values_of
from simulated_gpu import simulated_gpu

AGAIN = "The model in memory has changed since it was loaded, so it was read again."


def train(model, **options):
    """One step, on the parameters that take gradients or else on all."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        model.requires_grad_(True)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.05, **options)
    ids = torch.tensor([tiny.IDS])
    model(ids, labels=ids).loss.backward()
    optimiser.step()


def first_matrix(model):
    return model.gpt_neox.layers[0].attention.query_key_value.weight


def replace_module(model):
    model.gpt_neox.final_layer_norm = torch.nn.LayerNorm(16)


CHANGES = {
    "training": train,
    "a fused optimiser": lambda model: train(model, fused=True),
    "a write through data": lambda model: first_matrix(model).data[20, 3].add_(5),
    "new data": lambda model: setattr(first_matrix(model), "data", -first_matrix(model)),
    "a new module": replace_module,
    "an adapter": lambda model: adapted(model),
}


def total(model):
    with torch.no_grad():
        logits = model(torch.tensor([tiny.IDS])).logits[0, -1]
    return float(logits[7] - logits.mean())


@pytest.mark.parametrize(
    ("change", "dtype"), [*((change, "float32") for change in CHANGES), ("training", "float64")]
)
def test_every_answer_after_a_change_is_that_of_a_fresh_load(change, dtype):
    def answers(model):
        return model.expand(tiny.IDS, 7).split("head"), model.table("ov", "L1H0"), model.compose()

    live = tiny.reference_model("gpt_neox")
    model = pathsum.load(live, dtype=dtype)
    before, *_ = answers(model)
    assert before.notes == []
    CHANGES[change](live)
    after, fresh = answers(model), answers(pathsum.load(live, dtype=dtype))
    assert after[0].total == pytest.approx(total(live), abs=1e-4)
    assert abs(after[0].total - before.total) > 1e-3
    for ours, theirs in zip(after, fresh, strict=True):
        assert ours.notes[0] == AGAIN
        assert_same(values_of(ours), values_of(theirs))


def test_a_model_that_is_only_run_is_not_read_again():
    live = tiny.reference_model("llama-dynamic").requires_grad_(True)
    model = pathsum.load(live)
    live.train()(torch.ones(1, 40, dtype=torch.long)).logits.sum().backward()
    live.generate(torch.tensor([tiny.IDS]), max_new_tokens=2)
    assert model.info().notes == []


@pytest.mark.parametrize(
    "name", ["gpt_neox", "bloom", "gpt2", "granite", "gemma2", "gpt_oss", "lora"]
)
def test_the_least_write_to_one_entry_of_any_tensor_is_noticed(name):
    live = (
        adapted("qwen2_moe", target_modules=["q_proj"], use_dora=True) if name == "lora" else None
    )
    live = live or tiny.reference_model(name)
    watch = pathsum.load(live)._loaded.watch
    for key, tensor in [*live.named_parameters(), *live.named_buffers()]:
        entry = tensor.data.view(-1)[tensor.numel() // 3 :][:1]
        old = entry.clone()
        entry.copy_(old.nextafter(old + 1))
        assert watch.changed(), key
        entry.copy_(old)
    assert not watch.changed()


@pytest.mark.parametrize("name", ["gpt_neox", "bloom", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_few_entries_of_a_large_fused_matrix_reach_the_next_answer(name, dtype):
    live = tiny.reference_model(name, hidden_size=192)
    model = pathsum.load(live, dtype=dtype)
    before = model.expand(tiny.IDS, 7).total
    fused = [tensor for tensor in live.parameters() if sorted(tensor.shape) == [192, 576]][-1]
    (fused if name != "gpt2" else fused.T).data[-12:, 20:40] += 3
    after = model.expand(tiny.IDS, 7)
    assert abs(after.total - before) > 0.01
    assert after.total == pytest.approx(total(live), abs=2e-3)
    assert abs(after.error) < 2e-3


def test_an_expansion_refuses_a_write_to_one_entry_of_a_large_matrix():
    live = tiny.reference_model("llama", intermediate_size=6000)
    paths = pathsum.load(live).expand(tiny.IDS, 7)
    live.model.layers[0].mlp.up_proj.weight.data[100, 7] += 1
    for use in (paths.top, lambda: copy.deepcopy(paths)):
        with pytest.raises(PathsumError, match="changed since this expansion was made"):
            use()


def test_checksums_see_entries_that_only_change_signs_or_places():
    matrix = torch.tensor([[1.0, -2, 3, 4], [-5, 6, 7, 8]])
    signs = torch.tensor([1, -1, 1, -1])
    variants = [matrix, -matrix, matrix * signs, matrix * -signs, matrix.flip(0), matrix.flip(1)]
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        assert len(set(checksums([one.to(dtype) for one in variants]))) == len(variants)
        with simulated_gpu():
            sums = checksums([one.to("cuda", dtype) for one in (*variants, matrix)])
        assert (len(set(sums)), sums[-1]) == (len(variants), sums[0])


def test_a_square_matrix_that_is_turned_over_is_noticed():
    live = tiny.reference_model("gpt2")
    model, weight = pathsum.load(live), live.transformer.h[1].attn.c_proj.weight
    before = model.expand(tiny.IDS, 7).total
    weight.data = weight.data.T
    assert before != model.expand(tiny.IDS, 7).total == pytest.approx(total(live), abs=1e-4)


def test_watching_leaves_the_models_memory_resizable():
    live = tiny.reference_model("gpt2")
    pathsum.load(live).info()
    assert all(tensor.untyped_storage().resizable() for tensor in live.parameters())


def test_a_write_during_a_question_is_an_error():
    live = tiny.reference_model("gpt2")

    def rows():
        live.transformer.h[0].ln_1.bias.add_(1)
        yield tiny.IDS

    with pytest.raises(PathsumError, match="changed while this question was being answered"):
        pathsum.load(live).patch(rows(), "L0H0", target=7)


def test_a_copy_that_is_made_after_a_change_has_all_of_it():
    live = tiny.reference_model("gpt_neox")
    model = pathsum.load(live)
    train(live)
    assert copy.deepcopy(model).expand(tiny.IDS, 7).total == pytest.approx(total(live), abs=1e-4)


def test_a_model_made_in_inference_mode_is_watched_too():
    with torch.inference_mode():
        live = tiny.reference_model("gpt_neox")
        model = pathsum.load(live)
        first_matrix(live).neg_()
        assert model.expand(tiny.IDS, 7).total == pytest.approx(total(live), abs=1e-4)


def halving(module, inputs, output):
    return output / 2 if isinstance(module, torch.nn.Linear) else None


@pytest.mark.parametrize(
    "add",
    [
        lambda mlp: mlp.down_proj.register_forward_hook(halving),
        lambda mlp: mlp.register_forward_pre_hook(lambda module, inputs: inputs[0] / 2),
        lambda mlp: mlp.register_forward_hook(lambda module, inputs, output: output[0, 14]),
        lambda mlp: torch.nn.modules.module.register_module_forward_hook(halving),
    ],
)
def test_a_later_hook_is_an_error_for_as_long_as_it_is_there(add):
    live = tiny.reference_model("llama")
    model = pathsum.load(live)
    before = model.expand(tiny.IDS, 7).total
    with add(live.model.layers[0].mlp):
        for use in (lambda: model.expand(tiny.IDS), model.compose, lambda: model.patch([tiny.IDS])):
            with pytest.raises(
                PathsumError, match=r"changed since it was loaded.*Remove any hooks"
            ):
                use()
        assert "Llama" in repr(model)
    after = model.expand(tiny.IDS, 7).split("head")
    assert (after.total, after.notes) == (before, [])


def test_a_patched_method_or_constant_is_an_error():
    for name, value in (("forward", lambda x: x), ("variance_epsilon", 5.0)):
        live = tiny.reference_model("llama")
        model = pathsum.load(live)
        setattr(live.model.norm, name, value)
        with pytest.raises(PathsumError, match="hooks or patches"):
            model.info()


def test_a_hook_that_the_test_tokens_do_not_set_off_gets_a_note():
    live = tiny.reference_model("llama")
    model = pathsum.load(live)
    live(torch.tensor([tiny.IDS]), output_hidden_states=True)
    assert not any("hooks" in note for note in model.info().notes)
    live.model.norm.register_forward_hook(lambda _, x, y: y * 0 if y.shape[1] == 4 else y)
    assert "has hooks, on model.norm" in model.expand(tiny.IDS).split("head").notes[1]


def test_a_copy_keeps_the_weights_that_it_had():
    live = tiny.reference_model("gpt2")
    model = pathsum.load(live)
    before = model.expand(tiny.IDS, 7).total
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    train(live)
    assert [one.expand(tiny.IDS, 7).total for one in copies] == pytest.approx([before] * 2)
    assert model.expand(tiny.IDS, 7).total != pytest.approx(before)


def test_a_result_about_the_model_outlives_training():
    live, twin = tiny.reference_model("gpt2"), tiny.reference_model("gpt2")
    asked = [pathsum.load(one).patch([tiny.IDS], "L0H0", target=7) for one in (live, twin)]
    train(live)
    assert asked[0].to_dict() == asked[1].to_dict()


def test_results_outlive_training_and_expansions_refuse_it():
    def results(paths):
        return paths.top(), paths.split("head"), paths.tree(), paths.swap(1, 9), paths.importance()

    live, twin = tiny.reference_model("gpt2"), tiny.reference_model("gpt2")
    paths, expected = (pathsum.load(one).expand(tiny.IDS, 7) for one in (live, twin))
    made, side = results(paths), paths.key("L1H0")
    train(live)
    assert [one.to_dict() for one in made] == [one.to_dict() for one in results(expected)]
    assert list(map(repr, made)) == list(map(repr, results(expected)))
    assert (paths.total, repr(paths)) == (expected.total, repr(expected))
    for use in (paths.top, side.top, lambda: paths.error, lambda: paths.attention("L1H0")):
        with pytest.raises(PathsumError, match="changed since this expansion was made"):
            use()


def test_an_expansion_outlives_a_change_to_what_it_does_not_share():
    # A merged matrix is our own, and so is one that was narrowed to float32.
    for live in (adapted("llama"), tiny.reference_model("llama").double()):
        model = pathsum.load(live)
        paths, expected = model.expand(tiny.IDS, 7), model.expand(tiny.IDS, 7).top().to_dict()
        for name, parameter in live.named_parameters():
            parameter.requires_grad_("lora" in name)
        train(live)
        assert model.expand(tiny.IDS, 7).total != pytest.approx(paths.total)
        assert paths.top().to_dict() == expected
