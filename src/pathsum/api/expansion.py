"""One linear run, and the questions that can be asked of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Concatenate, overload

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.api.methods import method_of, refuse_changes
from pathsum.asking import arguments
from pathsum.asking.stretches import stretch_named, with_stretch, with_token
from pathsum.errors import PathsumError, check_choice
from pathsum.linear.margins import Margin
from pathsum.many.question import Prompt
from pathsum.model.cases import Case
from pathsum.model.forward import HOLDS, held_logits
from pathsum.model.torch_settings import Arguments, Returned
from pathsum.paths.sets import PathSet
from pathsum.questions import (
    anatomy,
    attention,
    graph,
    importance,
    largest,
    splits,
    sums,
    swap,
    unit,
    view,
)
from pathsum.questions.attention import margin_of
from pathsum.questions.tensors import Tensors
from pathsum.questions.words import (
    contrast_tokens,
    need_frozen,
    need_no_answer,
    position_of,
    target_words,
)
from pathsum.text import signed


def _method(
    question: Callable[Concatenate[PathSet, Arguments], Returned],
) -> Callable[Concatenate["Expansion", Arguments], Returned]:
    return method_of(question, "_paths")


@refuse_changes
class Expansion:
    """A target as a sum of paths: total = constant + all paths. Get one from `Model.expand`."""

    def __init__(self, paths: PathSet) -> None:
        self._paths, self._run = paths, paths.run
        self._tensors = Tensors(paths)

    @property
    def tokens(self) -> list[str]:
        return list(self._run.case.tokens[: self._run.case.shown])

    @property
    def total(self) -> float:
        """The target in the ordinary forward pass. With a contrast, the difference of `ends`."""
        return float(self._run.target.totals)

    @property
    def ends(self) -> list[float] | None:
        """The target as measured in each of two runs: first the prompt, the edited run or this model."""
        ends = self._run.target.ends
        return None if ends is None else ends[:, 0].tolist()

    @property
    def contrast(self) -> list[str] | None:
        """The contrast's tokens, if there is one."""
        return contrast_tokens(self._run)

    @property
    def constant(self) -> float:
        """The part of the total that is on no path: the last norm's and the unembedding's biases."""
        return float(self._run.target.constants)

    @property
    def error(self) -> float:
        """The total, minus the constant and all paths. Near zero, it shows that the paths add up."""
        return float(self._paths.errors)

    explain = _method(largest.explain)
    top = _method(largest.top)
    split = _method(splits.split)
    sum = _method(sums.sum_)
    tree = _method(sums.tree)
    graph = _method(graph.graph)
    view = _method(view.view)
    path = _method(anatomy.path)
    unit = _method(unit.unit)
    attention = _method(attention.attention)
    swap = _method(swap.swap)
    importance = _method(importance.importance)

    def activation(self, site: str, *, contrast: bool = False) -> Tensor:
        """A tensor of the forward pass, or with `contrast` of the second run. It is a copy.

        input, R8, M8, L9H9   [pos, d]      the first stream, a later one, what an MLP or head adds
        L9H9:Q, :K, :V, :O    [pos, r]      a head's queries, keys, values and mixed values
        L9H9:A                [dst, src]    its pattern
        M8N12, L8F12          [pos]         a neuron's or a feature's activation
        logits                [pos, vocab]

        A range or * adds an axis: layers first, and units after pos, but heads before a pattern's dst.
        Positions after @ pick from pos or dst, and a single number drops that axis. Prompts of unequal
        length each give their own tokens, and with @* both give every position, as they are lined up.
        """
        return self._tensors.activations(site, contrast=contrast)[0]

    def covector(self, site: str) -> Tensor:
        """What each entry of an `activation` adds to the target along all paths, like a gradient.

        In a contrast, multiply it by the activation's change between the two runs.
        """
        return self._tensors.covectors(site)[0]

    def query(
        self, head: str, *, to: int | str | None = None, source: int | str | None = None
    ) -> "Expansion":
        """The margin that `attention` explains, as a sum of the paths into the head's query."""
        return self._side("Q", margin_of(self._run, head, to, source))

    def key(
        self, head: str, *, to: int | str | None = None, source: int | str | None = None
    ) -> "Expansion":
        """The margin that `attention` explains, as a sum of the paths into the head's keys."""
        return self._side("K", margin_of(self._run, head, to, source))

    def frozen(
        self, inputs: Prompt, *, hold: Collection[str] = HOLDS
    ) -> Float[Tensor, "pos vocab"]:
        """The logits for other tokens or embeddings of the same length, with parts of this run held.

        `hold` is any of "patterns", "divisors" and "gates". With all three, the logits are an affine
        function of the embeddings. With none, this is the real model.
        """
        need_frozen(self._run, "`frozen`")
        need_no_answer(self._run, "`frozen`")
        run, weights = self._run, self._run.model.weights
        hold = [hold] if isinstance(hold, str) else list(hold)
        for kind in hold:
            check_choice("thing to hold", kind, HOLDS)
        if arguments.is_direction(inputs):
            embeddings = torch.as_tensor(inputs).detach().to(weights.device, weights.dtype)
        else:
            ids, _ = arguments.prompt_ids(run.model, inputs, bos=run.case.has_bos)
            embeddings = weights.inputs(ids)
        if embeddings.shape != (run.length, width := run.trace.stream(-1).shape[-1]):
            raise PathsumError(
                f"The input's embeddings have shape {list(embeddings.shape)}, but the frozen run is "
                f"{run.length} tokens of width {width}. Give an input of that length."
            )
        return held_logits(run.trace, embeddings[None], hold)[0]

    def __repr__(self) -> str:
        words, position = target_words(self._run), position_of(self._run)
        return f"<pathsum.Expansion of {words} at {position}: {signed(self.total)}>"

    def _side(self, port: str, margin: Margin) -> "Expansion":
        need_no_answer(self._run, "A head's attention")
        if self._run.case.metric != "logit":
            raise PathsumError("A head's attention has no metric. Leave out `metric=`.")
        return Expansion(self._paths.on(margin.aimed(port)))


