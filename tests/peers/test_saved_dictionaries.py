"""Dictionaries that SAELens and sparsify save, against those libraries themselves.

Run as a script, this writes the small copies in tests/dictionaries, which the main suite reads.
"""

import functools
import json
import shutil
from pathlib import Path

import pytest
import sae_lens
import sparsify
import torch
from sae_lens.load_model import boot_transformer_bridge
from sae_lens.registry import get_sae_class
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import pathsum
from pathsum.dictionaries.dictionary import code_of
from pathsum.model.recording import record

import tiny

pytestmark = pytest.mark.filterwarnings("ignore")

WIDTH, SIZE = 12, 24
SAELENS = {
    "standard": ("standard", {}),
    "standard-layer-norm": ("standard", {"normalize_activations": "layer_norm"}),
    "standard-constant-norm": ("standard", {"normalize_activations": "constant_norm_rescale"}),
    "gated": ("gated", {}),
    "jumprelu": ("jumprelu", {"apply_b_dec_to_input": False}),
    "topk": ("topk", {"k": 5}),
    "topk-rescaled": ("topk", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    "abstopk": ("abstopk", {"k": 5}),
    "transcoder": ("transcoder", {"normalize_activations": "layer_norm"}),
    "skip-transcoder": ("skip_transcoder", {}),
    "topk-transcoder": ("topk_transcoder", {"k": 5}),
    "topk-skip-transcoder": (
        "topk_skip_transcoder",
        {"k": 5, "rescale_acts_by_decoder_norm": True},
    ),
    "jumprelu-skip-transcoder": ("jumprelu_skip_transcoder", {}),
}
SPARSIFY = {
    "topk": {},
    "groupmax": {"activation": "groupmax"},
    "skip-transcoder": {"transcode": True, "skip_connection": True},
}
DEFAULTS = ("center_writing_weights", "fold_ln", "fold_value_biases", "center_unembed")
STEPS = (*DEFAULTS, "refactor_factored_attn_matrices")
PROCESSINGS = [(), *((step,) for step in STEPS), DEFAULTS]
HOOKS = [
    "hook_resid_pre",
    "hook_resid_mid",
    "hook_resid_post",
    "hook_attn_out",
    "hook_mlp_out",
    "attn.hook_z",
    "mlp.hook_post",
    "ln2.hook_normalized",
    "mlp.hook_in",
]


def randomised(module):
    generator = torch.Generator().manual_seed(0)
    for tensor in module.parameters():
        tensor.data = torch.randn(tensor.shape, generator=generator) / max(
            tensor.shape[-1] ** 0.5 / 3, 1
        )
    return module.requires_grad_(False).eval()


def of_saelens(name, width, hook="blocks.1.hook_resid_pre", model=None):
    architecture, settings = SAELENS[name]
    about = {"hook_name": hook, "model_name": model}
    if "transcoder" in architecture:
        settings = settings | {"d_out": width, "apply_b_dec_to_input": False}
        about |= {
            "hook_name": "blocks.1.ln2.hook_normalized",
            "hook_name_out": "blocks.1.hook_mlp_out",
        }
    kind, config = get_sae_class(architecture)
    return randomised(
        kind(config(d_in=width, d_sae=SIZE, metadata=SAEMetadata(**about), **settings))
    )


def of_sparsify(name, width):
    config = sparsify.SparseCoderConfig(num_latents=SIZE, k=4, **SPARSIFY[name])
    return randomised(sparsify.SparseCoder(width, config))


def answers(coder, x):
    """The library's own activations and reconstructions."""
    if isinstance(coder, sae_lens.SAE):
        return coder.encode(x), coder(x)
    values, numbers, _ = coder.encode(x)
    return torch.zeros(len(x), SIZE).scatter_(1, numbers, values), coder(x).sae_out


@pytest.fixture(scope="module")
def gpt2():
    return pathsum.load("gpt2")


@pytest.fixture(scope="module")
def seen(gpt2):
    """The token ids, and what each module of transformers' GPT-2 reads and writes."""
    ids = [50256, 464, 1175, 15436, 422, 262, 614]
    model, found = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval(), {}
    for name, module in model.transformer.named_modules():
        module.register_forward_hook(lambda _, x, y, name=name: found.update({name: (x, y)}))
    with torch.no_grad():
        model(torch.tensor([ids]))
    return ids, found


def code(model, ids, dictionary):
    """Random weights reconstruct nothing, so no question would take them."""
    loaded = model._loaded
    return code_of(dictionary, record(loaded.weights, loaded.embed([ids])))


def activations_of(model, ids, dictionary):
    return code(model, ids, dictionary).dense(range(dictionary.size))[0]


def assert_agrees(gpt2, ids, dictionary, expected, vectors):
    activations, reconstructions = expected
    found = activations_of(gpt2, ids, dictionary)
    torch.testing.assert_close(found, activations, rtol=2e-3, atol=2e-3)
    errors = code(gpt2, ids, dictionary).errors[0]
    torch.testing.assert_close(errors[1:], (vectors - reconstructions)[1:], rtol=2e-3, atol=5e-3)
    assert activations[1:].count_nonzero() > 10


@pytest.mark.parametrize("name", SAELENS)
def test_saelens(gpt2, seen, name, tmp_path):
    (ids, found), sae = seen, of_saelens(name, 768, model="gpt2-small")
    x = y = found["h.1.ln_1"][0][0][0]
    if "transcoder" in name:
        x = torch.nn.functional.layer_norm(found["h.1.ln_2"][0][0][0], [768])
        y = found["h.1.mlp"][1][0]
    sae.save_model(tmp_path)
    for source in (tmp_path, sae):
        assert_agrees(gpt2, ids, gpt2.dictionary(source, centred=False), answers(sae, x), y)


@pytest.mark.parametrize("module", ["h.1", "h.1.mlp", "h.1.attn"])
@pytest.mark.parametrize("name", SPARSIFY)
def test_sparsify(gpt2, seen, name, module, tmp_path):
    (ids, found), coder = seen, of_sparsify(name, 768)
    (x, *_), y = found[module]
    y = (y[0] if isinstance(y, tuple) else y)[0]
    coder.save_to_disk(tmp_path / module)
    if coder.cfg.transcode and module.endswith("attn"):
        with pytest.raises(pathsum.PathsumError, match="an MLP or a whole layer"):
            gpt2.dictionary(tmp_path / module)
        return
    expected = answers(coder, x[0] if coder.cfg.transcode else y)
    assert_agrees(gpt2, ids, gpt2.dictionary(tmp_path / module), expected, y)
    assert_agrees(gpt2, ids, gpt2.dictionary(coder, module), expected, y)


def test_an_older_skip_transcoder_of_sparsifys(gpt2, seen, tmp_path):
    (ids, found), folder = seen, tmp_path / "h.1.mlp"
    ((x,),), (y,) = found["h.1.mlp"]
    coder = of_sparsify("skip-transcoder", 768)
    coder.save_to_disk(folder)
    config = json.loads((folder / "cfg.json").read_text())
    del config["transcode"]
    (folder / "cfg.json").write_text(json.dumps(config))
    old = sparsify.SparseCoder.load_from_disk(folder).requires_grad_(False)
    assert_agrees(gpt2, ids, gpt2.dictionary(folder), answers(old, x), y)


class Doubled(sae_lens.StandardSAE):
    def encode(self, x):
        return 2 * super().encode(x)


OWN_METHODS = {
    "batchtopk": (sae_lens.BatchTopKTrainingSAE, sae_lens.BatchTopKTrainingSAEConfig),
    "matching pursuit": (sae_lens.MatchingPursuitSAE, sae_lens.MatchingPursuitSAEConfig),
    "subclass": (Doubled, sae_lens.StandardSAEConfig),
}


@pytest.mark.parametrize("hook", ["blocks.1.hook_resid_pre", "blocks.1.attn.hook_z"])
@pytest.mark.parametrize("name", OWN_METHODS)
def test_a_class_that_runs_by_its_own_methods_keeps_its_record(gpt2, seen, lens_cache, name, hook):
    kind, config = OWN_METHODS[name]
    about = SAEMetadata(hook_name=hook, model_from_pretrained_kwargs=dict.fromkeys(DEFAULTS, True))
    settings = {"k": 4} if name == "batchtopk" else {}
    settings["reshape_activations"] = "hook_z" if hook.endswith("z") else "none"
    sae = randomised(kind(config(d_in=768, d_sae=SIZE, metadata=about, **settings)))
    sae.W_dec /= sae.W_dec.norm(dim=1, keepdim=True)
    found = activations_of(gpt2, seen[0], gpt2.dictionary(sae))
    x = lens_cache(DEFAULTS)[hook][0]
    expected = sae.encode(x if sae.hook_z_reshaping_mode else x.flatten(1))
    assert sae.hook_z_reshaping_mode == (hook.endswith("z") and name != "batchtopk")
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)
    sae.cfg.metadata.model_name = "opt-125m"
    with pytest.raises(pathsum.PathsumError, match="trained on opt-125m"):
        gpt2.dictionary(sae)


