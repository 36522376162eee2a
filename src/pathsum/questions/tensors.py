"""A run's tensors, and the covectors that say what each is worth to the target, by name.

The axes are layer, pos, unit and n, as far as they apply. A pattern's are layer, head, dst and src.
An axis is left out where the name gives a single number.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.edits.replacements import Written
from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse, parse_where
from pathsum.grammar.patterns import Name, check_name, named_dictionaries
from pathsum.linear.edits import Edited
from pathsum.linear.gates import Gated
from pathsum.linear.secants import change, mean
from pathsum.linear.targets import exact, from_zero, logit_slopes
from pathsum.model.cases import EACH, Aligned, Case, Named, PartOf, Span, Where
from pathsum.model.forward import Trace, activation
from pathsum.model.positions import Tile
from pathsum.model.units import ADDED, INPUT, LOGITS, Unit, neurons_of
from pathsum.paths.sets import PathSet
from pathsum.paths.through import Covectors

_KINDS = (INPUT.kind, "stream", "head", "mlp", "neuron", "feature", LOGITS.kind)

# For one layer of a name.
Whole = Float[Tensor, "prompt pos unit n"]


class Tensors:
    def __init__(self, paths: PathSet) -> None:
        self.paths, self.run = paths, paths.run

    def activations(self, text: str, *, contrast: bool) -> list[Tensor]:
        """For each prompt. So are the covectors."""
        if contrast and not self.run.contrasted:
            raise PathsumError(
                "There is no second run. Give `contrast=`, `blank=`, `edit=` or `contrast_model=`."
            )

        def of_one_run(name: Name, layer: int) -> Whole:
            if name.kind == "feature":
                code = self.run.code(layer)
                x = code.dense(_numbers(name, code.dictionary.size)).unsqueeze(-1)
                return x[int(contrast)] if self.run.contrasted else x
            rules = self.run.rules
            if isinstance(rules, Edited) and name.kind == "head" and not (name.ports or contrast):
                return rules.edited.head_outputs(layer)
            return self.run.by_run(partial(_activations, name, layer))[int(contrast)]

        return self._picked(text, of_one_run, contrast=contrast)

    def covectors(self, text: str) -> list[Tensor]:
        def by_position(name: Name, layer: int) -> Whole:
            return self.run.alignment.by_position(self._covector(name, layer), 1)

        return self._picked(text, by_position, contrast=False)

    @cached_property
    def _covectors(self) -> Covectors:
        return Covectors(self.paths)

    def _picked(
        self, text: str, find: Callable[[Name, int], Whole], *, contrast: bool
    ) -> list[Tensor]:
        name, where = parse_tensor(text)
        if name.kind != "feature":
            check_name(name, self.run.model.weights)
        by_prompt: list[list[Tensor]] = [[] for _ in self.run.cases]
        for layer in self._layers(name):
            for layers, case, x in zip(by_prompt, self.run.cases, find(name, layer), strict=True):
                own = case.contrast_positions if contrast and case.slots else range(case.shown)
                layers.append(_narrowed(x, case, name, where, own))
        if len({x.shape for x in by_prompt[0]}) > 1:
            raise PathsumError(f"The layers of {name} differ in shape. Name one at a time.")
        has_axis = not (name.kind in (INPUT.kind, LOGITS.kind) or _is_single(name.layers))
        # These are copies, so the caller cannot change the run.
        return [torch.stack(layers)[slice(None) if has_axis else 0] for layers in by_prompt]

    def _layers(self, name: Name) -> list[int]:
        blocks = self.run.model.weights.blocks
        if name.kind in (INPUT.kind, LOGITS.kind):
            return [-1]
        if name.kind == "feature":
            named = named_dictionaries(name, self.run.dictionaries)
            return sorted(dictionary.layer for dictionary in named)
        if not blocks and name.kind == "head":
            raise PathsumError("This model has no heads.")
        for layer in name.in_layers(len(blocks)) if name.kind == "head" else ():
            check_name(replace(name, layers=(layer, layer)), self.run.model.weights)
        return list(name.in_layers(len(blocks) + (name.kind == "stream")))

    def _covector(self, name: Name, layer: int) -> Float[Tensor, "prompt pos unit n"]:
        if name.kind == LOGITS.kind:
            return self._on_logits()
        if name.kind == "head":
            return self._on_heads(layer, name.ports)
        if name.kind == "feature":
            return self._on_features(name, layer).unsqueeze(-1)
        g = self._covectors.on(_spot(name, layer))
        return g.unsqueeze(-1 if name.kind == "neuron" else -2)

    def _on_features(self, name: Name, layer: int) -> Float[Tensor, "prompt pos feature"]:
        code, start = self.run.code(layer), self.run.alignment.first
        numbers, scales = _numbers(name, code.dictionary.size), code.scales
        if self.run.contrasted:
            # A dictionary that normalises writes activation * scale, and both change. The slope
            # is that product's secant in the activation.
            activations = code.dense(numbers)
            moved = change(activations)
            by_scale = mean(activations) * change(scales) / moved
            scales = mean(scales) + by_scale.where(moved != 0, 0)
        directions = code.dictionary.coder.directions(self.run.index(numbers))
        return (self._covectors.on(code.dictionary.writes) @ directions.T) * scales[:, start:]

    def _on_heads(self, layer: int, part: str) -> Float[Tensor, "prompt pos head n"]:
        run, sublayer = self.run, Unit("head", layer)
        trace = run.rules.mixer(layer)
        on_a_path = not self._covectors.is_replaced(sublayer.at(part or "O"))
        if not part:
            g = self._covectors.on(sublayer.at(ADDED)) * on_a_path
            return g.unsqueeze(-2).expand(-1, -1, trace.weights.heads, -1)
        mixed = self._covectors.on(sublayer.at("O")).unflatten(-1, (trace.weights.heads, -1))
        mixed = mixed * on_a_path
        if part == "O":
            return mixed
        if part == "A":
            values = run.rules.attention(layer).values
            values = mean(values) if run.contrasted else values
            if isinstance(gated := run.rules.heads(layer).branch.mixing, Gated):
                mixed = gated.through.transpose(mixed)
            seen = trace.order.distances(Tile(run.alignment.index), run.device) >= 0
            return torch.einsum("bihr,bjhr->bihj", mixed, values) * seen[:, None]
        if part != "V" and not run.contrasted:
            raise PathsumError(
                "In a frozen run attention is held, so only the values add anything to the "
                'target. Give `contrast=`, or make the attention the target, as `query("L9H9")` does.'
            )
        if isinstance(
            run.rules, Edited
        ):  # A head that is replaced passes nothing back to its ports.
            mixed = run.rules.past_mixed(layer).transpose(mixed.flatten(-2)).view_as(mixed)
        branch = run.rules.heads(layer).branch
        ports = len(branch.units.ports)
        read = branch.mixing.transpose_alike(mixed, slice(None))
        own = read.chunk(ports, -2)[branch.units.ports.index(part) if run.contrasted else 0]
        return own[..., : trace.weights.width_of(part)]

    def _on_logits(self) -> Float[Tensor, "prompt pos 1 vocab"]:
        run, case = self.run, self.run.case
        if not run.reads_logits or case.direction is not None:
            raise PathsumError("The target is not read from the logits, so they have no covector.")
        logits = exact(run.by_run(lambda t: t.weights.logits(t.end.output[..., 0, case.reads, :])))
        both = logits if run.contrasted else from_zero(logits[0])
        g = run.zeros(1, run.length, 1, logits.shape[-1])
        g[0, run.target.rows, 0] = logit_slopes(case, run.readout.tokens[0], both).to(g)
        return g


def parse_tensor(text: str) -> tuple[Name, Where | None]:
    first, at, where = str(text).partition("@")
    name = Name(LOGITS.kind) if first.strip().lower() == LOGITS.kind else parse(first)
    if not isinstance(name, Name) or not _is_tensor(name):
        raise PathsumError(
            f"{str(text)[:80]} is not one tensor. Name one like input, R8, L9H9, L9H*:Q, "
            "L9H9:A, M10, M10N*, L8F12 or logits, with any position after it."
        )
    return name, parse_where(at + where) if at else None


def _narrowed(
    x: Float[Tensor, "pos unit n"], case: Case, name: Name, where: Where | None, own: Sequence[int]
) -> Tensor:
    """What is named, without the axes that have no use. With no position, that is a run's `own`."""
    x = x[list(own) if where is None else sorted(case.positions(where), key=case.before_the_end)]
    if case.slots:
        x = x[..., case.in_line if where == EACH else list(own)] if name.ports == "A" else x
    # Features come narrowed already, as there may be a million.
    if name.numbers and name.kind != "feature":
        x = x[:, name.numbers[0] : name.numbers[1] + 1]
    if name.kind in ("neuron", "feature"):
        x = x.squeeze(2)
    if _is_single(name.numbers) or name.kind not in ("head", "neuron", "feature"):
        x = x.squeeze(1)
    one_end = isinstance(where, PartOf) and where.part != "middle" and len(x) == 1
    if one_end or (not isinstance(where, Named | Aligned | PartOf | str) and _is_single(where)):
        return x[0]
    return x.transpose(0, 1) if name.ports == "A" and x.dim() == 3 else x


def _activations(name: Name, layer: int, trace: Trace) -> Float[Tensor, "*runs prompt pos unit n"]:
    if name.kind == LOGITS.kind:
        return trace.weights.logits(trace.end.output).unsqueeze(-2)
    if name.kind == "head" and not name.ports:
        return Written.at(trace, Unit("head", layer)).outputs()
    return activation(trace, _spot(name, layer))


def _is_tensor(name: Name) -> bool:
    most_ports = 1 if name.kind == "head" else 0
    return name.kind in _KINDS and len(name.ports) <= most_ports


def _is_single(span: Span | None) -> bool:
    return span is not None and span[0] == span[1]


def _numbers(name: Name, count: int) -> range:
    return range(count) if name.numbers is None else range(name.numbers[0], name.numbers[1] + 1)


def _spot(name: Name, layer: int) -> Unit:
    return neurons_of(layer) if name.kind == "neuron" else Unit(name.kind, layer, port=name.ports)
