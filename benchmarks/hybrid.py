"""A random Qwen3.5 of 100 million parameters: time in transformers' forward passes, by length"""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging

import pathsum

from harness import forward_pass, ratio, report

# The heads and the proportions are those of Qwen3.5-0.8B, at half its width.
SIZES = {
    "vocab_size": 32768,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}


def random_model() -> torch.nn.Module:
    logging.set_verbosity_error()
    torch.manual_seed(0)
    live = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SIZES))
    for name, tensor in live.requires_grad_(False).named_parameters():
        if name.endswith("A_log"):  # As it is made, a memory fades within a token or two.
            tensor.uniform_(-6, 0)
    return live.eval()


def main() -> None:
    live = random_model()
    model = pathsum.load(live)
    for length in (128, 2000):
        ids = torch.randint(1, SIZES["vocab_size"], (length,)).tolist()
        other = [ids[0], 0, *ids[2:]]  # So that the runs share nothing.
        jobs = {
            "contrast split by through,port": lambda ids=ids, other=other: model.expand(
                ids, 7, contrast=other
            ).split("through,port"),
            "frozen split by token": lambda ids=ids: model.expand(ids, 7).split("token"),
        }
        for name, job in jobs.items():
            times, peer = ratio(job, forward_pass(live, ids), 5 if length < 1000 else 2)
            report(f"{name}, {length:,} tokens", f"{times:.1f} F", f"F = {peer:.2f} s")
