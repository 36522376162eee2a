"""Every kind of question, so that two ways to work them out can be compared."""

import inspect
import math
from dataclasses import fields, is_dataclass, replace

import torch

import pathsum

import tiny
from autoencoders import fitted


def shuffled(part):
    """Other weights, which are the same in any precision."""
    if isinstance(part, torch.Tensor):
        return part.roll(1, -1)
    if isinstance(part, tuple):
        return tuple(map(shuffled, part))
    if not is_dataclass(part):
        return part
    names = [field.name for field in fields(part) if not field.name.startswith("_")]
    return replace(part, **{name: shuffled(getattr(part, name)) for name in names})


class Asker:
    """Questions about one model and pair of prompts, in groups. Each yields names and answers."""

    def __init__(self, model, prompt=tiny.IDS, other=tiny.CONTRAST):
        self.model, self.prompt, self.other = model, list(prompt), list(other)
        self.width = model.info().width
        weights = model._loaded.weights
        self.attends = len(weights.attention_layers) == len(weights.blocks)  # in every layer
        rest = self.prompt[4:]
        self.rows = [
            {"prompt": self.prompt, "contrast": self.other, "target": 7, "versus": 2},
            {"prompt": [3, 8, 6, 12, *rest], "contrast": [3, 2, 6, 14, *rest], "target": 4},
        ]
        self.vector = torch.linspace(-1, 1, self.width)

    def frozen(self, target=7, **options):
        return self.model.expand(self.prompt, target, **options)

    def contrast(self, target=7, **options):
        return self.model.expand(self.prompt, target, contrast=self.other, **options)

    def patch(self, *sites, **options):
        return self.model.patch(self.prompt, *sites, target=7, **options)

    def circuit(self, **options):
        return self.model.circuit(self.prompt, target=7, edges=6, **options)

    def basics(self):
        """Between them, these use every map that a family has."""
        yield "frozen explain", self.frozen().explain(3, prove=False)
        yield "contrast explain", self.contrast().explain(3, prove=False)
        yield "contrast proof", self.contrast(metric="logprob").top(3, prove=self.attends)
        yield "patch", self.patch("L0H1 -> L1H0:K", "L1H1:A", contrast=self.other)

    def paths(self):
        for kind, paths in (("frozen", self.frozen()), ("contrast", self.contrast())):
            yield f"{kind} proof", paths.top(3, prove=self.attends, matching="token > ... > L1H0")
            for keys in ("head", "token,order", "source", "layer", "through,port", "path"):
                yield f"{kind} split by {keys}", paths.split(keys)
            yield f"{kind} narrowed split", paths.split("through", matching="... > L1H0")
            yield f"{kind} sum", paths.sum("input@1 > ... > L1H0", "...")
            yield f"{kind} tree", paths.tree(4)
            yield f"{kind} graph", paths.graph(3, groups="auto")
            yield f"{kind} path", paths.path("L0H0:V > L1H1:V")
            yield f"{kind} query", paths.query("L1H0").explain(2, prove=False)
            yield f"{kind} key", paths.key("L1H0").explain(2, prove=False)
            yield f"{kind} activation", paths.activation("L*H*:A" if self.attends else "L1H*:A")
            yield f"{kind} covector", paths.covector("L0H*:V")
            yield f"{kind} page", paths.view(2)

    def two_runs(self):
        longer = [*self.other[:2], 8, *self.other[2:]]
        loaded = self.model._loaded
        tuned = pathsum.Model(replace(loaded, weights=shuffled(loaded.weights), watch=None))
        for kind, asked in {
            "lengths": {"contrast": longer},
            "edit": {"edit": "L0H0:V, M0 -> L1H0, R1@2", "contrast": longer},
            "weights": {"contrast_model": tuned},
        }.items():
            paths = self.frozen(**asked)
            yield f"{kind} explain", paths.explain(3, prove=False)
            yield f"{kind} proof", paths.top(2, prove=self.attends)
            yield f"{kind} split", paths.split("through,port")
            yield f"{kind} graph", paths.graph(3)
        yield (
            "patch of another length",
            self.patch("L1H0:QK", "L1H1:A", contrast=longer, reverse=True),
        )
        yield "circuit of another length", self.circuit(contrast=longer)

    def targets(self):
        for metric in ("prob", "kl"):
            target = None if metric == "kl" else 7
            yield metric, self.contrast(target, metric=metric).split("head")
        for view in ("source", "step"):
            yield f"view {view}", self.frozen(mlp=view).explain(3, prove=self.attends)
            yield f"contrast in view {view}", self.contrast(mlp=view).explain(3, prove=False)
        yield "prediction", self.frozen(None).split("head")
        yield "weighted tokens", self.frozen({7: 1, 2: -0.5}).split("head")
        yield "direction", self.frozen(self.vector, layer=1).split("head")
        yield "lens", self.contrast(layer=1).split("head")
        yield "blank", self.frozen(blank=1).split("head")
        yield "frozen whole answers", self.frozen("4 5 6", versus="7 8").explain(3, prove=False)
        yield "whole answers", self.contrast("4 5 6", versus="7 8").tree(4)
        yield (
            "patched whole answers",
            self.model.patch(self.prompt, "M0", target="4 5", versus="7 8"),
        )
        yield "answer", self.model.expand_answer(self.prompt, [4, 5])[1].split("head")

    def replies(self):
        yield "reply", torch.tensor(self.model.generate(self.prompt, 4).ids)
        yield "stretch", self.model.expand_answer(self.prompt, [4, 5, 6])[1:].split("through")
        first, *others = (f"{token} " for token in self.prompt)
        pieces = [first, "".join(others)]
        yield "sources", self.model.sources("1 {context} 2", pieces, [4, 5, 6])

    def frozen_only(self):
        paths = self.frozen()
        yield "attention", paths.attention("L1H0")
        yield "swap", paths.swap(1, 2)
        yield "importance", paths.importance()
        yield "other embeddings", paths.frozen(self.model.embed(self.other).cpu())

    def neurons(self):
        for kind, paths in (("frozen", self.frozen()), ("contrast", self.contrast())):
            yield f"{kind} neurons", paths.split("neuron,position", top=4)
            yield f"{kind} unit", paths.unit("M0N1")
            yield f"{kind} through a neuron", paths.top(2, matching="... > M0N1 > ...")
            yield f"{kind} graph of neurons", paths.graph(2, neurons=2)
        yield "neuron as target", self.contrast("M1N2").explain(2, prove=False)
        yield "neuron patch", self.patch("M0N1", "M1N*", ablation="zero")
        yield "neuron circuit", self.model.neurons(self.rows, top=3)
        yield "mean of neurons", self.model.run(self.rows, by="neuron", pairs=True)

    def features(self):
        live = self.model.dictionary(fitted(self.model, "R1"), "R1")
        directions = self.model.dictionary(torch.eye(self.width)[:3], "R1")
        for kind, dictionary in (("autoencoder", live), ("directions", directions)):
            yield f"{kind} split", self.frozen(dictionary=dictionary).split("feature")
            yield f"{kind} explain", self.contrast(dictionary=dictionary).explain(2, prove=False)
            yield f"{kind} unit", self.frozen(dictionary=dictionary).unit("L1F1")
            yield f"{kind} patch", self.patch("L1F1", ablation="zero", dictionary=dictionary)

    def weights(self):
        model = self.model
        yield "ov", model.table("ov", "L0H0", top=3)
        yield "own", model.table("ov", "L1H0", own=True, top=3)
        yield "qk", model.table("qk", "L0H0", top=3)
        yield "trigram", model.table("trigram", "L0H0", top=3)
        yield "matrix", model.matrix("ov", "L0H0", "L1H1").dense()
        yield "compose", model.compose()
        yield "heads", model.heads()

    def experiments(self):
        yield "sweep", self.patch(contrast=self.other)
        yield "means", self.model.patch(self.rows, "L0H0", "L1H1:V@2", ablation="mean")
        yield "steering", self.patch("R1", ablation="add", vector=self.vector, generate=2)
        yield "kept paths", self.patch("L0H0", contrast=self.other, reverse=True, metric="prob")
        yield "circuit", self.circuit(contrast=self.other)
        yield "circuit with no contrast", self.circuit()
        # Rounding can tip which edges it learns to keep, but not how many.
        refined = self.circuit(contrast=self.other, refine=True, steps=2)
        yield (
            "refined circuit",
            torch.tensor([len(refined.edges), refined.empty], dtype=torch.float64),
        )

    def files(self):
        yield "run", self.model.run(self.rows, by="head", sums=["... > L1H0"], top=2)
        yield "pairs", self.model.run(self.rows, by="through,port", pairs=True)
        yield "mean paths", self.model.run(self.rows, by="layer,position", mean_top=2)
        yield "tensors", self.model.covectors(self.rows, "R1@-1")
        yield "tested", self.contrast().explain(2, test=True)
        yield "mean graph", self.model.graph(self.rows, pairs=True, top=3)


