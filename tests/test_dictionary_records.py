"""A dictionary is given the vectors that it was trained on, and is refused if it cannot be.

The reference processes a model's weights as TransformerLens does, and reads the vectors off that
model. tests/peers/test_saved_dictionaries.py compares with the libraries themselves.
"""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import pathsum
from pathsum import PathsumError

import tiny
from autoencoders import SIZE, Autoencoder, fitted

EVERY = [0, *range(tiny.VOCAB)]
CENTRE, FOLD, VALUES = "center_writing_weights", "fold_ln", "fold_value_biases"
DEFAULTS = (CENTRE, FOLD, VALUES)
STREAM, MIXED, MLP_IN = "blocks.1.hook_resid_pre", "blocks.1.attn.hook_z", "blocks.1.mlp.hook_in"
MLP_OUT, NEURONS = "blocks.1.hook_mlp_out", "blocks.1.mlp.hook_post"
EXAMPLE = Path(__file__).parents[1] / "examples" / "dictionary"
close = torch.testing.assert_close


def vectors_after(steps, ids):
    """By hook, from transformers' tiny GPT-2 with its weights processed."""
    model = tiny.reference_model("gpt2").double().transformer
    for block in model.h:
        heads, mlp = block.attn, block.mlp
        for norm, reader in ((block.ln_1, heads.c_attn), (block.ln_2, mlp.c_fc)):
            if FOLD in steps:
                reader.bias += norm.bias @ reader.weight
                reader.weight *= norm.weight[:, None]
                norm.reset_parameters()
        if VALUES in steps:
            heads.c_proj.bias += heads.c_attn.bias[24:] @ heads.c_proj.weight
            heads.c_attn.bias[24:] = 0
    for name, tensor in model.named_parameters():
        if CENTRE in steps and (name.startswith(("wte", "wpe")) or "c_proj" in name):
            tensor -= tensor.mean(-1, keepdim=True)
    block, seen = model.h[1], {}
    inputs = {STREAM: block.ln_1, MIXED: block.attn.c_proj, MLP_IN: block.mlp}
    for hook, module in (inputs | {NEURONS: block.mlp.c_proj}).items():
        module.register_forward_pre_hook(lambda _, x, hook=hook: seen.update({hook: x[0][0]}))
    block.mlp.register_forward_hook(lambda _, x, y: seen.update({MLP_OUT: y[0]}))
    model(torch.tensor([ids]))
    return seen


def trained(vectors, hook):
    x, y = vectors[hook][1:], vectors[MLP_OUT if hook == MLP_IN else hook][1:]
    return Autoencoder(x.shape[1], y.shape[1]).fit(x, y)


def save(coder, folder, hook, steps):
    about = {"model_from_pretrained_kwargs": dict.fromkeys(steps, True)}
    return coder.save(folder, hook, MLP_OUT if hook == MLP_IN else None, metadata=about)


@pytest.mark.parametrize("hook", [STREAM, MIXED, MLP_IN, MLP_OUT, NEURONS])
@pytest.mark.parametrize("steps", [(CENTRE,), (FOLD,), (VALUES,), DEFAULTS], ids="+".join)
def test_each_step_of_processing_is_followed_at_each_site(tiny_model, tmp_path, steps, hook):
    model, coder = tiny_model("gpt2"), trained(vectors_after(steps, EVERY), hook)
    asked = {"dictionary": model.dictionary(save(coder, tmp_path, hook, steps))}
    a, b = (vectors_after(steps, ids) for ids in (tiny.IDS, tiny.CONTRAST))
    paths = model.expand(tiny.IDS, 7, **asked)
    close(paths.activation("L1F*"), coder.encode(a[hook]))
    errors = a[MLP_OUT if hook == MLP_IN else hook] - coder.decode(coder.encode(a[hook]))
    close(paths._run.codes[0].errors[0], errors)
    assert paths.error == pytest.approx(0, abs=1e-10)
    ends = [float(coder.preactivations(run[hook])[-1, 2]) for run in (a, b)]
    for contrast, total in ((None, ends[0]), (tiny.CONTRAST, ends[0] - ends[1])):
        fed = model.expand(tiny.IDS, "L1F2", contrast=contrast, **asked)
        assert (fed.total, fed.error) == pytest.approx((total, 0), abs=1e-9)


