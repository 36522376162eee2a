"""One linear run, and the questions that can be asked of it."""

from collections.abc import Collection

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.api.live import refuse_changes
from pathsum.asking import arguments
from pathsum.asking.dictionaries import named_unit
from pathsum.asking.spaces import check_spaces
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.grammar.parser import parse
from pathsum.linear.margins import Margin
from pathsum.many.question import Prompt, Question
from pathsum.model.forward import HOLDS, held_logits
from pathsum.paths.anatomy import route
from pathsum.paths.search import MOST_PATHS
from pathsum.paths.sets import PathSet
from pathsum.paths.splits import MEMBER_KEYS, parse_keys
from pathsum.paths.tree import MOST_FAMILIES
from pathsum.questions.about import contrast_tokens, position_of, target_words
from pathsum.questions.anatomy import Anatomy
from pathsum.questions.attention import AttentionMargin
from pathsum.questions.flows import own_positions
from pathsum.questions.given_groups import GroupsLike, check_sizes, groups_of
from pathsum.questions.graph import PathGraph, flows_of
from pathsum.questions.importance import Importance
from pathsum.questions.jobs import margin_of
from pathsum.questions.largest import Explanation, Top
from pathsum.questions.members import MemberSplit
from pathsum.questions.splits import Split, Terms
from pathsum.questions.sums import Sums, Tree
from pathsum.questions.swap import Swap
from pathsum.questions.tensors import Tensors
from pathsum.questions.unit import OneUnit
from pathsum.questions.view import with_page