def assert_read_as_cached(model, ids, cache, hook, steps, folder):
    x = cache[f"blocks.1.{hook}"].reshape(len(ids), -1)
    transcodes = hook in HOOKS[-2:]
    sae = of_saelens("topk-transcoder" if transcodes else "topk", x.shape[1])
    sae.cfg.metadata.hook_name = f"blocks.1.{hook}"
    sae.cfg.metadata.model_from_pretrained_kwargs = {step: step in steps for step in STEPS}
    sae.save_model(folder)
    y = cache["blocks.1.hook_mlp_out"].reshape(len(ids), -1) if transcodes else x
    assert_agrees(model, ids, model.dictionary(folder), answers(sae, x), y)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("steps", PROCESSINGS, ids="+".join)
def test_a_hook_is_where_transformer_lens_has_it(gpt2, seen, lens_cache, hook, steps, tmp_path):
    if "refactor_factored_attn_matrices" in steps and hook == "attn.hook_z":
        with pytest.raises(pathsum.PathsumError, match="left to an SVD"):
            assert_read_as_cached(gpt2, seen[0], lens_cache(steps), hook, steps, tmp_path)
    else:
        assert_read_as_cached(gpt2, seen[0], lens_cache(steps), hook, steps, tmp_path)


@pytest.mark.parametrize("name", ["gpt_neox", "gptj", "opt", "bloom", "llama", "qwen2", "gemma2"])
def test_other_families_are_processed_as_transformer_lens_does_it(name, tmp_path):
    folder, ids = str(tiny.save(name, tmp_path / name)), list(range(9))
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model, cache = pathsum.load(folder), cache_of(folder, DEFAULTS, ids, tokenizer=tokenizer)
    hooks = [hook for hook in HOOKS if f"blocks.1.{hook}" in cache]
    assert len(hooks) >= 7
    for hook in hooks:
        if name == "bloom" and "resid" in hook:
            assert cache[f"blocks.1.{hook}"].mean(-1).abs().max() > 0.01
            with pytest.raises(pathsum.PathsumError, match="embedding keeps its mean"):
                assert_read_as_cached(model, ids, cache, hook, DEFAULTS, tmp_path / hook)
        else:
            assert_read_as_cached(model, ids, cache, hook, DEFAULTS, tmp_path / hook)


def cache_of(name, steps, ids, **options):
    """By the function with which SAELens loads a model for a record."""
    bridge = boot_transformer_bridge(name, device="cpu", **dict.fromkeys(steps, True), **options)
    with torch.no_grad():
        return bridge.run_with_cache(torch.tensor([ids]))[1]


@pytest.fixture(scope="module")
def lens_cache(seen):
    return functools.cache(lambda steps: cache_of("gpt2", steps, seen[0]))


def write_fixtures(folder):
    shutil.rmtree(folder, ignore_errors=True)
    x = torch.randn(9, WIDTH, generator=torch.Generator().manual_seed(1)) * 2 + 0.5
    expected = {"inputs": x}
    for library, names in (("saelens", SAELENS), ("sparsify", SPARSIFY)):
        for name in names:
            own = folder / f"{library}-{name}"
            if library == "saelens":
                coder = of_saelens(name, WIDTH)
                coder.save_model(own)
            else:
                coder = of_sparsify(name, WIDTH)
                coder.save_to_disk(own / "h.1.mlp")
            both = answers(coder, x)
            expected |= {f"{own.name} activations": both[0], f"{own.name} reconstructions": both[1]}
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    write_fixtures(Path(__file__).parents[1] / "dictionaries")