@refuse_changes
class AnswerExpansion(Expansion, Sequence[Expansion]):
    """An answer as one target. Get one from `Model.expand_answer`.

    It is also a sequence, with an expansion for each token. Index it by some of its text, or by a
    slice, for that stretch as one target. All of them share one run of the model.
    """

    def __init__(
        self, paths: PathSet, case: Case, by_token: dict[int, Expansion] | None = None
    ) -> None:
        super().__init__(paths)
        assert case.stretch
        self._case, first = case, case.length - 1
        self._numbers = range(case.stretch.start - first, case.stretch.stop - first)
        self._by_token = {} if by_token is None else by_token
        if any(model.watch for model in self._run.model.both):
            list(self)  # Their totals must outlast a change in the weights, as its own does.

    @property
    def answer(self) -> str:
        """The text whose paths these are."""
        ids = [self._case.ids[self._case.length + number] for number in self._numbers]
        return self._run.model.vocabulary.text(ids)

    def stretch(self, text: str) -> "AnswerExpansion":
        """Some of the answer, by its text or by positions such as "@21..23". It is whole tokens."""
        return self._of(stretch_named(self._run.model.vocabulary, self._case, text, self._numbers))

    @overload
    def __getitem__(self, key: int) -> Expansion: ...

    @overload
    def __getitem__(self, key: str) -> "AnswerExpansion": ...

    @overload
    def __getitem__(self, key: slice) -> Sequence[Expansion]: ...

    def __getitem__(self, key: int | str | slice) -> Expansion | Sequence[Expansion]:
        if isinstance(key, str):
            return self.stretch(key)
        if not isinstance(key, slice):
            return self._token(self._numbers[key])
        numbers = self._numbers[key]
        return (
            self._of(numbers) if numbers and numbers.step == 1 else list(map(self._token, numbers))
        )

    def __contains__(self, part: object) -> bool:
        return part in self.answer if isinstance(part, str) else super().__contains__(part)

    def __len__(self) -> int:
        return len(self._numbers)

    def _of(self, numbers: range) -> "AnswerExpansion":
        case = with_stretch(self._case, numbers)
        return AnswerExpansion(self._asking(case), case, self._by_token)

    def _token(self, number: int) -> Expansion:
        if number not in self._by_token:
            self._by_token[number] = Expansion(self._asking(with_token(self._case, number)))
        return self._by_token[number]

    def _asking(self, case: Case) -> PathSet:
        self._run.model.check_unchanged("this expansion")
        return self._paths.on(self._run.asking(replace(case, notes=self._run.case.notes)))
