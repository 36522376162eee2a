"""The seconds that a HookedTransformer of GPT-2 takes for `composition`, or for a `sweep` of heads."""

import sys
import time

import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig, patching
from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "openai-community/gpt2"
job, *prompts = sys.argv[1:]
torch.set_grad_enabled(False)
config = HookedTransformerConfig(
    n_layers=12, d_model=768, d_head=64, n_ctx=1024, d_vocab=50257, act_fn="gelu_new", device="cpu"
)
model = HookedTransformer(config, AutoTokenizer.from_pretrained(NAME))
model.load_and_process_state_dict(
    convert_gpt2_weights(AutoModelForCausalLM.from_pretrained(NAME), config)
)
model("warm up")

start = time.perf_counter()
if job == "composition":
    for kind in "QKV":
        model.all_composition_scores(kind)
else:
    clean, contrast = map(model.to_tokens, prompts)
    _, cache = model.run_with_cache(contrast)
    patching.get_act_patch_attn_head_out_all_pos(
        model, clean, cache, lambda logits: logits[0, -1, 0]
    )
print(time.perf_counter() - start)
