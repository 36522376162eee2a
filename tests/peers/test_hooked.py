"""Against TransformerLens 3.9, the last release with HookedTransformer. Run by `make test-peers`."""

import pytest
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig, loading_from_pretrained
from transformer_lens.pretrained.weight_conversions import convert_neel_solu_old_weights

import pathsum

import tiny

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([tiny.IDS])


def hooked(config, tensors, *, processed=True):
    keys = (
        "n_layers",
        "d_model",
        "n_heads",
        "d_head",
        "d_mlp",
        "n_ctx",
        "d_vocab",
        "attn_only",
        "act_fn",
    )
    settings = {key: config[key] for key in keys} | {"normalization_type": config["normalization"]}
    if config["attn_only"]:
        settings["act_fn"] = None  # Folding would look for a SoLU MLP's norm.
    if config["shortformer_pos"]:
        settings["positional_embedding_type"], processed = "shortformer", False
    model = HookedTransformer(HookedTransformerConfig(**settings, device="cpu"))
    steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    model.load_and_process_state_dict(dict(tensors), **dict.fromkeys(steps, processed))
    return model.requires_grad_(False)


@pytest.mark.parametrize("layers", [1, 2])
def test_the_toy_loader_agrees_term_by_term(tmp_path, layers):
    """The article's recipe: each term from processed weights, with the run's patterns and scales."""
    config, tensors = tiny.toy_checkpoint(n_layers=layers, n_heads=8)
    table = pathsum.load(tiny.save_toy(tmp_path, config, tensors)).expand(tiny.IDS, 7).split("path")
    model = hooked(config, tensors)
    logits, cache = model.run_with_cache(IDS, remove_batch_dim=True)

    def terms(name, vectors):
        found = {name: vectors}
        for layer in range(layers):
            scale, pattern = cache["scale", layer, "ln1"], cache["pattern", layer]
            for earlier, x in list(found.items()):
                for head in range(8):
                    moved = (
                        pattern[head]
                        @ (x / scale)
                        @ model.W_V[layer, head]
                        @ model.W_O[layer, head]
                    )
                    found[f"{earlier} > L{layer}H{head}"] = moved
        return {
            term: float(x[-1] / cache["scale"][-1] @ model.W_U[:, 7]) for term, x in found.items()
        }

    tokens, positions = terms("token", cache["embed"]), terms("position", cache["pos_embed"])
    assert len(tokens) == 9**layers
    assert min(map(abs, tokens.values())) > 0
    assert {name: table[name].value for name in tokens} == pytest.approx(tokens, abs=1e-4)
    assert table["position"].value == pytest.approx(positions.pop("position"), abs=1e-4)
    assert table["position > head > ..."].value == pytest.approx(sum(positions.values()), abs=1e-4)
    assert table.total == pytest.approx(float(logits[0, -1, 7]), abs=1e-4)


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("name", tiny.TOYS)
def test_toy_checkpoints_give_the_same_logits_from_disk_and_live(tmp_path, name, processed):
    config, tensors = tiny.toy_checkpoint(**tiny.TOYS[name])
    stored = pathsum.load(tiny.save_toy(tmp_path, config, tensors))
    model = hooked(config, tensors, processed=processed)
    logits = model(IDS)[0, -1]
    for ours in (stored, pathsum.load(model)):
        assert ours.expand(tiny.IDS, 7, 2).total == pytest.approx(
            float(logits[7] - logits[2]), abs=1e-4
        )


@pytest.mark.parametrize("layers", [2, 8, 10])
def test_the_oldest_layout(tmp_path, layers):
    config, tensors = tiny.toy_checkpoint(n_layers=layers, attn_only=False)
    old = {}
    for name, tensor in tensors.items():
        swapped = "W_" in name and layers <= (8 if "W_pos" in name else 6)
        old[name.replace("ln_final", "norm").replace("ln", "norm")] = (
            tensor.mT if swapped else tensor
        )
    model = hooked(config, tensors, processed=False)
    torch.testing.assert_close(convert_neel_solu_old_weights(old, model.cfg), tensors)
    paths = pathsum.load(tiny.save_toy(tmp_path, config, old)).expand(tiny.IDS, 7, raw=True)
    assert paths.total == pytest.approx(float(model(IDS)[0, -1, 7]), abs=1e-3)


ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 4}
GATED = ROTARY | {
    "normalization_type": "RMS",
    "gated_mlp": True,
    "act_fn": "silu",
    "n_key_value_heads": 1,
}


@pytest.mark.parametrize(
    "options",
    [
        GATED,
        GATED | {"use_qk_norm": True},
        GATED
        | {
            "use_normalization_before_and_after": True,
            "attn_scores_soft_cap": 2.0,
            "output_logits_soft_cap": 5.0,
        },
        ROTARY | {"parallel_attn_mlp": True, "rotary_adjacent_pairs": True},
        {
            "use_local_attn": True,
            "attn_types": ["global", "local"],
            "window_size": 2,
            "use_attn_scale": False,
        },
        {"positional_embedding_type": "alibi", "post_embedding_ln": True},
        {"scale_attn_by_inverse_layer_idx": True},
    ],
)
def test_a_hooked_transformer_of_any_kind(options):
    sizes = {
        "n_layers": 2,
        "d_model": 12,
        "n_heads": 2,
        "d_head": 6,
        "n_ctx": 16,
        "d_vocab": tiny.VOCAB,
    }
    model = HookedTransformer(HookedTransformerConfig(**sizes | {"act_fn": "gelu"} | options))
    tiny.randomise(model.named_parameters())
    paths = pathsum.load(model).expand(tiny.IDS)
    torch.testing.assert_close(paths.frozen(tiny.IDS), model(IDS)[0].detach(), atol=1e-3, rtol=0)
    assert abs(paths.error) < 1e-3
    model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)
    with pytest.raises(pathsum.PathsumError, match="hooks"):
        pathsum.load(model)


def test_aliases_name_the_repositories_that_transformer_lens_does():
    for alias, repository in pathsum.model.families.hooked.ALIASES.items():
        assert loading_from_pretrained.get_official_model_name(alias) == repository
