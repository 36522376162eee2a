"""A model, and the ways to get one."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from itertools import pairwise
from typing import Any, Concatenate, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.api.expansion import Expansion
from pathsum.api.live import follow_changes
from pathsum.asking import arguments
from pathsum.asking.cases import case_of, check_contrast, linear_run
from pathsum.asking.dictionaries import dictionaries_of, target_unit
from pathsum.asking.rows import names_a_file
from pathsum.asking.spaces import check_spaces
from pathsum.budget import Cost
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.dictionaries.fit import check_fit
from pathsum.dictionaries.labels import Labels
from pathsum.dictionaries.reading import Options, dictionary_of
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.linear.members import firing_target, with_dictionaries
from pathsum.linear.run import LinearRun
from pathsum.many.question import (
    AnswerOptions,
    ExpandOptions,
    Prompt,
    Question,
    TargetLike,
    VersusLike,
    takes_options,
)
from pathsum.model import loading, matrices
from pathsum.model.cases import Case
from pathsum.model.loading import Loaded
from pathsum.model.tokens import MOST_IN_AN_ANSWER, is_written_id
from pathsum.model.torch_settings import Arguments, Returned
from pathsum.model.units import PORTS, Unit
from pathsum.paths.sets import PathSet
from pathsum.questions import experiments, mean_graph, runs
from pathsum.questions.heads import SORTS, Composition, Heads
from pathsum.questions.info import Info
from pathsum.questions.tables import OwnEntries, TableChoice, TableEntries, Trigrams
from pathsum.text import quote
from pathsum.weights.low_rank import LowRank
from pathsum.weights.tables import EMBEDDINGS, Tables, default_embedding

_TABLES = ("bigram", "ov", "qk", "trigram")


def _method(
    question: Callable[Concatenate[Loaded, Arguments], Returned],
) -> Callable[Concatenate["Model", Arguments], Returned]:
    """A question's own function as a method, so that its options are written only there."""

    @wraps(question)
    def method(self: "Model", /, *given: Arguments.args, **options: Arguments.kwargs) -> Returned:
        return question(self._loaded, *given, **options)

    signature = inspect.signature(question)
    model, *others = signature.parameters.values()
    first = model.replace(name="self", annotation=model.empty)
    vars(method)["__signature__"] = signature.replace(parameters=[first, *others])
    return method