GROUPS = [name for name, member in vars(Asker).items() if inspect.isgeneratorfunction(member)]


def plain(answer):
    """Printing it too, as that may read what its JSON does not."""
    if isinstance(answer, torch.Tensor):
        return answer.tolist()
    assert str(answer)
    return answer.to_dict()


def flattened(value, place=""):
    """Rows go by their names, as rounding decides the order of those that tie."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, f"{place}.{key}")
    elif isinstance(value, list):
        names = [item.get("name") if isinstance(item, dict) else None for item in value]
        keys = names if all(names) and len(set(names)) == len(names) else range(len(value))
        for key, item in zip(keys, value, strict=True):
            yield from flattened(item, f"{place}[{key}]")
    else:
        yield place, value


def answers(model, group):
    return dict(flattened({name: plain(found) for name, found in getattr(Asker(model), group)()}))


def differences(found, expected, tolerance):
    def agree(a, b):
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)
        return a == b

    pairs = {place: (found.get(place), expected.get(place)) for place in found | expected}
    return [f"{place}: {a}, not {b}" for place, (a, b) in pairs.items() if not agree(a, b)]


def groups_for(name):
    has_neurons = name not in (*tiny.WITH_EXPERTS, "attn-only", "shortformer")
    refused = {"qwen3_5_text": ["weights"], "gemma4_text": ["neurons", "features"]}.get(name, [])
    return [
        group for group in GROUPS if group not in refused and (has_neurons or group != "neurons")
    ]
