"""explain on 32 tokens of a random bfloat16 Llama of three billion parameters"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from harness import pathsum_process, report

WIDTH, HIDDEN, LAYERS, KEYS, VOCAB = 3072, 8192, 28, 1024, 128256
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": VOCAB,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
LAYER = {
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"},
    **{f"self_attn.{name}_proj": (KEYS, WIDTH) for name in "kv"},
    **{f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def save(folder: Path) -> None:
    torch.manual_seed(0)
    shards = [{f"layers.{n}.{name}": shape for name, shape in LAYER.items()} for n in range(LAYERS)]
    places = {}
    for index, shard in enumerate([{"embed_tokens": (VOCAB, WIDTH), "norm": (WIDTH,)}, *shards]):
        tensors = {
            f"model.{name}.weight": (0.02 * torch.randn(shape) + (len(shape) == 1)).bfloat16()
            for name, shape in shard.items()
        }
        save_file(tensors, folder / f"{index}.safetensors")
        places |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder))
        size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e9
        ids = " ".join(str(1000 + 37 * n) for n in range(32))
        elapsed, peak, output = pathsum_process("explain", folder, ids, "--json")
    report(
        f"a checkpoint of {size:.2f} GB",
        f"{peak / size:.2f} times its size in memory",
        f"({peak:.2f} GB, {elapsed:.0f} s, error {json.loads(output)['error']:.0e})",
    )