@follow_changes
class Model:
    """A language model, ready to be asked about. Get one from `load` or `from_matrices`."""

    def __init__(self, loaded: Loaded) -> None:
        self._use(loaded)

    @takes_options
    def expand(
        self,
        prompt: Prompt,
        target: TargetLike | None = None,
        versus: VersusLike | None = None,
        **options: Unpack[ExpandOptions],
    ) -> Expansion:
        """Write one number of the model's prediction, the target, as a sum of paths.

        On one prompt, the attention patterns, the norms' divisors and the MLPs' gates are held at
        their values for it. That is a frozen run. With a `contrast`, the paths add up to the target's
        difference between the two prompts, including what comes from changes in attention.

        Args:
            prompt: Text, or token ids that are used as given.
            target: An answer of one token or several, a list of them, a dict of them with weights, a
                direction in the residual stream, or a neuron or a feature such as "M10N2326". The
                default is the model's top prediction.
            versus: An answer, or a list of them, whose value is subtracted.
            at: The position that is read, or its token. Positions count from 0, BOS included.
            mlp: How MLPs show. With "carry", paths list only heads, and what the MLPs do is included
                in each value. With "step" they are listed too, and with "source" paths start at them.
            raw: With no `versus`, do not subtract the mean logit.
            bos: Put BOS before a text, if the model expects one and the text has none.
            chat: Wrap the text, or a list of messages, in the model's chat template. A dict also gives
                a "system" message, the "opening" of the reply, and options such as "enable_thinking".
            layer: Read the target from the stream that enters this layer. Tokens are read through
                the final norm, which is the logit lens. A direction is read as it is.
            contrast: A second prompt of as many tokens. The paths then add up to the target on the
                prompt minus the target on this, and enter heads by their queries and keys too.
            blank: Make a contrast from the prompt, by putting the mean token embedding here: at a
                position, a range such as "2..5", some of its text, a list of those, or "all".
            metric: The target's "logit", "logprob" or "prob", or with a contrast "kl". The default is
                the logit, or the whole log-probability if an answer has several tokens.
            dictionary: One from `Model.dictionary`, or a list with one for each of some layers. Paths
                then start at its features. A folder or a hub id may be given as it is.
        """
        question = Question(prompt, target, versus, **options)
        dictionaries = dictionaries_of(self._loaded, question.dictionary)
        unit = target_unit(self._loaded, question, dictionaries)
        case = self._case(replace(question, target=None) if unit else question)
        run = self._run(case, dictionaries)
        return Expansion(
            PathSet(run.aimed_at(firing_target(run, unit, case.position)) if unit else run)
        )

    @takes_options
    def expand_answer(
        self,
        prompt: Prompt,
        answer: str | Sequence[int],
        **options: Unpack[AnswerOptions],
    ) -> list[Expansion]:
        """One expansion for each token of an answer, predicted from the prompt and the tokens before.

        By default each is of a log-probability, so that they add up to the whole answer's. The other
        arguments are as in `expand`. Give a contrast without the answer, which is added to both prompts.
        """
        model = self._loaded
        if not options.get("metric"):
            options["metric"] = "logit" if options.get("raw") else "logprob"
        question = Question(prompt, **options)
        case = self._case(question)
        pieces = model.vocabulary.pieces(answer) if isinstance(answer, str) else list(answer)
        if not pieces:
            raise PathsumError("The answer is empty. Give at least one token.")
        if isinstance(answer, str):
            pieces = list(model.vocabulary.answer(answer)) if is_written_id(answer) else pieces
            check_spaces(
                model, replace(question, target=answer[: MOST_IN_AN_ANSWER // 2], metric=None)
            )
        ids = tuple(arguments.prompt_ids(model, [*case.ids, *pieces], bos=False)[0])
        whole = replace(case, ids=ids, tokens=tuple(map(model.vocabulary.label, ids)))
        if case.contrast is not None:
            whole = replace(whole, contrast=case.contrast + ids[len(case.ids) :])
        each = [
            replace(whole, position=at, target=(ids[at + 1],))
            for at in range(case.position, len(ids) - 1)
        ]
        paths = PathSet(self._run(each[0], dictionaries_of(model, question.dictionary)))
        return [Expansion(paths.on(paths.run.asking(one))) for one in each]

    run = _method(runs.run)
    graph = _method(mean_graph.graph)
    patch = _method(experiments.patch)
    circuit = _method(experiments.circuit)
    neurons = _method(experiments.neurons)

    def dictionary(
        self,
        source: Any,
        site: str | None = None,
        *,
        reads: str | None = None,
        labels: Labels | None = None,
        centred: bool | None = None,
        any_model: bool = False,
    ) -> Dictionary:
        """A sparse autoencoder, a transcoder or some directions, checked and ready for `dictionary=`.

        Args:
            source: A folder or a hub id that SAELens or sparsify saved, an object with `encode` and
                `decode`, or a matrix or .npy file with a direction in each row.
            site: What it reconstructs, unless it records that: "R8", "M8", "M8N*", "L8H*", "L8H*:O", or
                a hook's name such as "blocks.8.hook_resid_pre".
            reads: What a transcoder reads, such as "blocks.8.ln2.hook_normalized".
            labels: Words for its features: a dict by number, a list, or a JSON or CSV file.
            centred: Whether it was trained on vectors with their own mean subtracted, as
                TransformerLens gives them by default in a model with LayerNorm.
            any_model: Use it even if its files say that it was trained on another model.
        """
        return dictionary_of(self._loaded, source, Options(site, reads, labels, centred, any_model))

    def embed(self, prompt: Prompt, *, bos: bool = True) -> Float[Tensor, "pos d"]:
        """A prompt's token embeddings, without positions: an input for `Expansion.frozen`."""
        ids, _ = arguments.prompt_ids(self._loaded, prompt, bos=bos)
        return self._loaded.weights.embed_tokens(ids)

    def info(self, length: int | None = None) -> Info:
        """The model's sizes, and how many paths and how much memory `length` tokens would take."""
        context = self._loaded.weights.context
        length = min(15, context) if length is None else length
        check_count("length", length, context)
        return Info(self._loaded, length)

    def matrix(
        self,
        kind: str,
        *heads: str,
        embedding: str | None = None,
        divisors: bool = True,
        distance: int | None = None,
    ) -> LowRank:
        """A table from tokens to tokens, as two factors.

        Args:
            kind: "bigram" (current token to next), "ov" (source to output) or "qk" (query to key).
            heads: Earliest first. Several make a virtual head's OV table, or the last head's QK
                table with keys that arrive by way of the others.
            embedding: "plain", or "effective" (after layer 0). By default it is effective if the
                model has MLPs and the token is read after layer 0.
            divisors: Divide each token as the first norm to read it would divide it alone.
            distance: Under rotary, how far the key is before the query. The default is 1.
        """
        check_choice("table", kind, _TABLES[:3])
        units = self._heads(kind, heads, embedding)
        if kind == "qk":
            turn = self._distance(units[-1], distance) or 0
            return self._tables.qk(units, embedding, divisors=divisors, distance=turn)
        if distance is not None:
            raise PathsumError("Only a QK table depends on distance. Leave it out.")
        if kind == "ov":
            return self._tables.ov(units, embedding, divisors=divisors)
        return self._tables.bigram(embedding, divisors=divisors)

    def table(
        self,
        kind: str,
        *heads: str,
        row: str | int | None = None,
        column: str | int | None = None,
        top: int = 20,
        smallest: bool = False,
        own: bool = False,
        embedding: str | None = None,
        divisors: bool = True,
        distance: int | None = None,
    ) -> TableEntries | OwnEntries | Trigrams:
        """The largest entries of a `matrix`: in all of it, or in one token's row or column.

        The kind "trigram" gives a head's skip-trigrams, of the source `row` or of the strongest
        sources. `own` says instead where each token's own entry ranks in its row.
        """
        model = self._loaded
        check_choice("table", kind, _TABLES)
        check_count("top", top, 100_000)
        units = self._heads(kind, heads, embedding)
        (i, notes), (j, more) = (arguments.one_token(model, token) for token in (row, column))
        not_for_trigrams = own or smallest or column is not None
        if (own and (row, column) != (None, None)) or (kind == "trigram" and not_for_trigrams):
            raise PathsumError(
                "`own` takes no row or column, and a trigram table takes only a row."
            )
        layer = units[0].layer if units else len(model.weights.blocks)
        embedding = embedding or default_embedding(model.weights, layer)
        turned = self._distance(units[-1], distance) if kind in ("qk", "trigram") else None
        choice = TableChoice(model, kind, units, embedding, divisors, turned, notes + more)
        matrix_of = partial(self.matrix, embedding=embedding, divisors=divisors)
        if kind == "trigram":
            qk, ov = matrix_of("qk", *heads, distance=distance), matrix_of("ov", *heads)
            return Trigrams(choice, qk, ov, i, min(top, 1000))
        matrix = matrix_of(kind, *heads, distance=distance)
        if own:
            return OwnEntries(choice, matrix)
        return TableEntries(choice, matrix, i, j, top, smallest=smallest)

    def compose(
        self, head: str | None = None, *, kind: str | None = None, top: int | None = None
    ) -> Composition:
        """Composition scores, largest first: of all pairs of heads or those with `head` in them.

        `kind` keeps to "Q", "K" or "V". Each row's `adjusted` has the random baseline taken off.
        """
        kinds = PORTS if kind is None else (str(kind).upper(),)
        check_choice("kind of composition", kinds[0], PORTS)
        arguments.check_top(top)
        if len(self._loaded.weights.blocks) < 2:
            raise PathsumError("Heads compose across layers, and this model has fewer than two.")
        unit = None if head is None else arguments.head(self._loaded, head)
        return Composition(self._loaded, unit, kinds, top)

    def heads(self, sort: str = "induction", *, top: int | None = None, seed: int = 0) -> Heads:
        """Scores of every head, sorted by one of them.

        "induction", "previous" and "duplicate" are where it looks in repeated random tokens.
        "copying" and "own_rank" are how far its weights favour the token that it reads.
        """
        check_choice("column to sort by", sort, SORTS)
        check_count("seed", seed, 2**32, least=0)
        arguments.check_top(top)
        return Heads(self._loaded, sort, top, seed)

    def _use(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._tables = Tables(loaded.weights, loaded.vocabulary.size)

    def _refresh(self) -> Loaded:
        if (current := self._loaded.current()) is not self._loaded:
            self._use(current)
        return current

    def _case(self, question: Question) -> Case:
        for role, text in (("prompt", question.prompt), ("contrast", question.contrast)):
            if names_a_file(text):
                raise PathsumError(
                    f"The {role} {quote(text)} is the name of a file, but this takes the text itself. "
                    "`run`, `graph`, `patch`, `circuit` and `neurons` read a file of prompts."
                )
        case = case_of(self._loaded, question)
        check_contrast(case)
        check_spaces(self._loaded, question)
        return case

    def _run(self, case: Case, dictionaries: Sequence[Dictionary]) -> LinearRun:
        weights, length = self._loaded.weights, len(case.ids)
        runs = 1 if case.contrast is None else 2
        cost = Cost(0, runs * weights.run_bytes(length), weights.device)
        cost.check(f"A run of {length:,} tokens", "Shorten the prompt.")
        run = linear_run(self._loaded, [case])
        check_fit(self._loaded, dictionaries, case.ids[: case.length])
        return with_dictionaries(run, dictionaries)

    def _heads(self, kind: str, heads: tuple[str, ...], embedding: str | None) -> list[Unit]:
        if embedding is not None:
            check_choice("embedding", embedding, EMBEDDINGS)
        units = [unit for text in heads for unit in arguments.heads(self._loaded, text)]
        least, most = {"bigram": (0, 0), "trigram": (1, 1)}.get(kind, (1, len(units)))
        if not least <= len(units) <= most:
            wanted = {"bigram": "no head", "trigram": "one head"}.get(kind, "one head or more")
            raise PathsumError(f"The {kind} table takes {wanted}, but {len(units)} were given.")
        for earlier, later in pairwise(units):
            if earlier.layer >= later.layer:
                raise PathsumError(
                    f"{later} cannot read {earlier}. Give heads from earlier to later."
                )
        return units

    def _distance(self, head: Unit, distance: int | None) -> int | None:
        weights = self._loaded.weights
        if weights.attention(head.layer).rotary:
            distance = 1 if distance is None else distance
            check_count("distance", distance, weights.context - 1, least=0)
        elif distance is not None:
            raise PathsumError(
                f"{head} has no rotary positions, so its QK table takes no distance."
            )
        return distance

    def __repr__(self) -> str:
        name, weights = self._loaded.name, self._loaded.weights
        return f"<pathsum.Model {name!r} on {weights.device}>"


def load(
    model: str | os.PathLike[str] | torch.nn.Module,
    tokenizer: Any = None,
    *,
    revision: str | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "float32",
) -> Model:
    """Load a model by alias, hub id or folder, or from memory. A repository's code is never run.

    Args:
        model: An alias such as "gpt2", a hub id such as "EleutherAI/pythia-70m", a folder, or a
            model from transformers or TransformerLens, whose memory is then shared. If that is
            spread over several devices, it is copied to the one that holds most of it.
        tokenizer: One from transformers or tokenizers, or a name, in place of the model's own.
        revision: A branch, tag or commit on the hub.
        device: "auto" (CUDA if there is one, or else the CPU), "cpu", "cuda", "cuda:1" or "mps".
        dtype: The precision of every computation: "float32" or "float64".
    """
    if isinstance(model, str | os.PathLike):
        return Model(loading.load(model, revision, device, dtype, tokenizer=tokenizer))
    if not isinstance(model, torch.nn.Module):
        raise PathsumError(f"A model is a name, a folder or a module, not {type(model).__name__}.")
    if revision is not None:
        raise PathsumError("A model in memory has no revisions. Leave it out.")
    return Model(loading.adopt(model, tokenizer, device, dtype))


def from_matrices(
    embed: Any,
    unembed: Any,
    layers: Sequence[Sequence[Mapping[str, Any]]] = (),
    *,
    tokens: Sequence[str] | None = None,
    positions: Any = None,
) -> Model:
    """An attention-only model with no norms or biases, in float64. Vectors are rows.

    Args:
        embed: [vocab, d].
        unembed: [d, vocab].
        layers: A list of heads for each layer. A head is a dict with "ov" [d, d], and either "qk"
            [d, d], for the score x[i] @ qk @ x[j], or a fixed "pattern" [positions, positions].
        tokens: A name for each token. A prompt is then names with spaces between them.
        positions: [positions, d], added to the embeddings.
    """
    return Model(matrices.assemble(embed, unembed, layers, tokens, positions))