@pytest.mark.parametrize("hook", [MIXED, MLP_IN])
@pytest.mark.parametrize("steps", [(), DEFAULTS], ids="+".join)
def test_processing_that_is_not_recorded_is_found_by_trying(tiny_model, tmp_path, steps, hook):
    model, coder = tiny_model("gpt2"), trained(vectors_after(steps, EVERY), hook)
    paths = model.expand(tiny.IDS, dictionary=save(coder, tmp_path, hook, ()))
    close(paths.activation("L1F*"), coder.encode(vectors_after(steps, tiny.IDS)[hook]))


@pytest.mark.parametrize("name", ["llama", "gemma2", "shortformer"])
def test_a_model_that_transformer_lens_does_not_centre_is_not_centred(tiny_model, tmp_path, name):
    model = tiny_model(name)
    coder = fitted(model, STREAM)
    paths = model.expand(tiny.IDS, dictionary=save(coder, tmp_path, STREAM, DEFAULTS))
    close(paths.activation("L1F*"), coder.encode(paths.activation("R1")))


def test_folding_takes_the_gain_and_bias_from_solus_neurons(tiny_model, tmp_path):
    config, tensors = tiny.toy_checkpoint(attn_only=False)
    gain, bias = (tensors[f"blocks.1.mlp.ln.{part}"].double() for part in "wb")
    tensors = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    tensors["blocks.1.mlp.b_out"] += bias @ tensors["blocks.1.mlp.W_out"]
    tensors["blocks.1.mlp.W_out"] *= gain[:, None]
    tensors |= {"blocks.1.mlp.ln.w": torch.ones_like(gain), "blocks.1.mlp.ln.b": 0 * bias}
    folded = pathsum.load(tiny.save_toy(tmp_path / "folded", config, tensors), dtype="float64")
    folder = save(fitted(folded, NEURONS), tmp_path / "sae", NEURONS, (FOLD,))

    def answers(model):
        asked = {"contrast": tiny.CONTRAST, "dictionary": folder}
        splits = [
            model.expand(tiny.IDS, 7, **asked).split("feature"),
            model.expand(tiny.IDS, "L1F2", **asked).split("head"),
            model.patch(tiny.IDS, "L1F*", target=7, **asked),
        ]
        return {row.name: row.value for split in splits for row in split}

    assert answers(tiny_model("solu")) == pytest.approx(answers(folded))


@pytest.mark.parametrize(
    ("name", "hook", "step"),
    [
        ("gpt2", MIXED, "refactor_factored_attn_matrices"),
        ("bloom", STREAM, CENTRE),
        ("gpt_oss", MIXED, VALUES),
    ],
)
def test_processing_that_cannot_be_followed_is_refused(tiny_model, tmp_path, name, hook, step):
    model = tiny_model(name)
    with pytest.raises(PathsumError, match=f"{step}. pathsum cannot work out"):
        model.dictionary(save(fitted(model, hook), tmp_path, hook, (step,)))


def test_a_stored_run_knows_how_its_dictionary_is_folded(tiny_model, tmp_path):
    model, coder = tiny_model("gpt2"), trained(vectors_after((VALUES,), EVERY), MIXED)
    asked = {"by": "feature", "target": 7, "output": tmp_path / "run.csv"}
    model.run([tiny.IDS], dictionary=save(coder, tmp_path / "a", MIXED, (VALUES,)), **asked)
    with pytest.raises(PathsumError, match=r"run\.csv"):
        model.run(
            [tiny.IDS], dictionary=save(coder, tmp_path / "b", MIXED, (FOLD, VALUES)), **asked
        )


