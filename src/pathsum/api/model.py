"""A model, and the ways to get one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Concatenate, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.api.expansion import AnswerExpansion, Expansion
from pathsum.api.methods import follow_changes, method_of
from pathsum.asking import arguments
from pathsum.asking.cases import case_of, check_contrast
from pathsum.asking.contexts import Context
from pathsum.asking.pieces import ContextLike, pieces_of
from pathsum.asking.rows import check_no_file
from pathsum.asking.spaces import check_spaces
from pathsum.asking.stretches import with_answer
from pathsum.dictionaries.dictionary import Dictionary
from pathsum.dictionaries.labels import Labels
from pathsum.dictionaries.reading import Options, dictionary_of
from pathsum.errors import PathsumError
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
from pathsum.model.torch_settings import Arguments, Returned
from pathsum.paths.sets import PathSet
from pathsum.questions import (
    experiments,
    heads,
    info,
    mean_graph,
    reply,
    runs,
    sources,
    stacked,
    tables,
)
from pathsum.questions.jobs import Job, job_of


def _method(
    question: Callable[Concatenate[Loaded, Arguments], Returned],
) -> Callable[Concatenate["Model", Arguments], Returned]:
    return method_of(question, "_loaded")


@follow_changes
class Model:
    """A language model, ready to be asked about. Get one from `load` or `from_matrices`."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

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
        their values for it. That is a frozen run. With a `contrast`, a `blank`, an `edit` or a
        `contrast_model`, the paths add up to the target's difference between two runs, including what
        comes from changes in attention.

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
            contrast: A second prompt, of any length. The paths then add up to the target on the
                prompt minus the target on this, and enter heads by their queries and keys too.
            blank: Make a contrast from the prompt, by putting the mean token embedding here: at a
                position, a range such as "2..5", some of its text, a list of those, or "all".
            noise: With `blank`, keep those tokens' own embeddings, and add noise of this many times
                the embeddings' standard deviation. `seed` chooses it.
            edit: A site of `patch`, such as "L9H9, L9H6". The paths then add up to the target in
                the edited run minus that in the plain one. `ablation`, `vector`, `scale` and `seed`
                are as in `patch`, and any contrast is where the replacement comes from.
            contrast_model: Other weights of the same shapes: a `Model`, a module, a name or a folder,
                "NAME@REVISION", or "base" for an adapter's own. The paths then add up to the target
                in this model minus the target in that one.
            metric: The target's "logit", "logprob" or "prob", or with a contrast "kl". The default is
                the logit, or the whole log-probability if an answer has several tokens.
            dictionary: One from `Model.dictionary`, or a list with one for each of some layers. Paths
                then start at its features. A folder or a hub id may be given as it is.
        """
        question = Question(prompt, target, versus, **options)
        model, job = job_of(self._loaded, question)
        case = _case(model, job, job.question)
        return Expansion(PathSet(job.run_one(model, case)))

    @takes_options
    def expand_answer(
        self,
        prompt: Prompt,
        answer: str | Sequence[int] | None = None,
        *,
        context: ContextLike | None = None,
        max_tokens: int = reply.MAX_TOKENS,
        **options: Unpack[AnswerOptions],
    ) -> AnswerExpansion:
        """Write a whole answer's log-probability as a sum of paths. Index it for a part of the answer.

        The other arguments are as in `expand`. Give a contrast without the answer, which is added to
        both prompts.

        Args:
            answer: A text or token ids. The default is the model's own reply, of up to `max_tokens`.
            context: A text for the prompt, as in `sources`. The contrast is the prompt without it.
        """
        if not options.get("metric"):
            options["metric"] = "logit" if options.get("raw") else "logprob"
        model, job = job_of(self._loaded, Question(prompt, **options))
        if context is None:
            case = _case(model, job, job.question)
        else:
            case = Context(model, job.question, pieces_of(model, context, None)).case
        ids, notes = reply.answer_to(model, job.question, case, answer, max_tokens)
        whole = with_answer(model, replace(case, notes=(*case.notes, *notes)), ids)
        return AnswerExpansion(PathSet(job.run_one(model, whole)), whole)

    generate = _method(reply.generate)
    sources = _method(sources.sources)
    run = _method(runs.run)
    graph = _method(mean_graph.graph)
    activations = _method(stacked.activations)
    covectors = _method(stacked.covectors)
    patch = _method(experiments.patch)
    circuit = _method(experiments.circuit)
    neurons = _method(experiments.neurons)
    info = _method(info.info)
    matrix = _method(tables.matrix)
    table = _method(tables.table)
    compose = _method(heads.compose)
    heads = _method(heads.heads)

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
        """A prompt's token embeddings, without positions: an input for `Expansion.frozen`.

        In a model with per-layer embeddings, each token's row of that table follows its own.
        """
        ids, _ = arguments.prompt_ids(self._loaded, prompt, bos=bos)
        return self._loaded.weights.inputs(ids)

    def _refresh(self) -> Loaded:
        self._loaded = self._loaded.current()
        return self._loaded

    def __repr__(self) -> str:
        name, weights = self._loaded.name, self._loaded.weights
        return f"<pathsum.Model {name!r} on {weights.device}>"


def _case(model: Loaded, job: Job, question: Question) -> Case:
    check_no_file(question)
    case = case_of(model, question)
    check_contrast(case, by_tokens=job.site is None and model.other is None)
    check_spaces(model, question)
    return case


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
