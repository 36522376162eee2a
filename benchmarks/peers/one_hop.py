"""Direct logit attribution by head, as TransformerLens's own demos do it."""

import sys

import torch
from transformer_lens.model_bridge import TransformerBridge

name, prompt = sys.argv[1:]
torch.set_grad_enabled(False)
model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
model.enable_compatibility_mode(disable_warnings=True)
_, cache = model.run_with_cache(model.to_tokens(prompt))
mary, john = (model.tokens_to_residual_directions(token) for token in (" Mary", " John"))
heads = cache.stack_head_results(layer=-1, pos_slice=-1, apply_ln=True)
print((heads[:, 0] @ (mary - john)).topk(2))