@pytest.mark.parametrize("subclass", [False, True])
@pytest.mark.parametrize("hook", [STREAM, MIXED, MLP_IN])
def test_a_saelens_object_that_runs_by_its_own_methods_keeps_its_record(
    tiny_model, tmp_path, hook, subclass
):
    model, coder = tiny_model("gpt2"), trained(vectors_after(DEFAULTS, EVERY), hook)
    config = json.loads((save(coder, tmp_path, hook, DEFAULTS) / "cfg.json").read_text())

    class Unknown(Autoencoder):
        __module__ = "sae_lens.saes.unknown"
        cfg = SimpleNamespace(to_dict=lambda: config | {"architecture": "unknown"})

        def turn_off_forward_pass_hook_z_reshaping(self):
            self.flat = True

    coder.__class__ = type("Own", (Unknown,), {}) if subclass else Unknown
    paths = model.expand(tiny.IDS, dictionary=coder)
    close(paths.activation("L1F*"), coder.encode(vectors_after(DEFAULTS, tiny.IDS)[hook]))
    assert not hasattr(coder, "flat")
    config["metadata"]["hook_head_index"] = 1
    with pytest.raises(PathsumError, match="for one head"):
        model.dictionary(coder)


@pytest.mark.parametrize(
    ("config", "transcodes"),
    [
        ({"skip_connection": True}, True),
        ({"skip_connection": True, "transcode": False}, True),
        ({"skip_connection": True, "transcode": False}, False),
        ({}, True),
        ({}, False),
    ],
)
def test_sparsifys_older_transcoders_read_the_input_less_b_dec(
    tiny_model, tmp_path, config, transcodes
):
    vectors, coder = vectors_after((), EVERY), Autoencoder(12)
    hook, skip = MLP_IN if transcodes else MLP_OUT, torch.zeros(12, 12, dtype=torch.float64)
    x, y = vectors[hook][1:], vectors[MLP_OUT][1:]
    if config:
        skip = torch.linalg.lstsq(x, y).solution / 2
    coder.fit(x, y - x @ skip)
    tensors = {"encoder.weight": coder.up.T, "W_dec": coder.down, "b_dec": coder.mean}
    tensors["encoder.bias"] = coder.threshold + coder.mean @ coder.up
    tensors |= {"W_skip": skip.T} if config else {}
    (folder := tmp_path / "h.1.mlp").mkdir()
    save_file({k: x.detach().contiguous() for k, x in tensors.items()}, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"k": SIZE} | config))
    paths = tiny_model("gpt2").expand(tiny.IDS, dictionary=folder)
    close(paths.activation("L1F*"), coder.encode(vectors_after((), tiny.IDS)[hook]))


@pytest.mark.parametrize("centred", [False, True])
def test_centring_is_found_where_it_hardly_changes_the_error(gpt2, tmp_path, centred):
    """GPT-2's vectors have small means. The example was trained on them as they are."""
    weights = {k: x.float() for k, x in load_file(EXAMPLE / "sae_weights.safetensors").items()}
    if centred:
        weights |= {k: weights[k] - weights[k].mean(-1, keepdim=True) for k in ("W_dec", "b_dec")}
    save_file(weights, tmp_path / "sae_weights.safetensors")
    config = json.loads((EXAMPLE / "cfg.json").read_text())
    del config["metadata"]["model_from_pretrained_kwargs"]
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    assert gpt2.dictionary(tmp_path).centred == centred


