"""Small dictionaries for the tests, with a plain encoder and decoder of their own."""

import json

import torch
from safetensors.torch import save_file

from pathsum.dictionaries.fit import sample_run
from pathsum.dictionaries.site_names import site_of
from pathsum.model.forward import activation

SIZE = 7


def fitted(model, site, reads=None, seed=0, *, poorly=False):
    """A random encoder, and the least-squares decoder, which is enough to beat the mean vector."""
    weights, trace = model._loaded.weights, sample_run(model._loaded)
    parts = (site_of(text, weights, "it").part for text in (reads or site, site))
    x, y = (activation(trace, part)[0, 1:].flatten(1).cpu().double() for part in parts)
    y = torch.lerp(y.mean(0), y, 0.1) if poorly else y
    return Autoencoder(x.shape[1], y.shape[1], seed).fit(x, y)


class Autoencoder(torch.nn.Module):
    """Its matrices have no name that pathsum looks for, so only its two methods can be used."""

    def __init__(self, wide, out=None, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        out = out or wide
        shapes = {"up": (wide, SIZE), "down": (SIZE, out), "threshold": (SIZE,), "mean": (out,)}
        for name, shape in shapes.items():
            values = 0.4 * torch.randn(shape, generator=generator, dtype=torch.float64)
            setattr(self, name, torch.nn.Parameter(values, requires_grad=False))

    def preactivations(self, x):
        return x @ self.up + self.threshold

    def encode(self, x):
        return self.preactivations(x).relu()

    def decode(self, activations):
        return activations @ self.down + self.mean

    def fit(self, x, y):
        """With a ridge, so that a feature which is seldom active keeps some of its random direction."""
        activations = self.encode(x)
        a = activations - activations.mean(0)
        ridge = 0.1 * torch.eye(SIZE, dtype=a.dtype, device=a.device)
        self.down.data = torch.linalg.solve(
            a.T @ a + ridge, a.T @ y + ridge @ self.down
        ).contiguous()
        self.mean.data = (y - activations @ self.down).mean(0)
        return self

    def save(self, folder, hook, hook_out=None, **settings):
        """As SAELens would. The settings may replace any key of its config."""
        about = {
            "hook_name": hook,
            "model_from_pretrained_kwargs": {"center_writing_weights": False},
        }
        about |= {"hook_name_out": hook_out} | settings.pop("metadata", {})
        config = {
            "architecture": "transcoder" if hook_out else "standard",
            "d_in": len(self.up),
            "d_sae": SIZE,
            "apply_b_dec_to_input": False,
            "metadata": about,
        }
        tensors = {
            "W_enc": self.up,
            "W_dec": self.down,
            "b_enc": self.threshold,
            "b_dec": self.mean,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "cfg.json").write_text(json.dumps(config | settings))
        save_file({name: x.data for name, x in tensors.items()}, folder / "sae_weights.safetensors")
        return folder
