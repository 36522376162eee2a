"""The seconds that TransformerLens takes for all Q, K and V composition scores of GPT-2."""

import time

import torch
from transformer_lens import HookedTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.set_grad_enabled(False)
name = "openai-community/gpt2"
model = HookedTransformer.from_pretrained(
    name,
    hf_model=AutoModelForCausalLM.from_pretrained(name),
    tokenizer=AutoTokenizer.from_pretrained(name),
)
start = time.perf_counter()
for kind in "QKV":
    model.all_composition_scores(kind)
print(time.perf_counter() - start)
