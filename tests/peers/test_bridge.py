"""Against the bridges of TransformerLens 4.5. Run by `make test-peers`."""

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

import pathsum

import tiny
from enumeration import assert_same, values_of

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ["gpt2", "gpt_neox", "llama", "qwen3", "gemma2", "phi3", "olmo2", "mixtral", "bloom", "opt"]


def heads(model):
    return values_of(
        row for row in model.expand(tiny.IDS, 7, 2).split("head") if row.name[0] == "L"
    )


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_bridge_gives_the_paths_of_its_checkpoint(tmp_path, name, processed):
    # The bridge cannot fold olmo2's value biases, and its experts need aligned widths.
    folder = tiny.save(
        name,
        tmp_path,
        **{"olmo2": {"attention_bias": False}, "mixtral": {"intermediate_size": 16}}.get(name, {}),
    )
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    bridge = TransformerBridge.boot_transformers(str(folder), tokenizer=tokenizer, device="cpu")
    if processed:
        bridge.enable_compatibility_mode()
    assert_same(heads(pathsum.load(bridge)), heads(pathsum.load(folder)), 1e-3)


@pytest.mark.parametrize(
    "options", [{"attn_only": True}, {"act_fn": "gelu"}, {"act_fn": "solu_ln"}]
)
def test_a_native_bridge(options):
    sizes = {
        "n_layers": 2,
        "d_model": 12,
        "n_heads": 2,
        "d_head": 6,
        "n_ctx": 16,
        "d_vocab": tiny.VOCAB,
    }
    bridge = TransformerBridge.boot_native(sizes | {"d_mlp": 10} | options)
    tiny.randomise(bridge.named_parameters())
    logits = pathsum.load(bridge).expand(tiny.IDS).frozen(tiny.IDS)
    torch.testing.assert_close(
        logits, bridge(torch.tensor([tiny.IDS]))[0].detach(), atol=1e-3, rtol=0
    )


def test_direct_attribution_on_gpt2_is_that_of_transformer_lens():
    bridge = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    bridge.enable_compatibility_mode()
    prompt = "When Mary and John went to the store, John gave a drink to"
    with torch.no_grad():
        _, cache = bridge.run_with_cache(prompt)
        mary, john = (bridge.tokens_to_residual_directions(token) for token in (" Mary", " John"))
        results, names = cache.stack_head_results(pos_slice=-1, apply_ln=True, return_labels=True)
    expected = dict(zip(names, (results[:, 0] @ (mary - john)).tolist(), strict=True))
    model = pathsum.load(bridge)
    ours = model.expand(prompt, " Mary", " John").split("head")
    assert_same({name: ours[name].value for name in names}, expected, 1e-3)
    bridge.add_hook("blocks.9.attn.hook_z", lambda z, hook: 0 * z)
    with pytest.raises(pathsum.PathsumError, match="hooks"):
        pathsum.load(bridge)