def test_a_guess_that_the_prompt_contradicts_is_refused(tiny_model, tmp_path):
    """By heart, it knows the prompt's folded vectors well, and the sample's plain ones badly."""
    model, ids, coder = tiny_model("gpt2"), [3, 17, 5, 11, 2, 9], Autoencoder(12)
    prompt, sample = vectors_after((FOLD,), ids), vectors_after((), EVERY)
    x = torch.cat([prompt[MLP_IN], sample[MLP_IN]])
    y = torch.cat([prompt[MLP_OUT], sample[MLP_OUT].flip(0)])
    coder.up.data = torch.randn(12, 32, generator=torch.Generator().manual_seed(0)).double()
    coder.threshold.data = torch.zeros(32).double()
    coder.down.data = torch.linalg.pinv(coder.encode(x)) @ (y - coder.mean)
    with pytest.raises(PathsumError, match="does best with the input of MLP 1 before its"):
        model.expand(ids, dictionary=save(coder, tmp_path / "a", MLP_IN, ()))
    paths = model.expand(ids, dictionary=save(coder, tmp_path / "b", MLP_IN, (FOLD,)))
    assert paths.split("feature").dictionaries[0]["unexplained"] == pytest.approx(0)


def test_every_question_refuses_a_dictionary_that_is_worse_than_the_mean(tiny_model, tmp_path):
    model, prompts = tiny_model("gpt2"), [tiny.IDS, tiny.CONTRAST]
    coder = fitted(model, "R2")
    for misread in (model.dictionary(coder, "R0"), coder.save(tmp_path, "blocks.0.hook_resid_pre")):
        asked = {"target": 7, "dictionary": misread}
        for ask, given in (
            (model.expand, [tiny.IDS]),
            (model.run, [prompts]),
            (model.graph, [prompts]),
            (partial(model.patch, ablation="zero"), [prompts, "L0F1"]),
        ):
            with pytest.raises(PathsumError, match=r"^\S+ reconstructs .* worse than the mean"):
                ask(*given, **asked)


@pytest.mark.parametrize("good", [True, False])
def test_a_massive_vector_after_position_0_decides_nothing(tmp_path, good):
    config, tensors = tiny.toy_checkpoint()
    tensors["embed.W_E"][5] *= 1000
    model = pathsum.load(tiny.save_toy(tmp_path, config, tensors), dtype="float64")

    def decoded(x):
        """It is wrong either at the massive vector alone, or everywhere else."""
        return torch.where((x.norm(dim=-1, keepdim=True) > 100) == good, -x, x)

    own = SimpleNamespace(encode=decoded, decode=lambda activations: activations)
    asked = partial(model.expand, tiny.IDS, dictionary=model.dictionary(own, "R0"))
    if good:
        assert asked().split("feature").dictionaries[0]["unexplained"] > 1
    else:
        with pytest.raises(PathsumError, match="worse than the mean"):
            asked()


def test_directions_need_not_reconstruct_even_as_an_object(tiny_model):
    model, direction = tiny_model("gpt2"), torch.eye(12, dtype=torch.float64)[:1]
    own = SimpleNamespace(encode=lambda x: x @ direction.T, decode=lambda a: a @ direction)
    for given in (direction, own):
        split = model.expand(tiny.IDS, dictionary=model.dictionary(given, "R2")).split("feature")
        assert split.dictionaries[0]["unexplained"] > 1
        assert not split.notes


def test_a_good_dictionary_passes_on_short_prompts_but_not_out_of_its_place(gpt2, tmp_path):
    """It knows only dates, and never saw BOS, whose vector is many times the size of the others."""
    dictionary = gpt2.dictionary(EXAMPLE)
    prompt = "The war lasted from the year 1732 to the year 17"
    for text in ([50256], "The", "The war", prompt):
        assert gpt2.expand(text, dictionary=dictionary).activation("L9F*").any()
    with pytest.raises(PathsumError, match="worse than the mean"):
        gpt2.expand("The keys to the cabinet", dictionary=dictionary)
    config = (EXAMPLE / "cfg.json").read_text()
    weights = load_file(EXAMPLE / "sae_weights.safetensors")
    save_file(weights, tmp_path / "sae_weights.safetensors")
    for hook in ("blocks.2.hook_resid_pre", "blocks.9.hook_mlp_out"):
        (tmp_path / "cfg.json").write_text(config.replace("blocks.9.hook_resid_pre", hook))
        with pytest.raises(PathsumError, match="worse than the mean"):
            gpt2.expand(prompt, dictionary=tmp_path)
