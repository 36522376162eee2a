"""splits by neuron and by feature on GPT-2, and how faithful a few neurons are"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import pathsum

import tasks
from contrast import changed
from harness import pathsum_process, prompt_ids, ratio, report

NAME = "openai-community/gpt2"
ROUNDS = {15: 15, 128: 7, 512: 3}
FEATURES, ACTIVE, WIDTH = 65_536, 32, 768
PROSE = (
    "Snow fell all night on the harbour, and by morning nobody in the village could find the road."
)


def neurons(model: pathsum.Model, ids: list[int], contrast: list[int] | None) -> None:
    def split(key: str) -> object:
        return model.expand(ids, contrast=contrast).split(key)[:20]

    for key in ("neuron", "neuron,position"):
        share, seconds = ratio(
            lambda key=key: split(key), lambda: split("through"), ROUNDS[len(ids)]
        )
        label = f"{len(ids)} tokens, {'contrast' if contrast else 'frozen'}: expand, split by {key}"
        report(label, f"{share:.2f} of through", f"({seconds:.3f} s)")


def save_dictionary(folder: Path, mean: torch.Tensor) -> dict[str, torch.Tensor]:
    """Random weights cost what trained ones do. Few of its features fire at two positions.

    The decoder is tied to the encoder, which is enough to reconstruct better than the mean does.
    """
    torch.manual_seed(0)
    encoder = torch.randn(WIDTH, FEATURES) / WIDTH**0.5
    weights = {"W_enc": encoder, "W_dec": encoder.T.contiguous() * 2 / 3}
    weights |= {"b_enc": torch.zeros(FEATURES), "b_dec": mean}
    about = {"hook_name": "blocks.8.hook_mlp_out"}
    about["model_from_pretrained_kwargs"] = {"center_writing_weights": False}
    config = {"architecture": "topk", "k": ACTIVE, "d_sae": FEATURES, "metadata": about}
    (folder / "cfg.json").write_text(json.dumps(config))
    save_file(weights, folder / "sae_weights.safetensors")
    return weights


def features(model: pathsum.Model, ids: list[int], folder: Path, weights: dict) -> None:
    dictionary = model.dictionary(folder)
    x = model.expand(ids).activation("M8")

    def allowance() -> None:
        model.expand(ids).split("through")[:20]
        preactivations = x @ weights["W_enc"] + weights["b_enc"]
        preactivations.topk(ACTIVE)
        preactivations @ weights["W_dec"]

    def split() -> object:
        return model.expand(ids, dictionary=dictionary).split("feature")[:20]

    share, seconds = ratio(split, allowance, ROUNDS[len(ids)])
    label = f"{len(ids)} tokens: expand, split by {FEATURES:,} features"
    report(label, f"{share:.2f} of through + encoder + decoder", f"({seconds:.3f} s)")
    asked = "split", NAME, " ".join(map(str, ids)), "--ids", "--by"
    _, plain, _ = pathsum_process(*asked, "through")
    _, peak, _ = pathsum_process(*asked, "feature", "--dictionary", folder)
    report(f"{len(ids)} tokens: peak memory beyond a split by through", f"{peak - plain:.2f} GB")


def circuits(model: pathsum.Model) -> None:
    for task in ("agreement", "greater than"):
        found = model.neurons(tasks.rows(task, 36, model._loaded.vocabulary.encode), top=300)
        sizes = [size for size in found.curve if size["neurons"] >= 10]
        figures = (f"{s['neurons']}: {s['faithfulness']:.2f} ({s['kl']:.2f})" for s in sizes)
        report(f"{task}: faithfulness (KL), held out", *figures, f"none: ({found.empty_kl:.2f})")


def main() -> None:
    model = pathsum.load(NAME, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        mean = model.expand(PROSE).activation("M8@1..-1").mean(0)
        weights = save_dictionary(Path(folder), mean)
        for length in ROUNDS:
            ids = prompt_ids(NAME, length)
            neurons(model, ids, None)
            neurons(model, ids, changed(ids))
            features(model, ids, Path(folder), weights)
    circuits(model)