@refuse_changes
class Expansion:
    """A target as a sum of paths: total = constant + all paths. Get one from `Model.expand`."""

    def __init__(self, paths: PathSet) -> None:
        self._paths, self._run = paths, paths.run
        self._tensors = Tensors(paths)

    @property
    def tokens(self) -> list[str]:
        return list(self._run.case.tokens)

    @property
    def total(self) -> float:
        """The target in the ordinary forward pass. With a contrast, the difference of `ends`."""
        return float(self._run.target.totals)

    @property
    def ends(self) -> list[float] | None:
        """The target as measured on the prompt and on the contrast, if there is one."""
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

    def explain(
        self, top: int = 10, *, prove: bool | None = None, matching: str | None = None
    ) -> Explanation:
        """The prediction, what each token of the prompt adds, and the `top` largest paths.

        `prove` is as in `top`. `matching` keeps to the paths of a pattern, such as "... > L9H9".
        """
        check_count("top", top, MOST_PATHS)
        return Explanation(self._paths.matching(matching), top, prove)

    def top(self, k: int = 20, *, prove: bool | None = None, matching: str | None = None) -> Top:
        """The k paths of largest absolute value, each with its token, position and bias parts.

        The values are exact. `prove` also proves that none larger was missed; by default that is
        done where it is cheap, and the result's `proven` says whether it was.
        """
        check_count("k", k, MOST_PATHS)
        return Top(self._paths.matching(matching), k, prove)

    def split(
        self, *by: str, matching: str | None = None, top: int | None = None
    ) -> Split | Terms | MemberSplit:
        """The paths added up in rows, by one or two of these keys.

        head, layer       the last one on the path, which writes straight to the target
        token, source     the position and the kind of input where the path starts
        through           each head anywhere on the path, so the rows overlap
        port              whether a head is entered by its query, a key or a value
        order, path       the number of heads on the path, or the heads themselves
        neuron, feature   each one on the path. Either goes alone, or with the key position.

        `matching` keeps to the paths of a pattern, and `top` to that many of the largest rows.
        """
        keys = parse_keys(by or ["head"])
        arguments.check_top(top)
        paths = self._paths.matching(matching)
        if keys[0] in MEMBER_KEYS:
            return MemberSplit(paths, keys, top)
        return Terms(paths, top) if keys == ("path",) else Split(paths, keys, top)

    def sum(self, *patterns: str) -> Sums:
        """For each pattern: the exact sum of its paths, its share of all paths, and their number."""
        if not patterns:
            raise PathsumError('There is no pattern to sum. Give one, such as "... > L9H9".')
        return Sums(self._paths, patterns)

    def tree(self, top: int = 20) -> Tree:
        """All paths in at most `top` sets that do not overlap, as a tree from the target back."""
        check_count("top", top, MOST_FAMILIES)
        return Tree(self._paths, top)

    def graph(self, top: int = 20, *, neurons: int = 0, groups: GroupsLike = None) -> PathGraph:
        """The largest heads at their positions, and the exact sum of the paths along each edge.

        Args:
            top: How many nodes, besides the tokens. MLPs compete with the heads in the views step and
                source, and so do the features of a dictionary.
            neurons: Also this many of the largest neurons, in place of whole MLPs.
            groups: Draw some nodes as one, as in {"name movers": "L9H9, L9H6, L10H0"}. "auto" takes
                the result's `suggested`: nodes that read and feed alike.
        """
        check_sizes(top, neurons)
        run = self._run
        given = groups_of(groups, run.model.weights, run.dictionaries, run.case, own_positions)
        return PathGraph(self._paths, flows_of(self._paths, top, neurons, given), given)

    def view(self, top: int = 30) -> Explanation:
        """`explain` with the interactive page, which a notebook shows and `save` writes as .html."""
        return with_page(self._paths, top)

    def path(self, path: str) -> Anatomy:
        """One route, such as "input > L0H8 > L9H9", with what each token sends along it."""
        return Anatomy(self._paths, route(parse(path), self._run))

    def unit(self, unit: str, *, top: int = 8) -> OneUnit:
        """One neuron or feature: its activations, what feeds it, what it feeds, and the tokens it moves.

        Name it like "M10N2326@14". With no position, it is taken where it matters most to the target.
        """
        check_count("top", top, 100_000)
        name, at, where = str(unit).partition("@")
        found = named_unit(self._run.model, name.strip(), self._run.dictionaries)
        position = arguments.position(self._run.case, at + where) if at else None
        return OneUnit(self._paths, found, position, top)

    def activation(self, site: str, *, contrast: bool = False) -> Tensor:
        """A tensor of the forward pass, on the prompt or on the `contrast`. It is a copy.

        input, R8, M8, L9H9   [pos, d]      the first stream, a later one, what an MLP or head adds
        L9H9:Q, :K, :V, :O    [pos, r]      a head's queries, keys, values and mixed values
        L9H9:A                [dst, src]    its pattern
        M8N12, L8F12          [pos]         a neuron's or a feature's activation
        logits                [pos, vocab]

        A range or * adds an axis: layers first, and units after pos, but heads before a pattern's dst.
        Positions after @ pick from pos or dst, and a single number drops that axis.
        """
        return self._tensors.activation(site, contrast=contrast)

    def covector(self, site: str) -> Tensor:
        """What each entry of an `activation` adds to the target along all paths, like a gradient.

        In a contrast, multiply it by the activation's change between the two prompts.
        """
        return self._tensors.covector(site)

    def attention(
        self,
        head: str,
        *,
        to: int | str | None = None,
        source: int | str | None = None,
        top: int = 8,
    ) -> AttentionMargin:
        """Why a head at position `to` looked at position `source`.

        What is explained is the margin: how far that score is above the others in its row. It is
        divided among what wrote to the query, what wrote to the keys, and pairs of the two.

        Give each position as a number or a token. By default `to` is where the target is read, and
        `source` is where the head looks most from there, other than BOS.
        """
        check_count("top", top, 100_000)
        self._need_frozen(
            "`attention`", "`query` and `key` explain the change in a head's attention."
        )
        self._need_no_dictionary("`attention`", "`query` and `key` start at its features.")
        return AttentionMargin(margin_of(self._run, head, to, source), top)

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

    def swap(self, old: int | str, new: int | str, *, top: int = 5) -> Swap:
        """Put the token `new` in place of `old`, which is a position or a token.

        The result has the effect with attention held as it was, beside that on the real model.
        """
        self._need_frozen("A swap")
        self._need_logits("A swap")
        self._need_no_dictionary("A swap")
        check_count("top", top, 100)
        case = self._run.case
        position = arguments.position(case, old)
        token = self._run.model.vocabulary.token(new, "a replacement")
        if token == case.ids[position] or position > case.position:
            raise PathsumError(
                f"That swap changes nothing at position {case.position}. Give a different token, "
                "at that position or before it."
            )
        if position and case.tokens[position].startswith(" "):
            check_spaces(self._run.model, Question(list(case.ids[:position]), new))
        return Swap(self._paths, position, token, top)

    def importance(self, *patterns: str) -> Importance:
        """The next-token loss on the prompt when only a pattern's paths are kept.

        With no pattern, it keeps the paths through no head, then those through at most one, and so on.
        """
        self._need_frozen("A loss")
        self._need_logits("A loss")
        self._need_no_answer("A loss")
        return Importance(self._paths, patterns)

    def frozen(
        self, inputs: Prompt, *, hold: Collection[str] = HOLDS
    ) -> Float[Tensor, "pos vocab"]:
        """The logits for other tokens or embeddings of the same length, with parts of this run held.

        `hold` is any of "patterns", "divisors" and "gates". With all three, the logits are an affine
        function of the embeddings. With none, this is the real model.
        """
        self._need_frozen("`frozen`")
        self._need_no_answer("`frozen`")
        run, weights = self._run, self._run.model.weights
        hold = [hold] if isinstance(hold, str) else list(hold)
        for kind in hold:
            check_choice("thing to hold", kind, HOLDS)
        if arguments.is_direction(inputs):
            embeddings = torch.as_tensor(inputs).detach().to(weights.device, weights.dtype)
        else:
            ids, _ = arguments.prompt_ids(run.model, inputs, bos=run.case.has_bos)
            embeddings = weights.embed_tokens(ids)
        if embeddings.shape != (run.length, run.width):
            raise PathsumError(
                f"The input's embeddings have shape {list(embeddings.shape)}, but the frozen run is "
                f"{run.length} tokens of width {run.width}. Give an input of that length."
            )
        return held_logits(run.trace, embeddings[None], hold)[0]

    def __repr__(self) -> str:
        words, position = target_words(self._run), position_of(self._run)
        return f"<pathsum.Expansion of {words} at {position}: {self.total:+.3f}>"

    def _side(self, port: str, margin: Margin) -> "Expansion":
        self._need_no_answer("A head's attention")
        if self._run.case.metric != "logit":
            raise PathsumError("A head's attention has no metric. Leave out `metric=`.")
        return Expansion(self._paths.on(self._run.aimed_at(margin.target(port))))

    def _need_frozen(self, job: str, advice: str = "Expand the prompt alone for it.") -> None:
        if self._run.contrasted:
            raise PathsumError(f"{job} is about one frozen run, and this is a contrast. {advice}")

    def _need_no_dictionary(self, job: str, advice: str = "Leave out `dictionary=`.") -> None:
        if self._run.codes:
            raise PathsumError(
                f"{job} follows paths from the tokens, not from a dictionary. {advice}"
            )

    def _need_no_answer(self, job: str) -> None:
        if self._run.case.parents:
            raise PathsumError(
                f"{job} is about the prompt, and here the answer's own tokens are run after it. "
                "Expand the prompt with no target for it."
            )

    def _need_logits(self, job: str) -> None:
        if not self._run.reads_logits:
            raise PathsumError(
                f"{job} needs the logits, but the target is {target_words(self._run)}."
            )
