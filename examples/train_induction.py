"""Train a two-layer attention-only model on repeated sequences, and take its circuit apart.

    python examples/train_induction.py FOLDER

It saves the model in the format of the TransformerLens toy checkpoints. Every command then works
on FOLDER, with token ids for a prompt.
"""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import trange

import pathsum

VOCAB, LENGTH, WIDTH, HEADS, HEAD_WIDTH, LAYERS = 48, 32, 64, 2, 32, 2
BOS = 0


def batch(size: int) -> tuple[Tensor, Tensor]:
    """Random tokens, then pieces of them again; and which next tokens could be known.

    Each piece starts at a random place, so only the token before says what comes next.
    """
    first = LENGTH // 2 - 1
    places = torch.arange(LENGTH - 1).repeat(size, 1)
    knowable = torch.zeros_like(places, dtype=torch.bool)
    for step in range(first, LENGTH - 1):
        onward = places[:, step - 1] + 1
        knowable[:, step] = (onward < first) & (torch.rand(size) < 0.75)
        places[:, step] = torch.where(knowable[:, step], onward, torch.randint(first - 1, (size,)))
    unique = torch.rand(size, VOCAB - 1).argsort(1) + 1
    return functional.pad(unique.gather(1, places), (1, 0), value=BOS), knowable


def initial_weights() -> dict[str, Tensor]:
    shapes = {
        "embed.W_E": (VOCAB, WIDTH),
        "pos_embed.W_pos": (LENGTH, WIDTH),
        "unembed.W_U": (WIDTH, VOCAB),
    }
    for layer in range(LAYERS):
        shapes |= {
            f"blocks.{layer}.attn.W_{letter}": (HEADS, WIDTH, HEAD_WIDTH) for letter in "QKV"
        }
        shapes[f"blocks.{layer}.attn.W_O"] = (HEADS, HEAD_WIDTH, WIDTH)
    return {name: (0.06 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}


def logits(weights: dict[str, Tensor], ids: Tensor) -> Tensor:
    x = weights["embed.W_E"][ids] + weights["pos_embed.W_pos"]
    for layer in range(LAYERS):
        read, name = functional.layer_norm(x, (WIDTH,)), f"blocks.{layer}.attn.W_"
        q, k, v = (torch.einsum("bpd,hdr->bhpr", read, weights[name + letter]) for letter in "QKV")
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + torch.einsum("bhpr,hrd->bpd", mixed, weights[name + "O"])
    return functional.layer_norm(x, (WIDTH,)) @ weights["unembed.W_U"]


def train(steps: int) -> dict[str, Tensor]:
    weights = initial_weights()
    optimiser = torch.optim.AdamW(weights.values(), lr=2e-3, weight_decay=0.1)
    for _ in (bar := trange(steps, desc="Training", mininterval=2)):
        ids, knowable = batch(64)
        loss = functional.cross_entropy(
            logits(weights, ids)[:, :-1][knowable], ids[:, 1:][knowable]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return {name: tensor.detach() for name, tensor in weights.items()}


def save(weights: dict[str, Tensor], folder: Path) -> None:
    config = {"n_layers": LAYERS, "d_model": WIDTH, "n_heads": HEADS, "d_head": HEAD_WIDTH}
    config |= {"n_ctx": LENGTH, "d_vocab": VOCAB, "bos_token_id": BOS}
    config |= {"d_mlp": 0, "attn_only": True, "act_fn": "gelu", "normalization": "LNPre"}
    folder.mkdir(parents=True)
    torch.save(weights, folder / "model_final.pth")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def take_apart(folder: Path) -> None:
    model = pathsum.load(folder)
    heads = model.heads()
    head = heads[0].name
    paths = model.expand("7 21 4 33 12 9 7 21 4")
    why = paths.attention(head, top=3)
    feeder = next(row.name for row in why.key["rows"] if row.name.startswith("L0"))
    for claim, evidence in [
        (f"{head} looks at the token after the last copy of its own", heads),
        ("That is where the prediction comes from", paths.tree(6)),
        (f"It looks there because of what {feeder} wrote into the key", why),
        (f"The weights agree: {feeder} composes with its keys", model.compose(head, top=3)),
        ("Its query matches the token before the key", model.table("qk", feeder, head, own=True)),
        ("And it copies the token that it finds", model.table("ov", head, own=True)),
    ]:
        print(f"\n=== {claim}\n\n{evidence}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="a new folder for the model")
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already. Give a new folder.")
    torch.manual_seed(0)
    save(train(options.steps), options.folder)
    take_apart(options.folder)
