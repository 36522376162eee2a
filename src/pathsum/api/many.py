"""Patches and circuits, which take many prompts as readily as one."""

import os
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from pathsum.api import arguments, workers
from pathsum.api.ablations import ablation_of
from pathsum.api.arguments import Prompt, TargetLike, Tokens
from pathsum.api.experiments import (
    Keep,
    check_generating,
    check_holdout,
    circuit_experiment,
    kept_site,
    patch_cases,
    patch_experiment,
    sites_of,
    swept,
)
from pathsum.api.reading import Many, read_many
from pathsum.circuits.circuit_file import write_circuit
from pathsum.circuits.refining import STEPS, check_cost
from pathsum.circuits.search import Wanted, find_circuit
from pathsum.edits.graph import Graph
from pathsum.edits.replacements import ABLATIONS
from pathsum.errors import PathsumError, check_choice
from pathsum.files import check_output
from pathsum.many.columns import Columns
from pathsum.many.question import Question
from pathsum.model.cases import Metric
from pathsum.model.chat import Chat
from pathsum.model.loading import Loaded
from pathsum.questions.circuit import FoundCircuit
from pathsum.questions.patch import Patches

File = str | os.PathLike[str]


class ManyPrompts:
    """The part of `Model` that runs batches.

    `prompts` is a text, a file, a data frame, or a list of texts or of dicts with
    prompt, target, versus and contrast. `target`, `versus`, `at`, `raw`, `bos` and `chat` are as in
    `expand`, and apply to every row in place of its own. `columns` says what the columns mean, as in
    {"prompt": "sentence", "target": "good"}. With `multi_token`, answers of several tokens count as
    a "whole", or by the "first" token at which the target and the versus part.
    """

    _loaded: Loaded

    def patch(
        self,
        prompts: Many,
        *sites: str,
        target: TargetLike | None = None,
        versus: Tokens | None = None,
        contrast: Prompt | None = None,
        ablation: str | Tensor | None = None,
        vector: Tensor | np.ndarray | None = None,
        scale: float | None = None,
        seed: int | None = None,
        reverse: bool = False,
        each: bool = False,
        keep: Keep | None = None,
        generate: int = 0,
        client: Any = None,
        at: int | str = -1,
        mlp: str = "carry",
        raw: bool = False,
        bos: bool = True,
        chat: Chat = False,
        metric: Metric | None = None,
        columns: Columns | None = None,
        multi_token: str | None = None,
        dictionary: Any = None,
    ) -> Patches:
        """Replace parts of the model's run. Each row's value is the measured change in the target.

        Its `frozen` is the change with attention patterns, norms' divisors and MLP gates held fixed.

        Args:
            sites: One experiment each: units ("L9H9@-1", "L9H9:Q", "R5@7", "M10N2326"), blocked
                attention ("head@-1 ignores @2"), edges ("L8H6 -> L9H9:Q") or a path
                ("input@2 > L9H9@14"). With none, and no `keep`, every head is tried in turn.
            contrast: A prompt of the same length to take replacements from.
            ablation: "zero", "mean", "contrast" or "noise"; or "set", "add" or "remove" a `vector`. A
                tensor is a vector to set. The default is contrast if there is one, else zero.
            vector: As wide as the site: the stream's width, or a head's.
            scale: Multiplies the vector or the share removed. For noise, its standard deviation. For a
                neuron or a feature, the number to set or add.
            seed: For noise.
            reverse: Run the contrast, with replacements from the prompt.
            each: Try the units and edges of each site one at a time, and after "@*" each position.
            keep: A circuit, as in `circuit`. Every edge outside it is replaced.
            generate: Also continue each prompt greedily by this many tokens, with and without each site.
            client: A Dask client, or a scheduler's address, to run the batches on.
            mlp: With "carry", a change along a path also passes through the MLPs on its way.
            metric: What is measured: the target's "logit", "logprob" or "prob", the "kl" divergence
                from the untouched model, or a function of one prompt's logits at the position read. The
                default is as in `expand`.
            dictionary: As in `expand`. Sites may then name its features, such as "L8F12@-1".
        """
        if not sites and keep is None:
            sites, each = ("head",), True
        question = Question(
            None,
            target,
            versus,
            contrast,
            at=at,
            mlp=mlp,
            raw=raw,
            bos=bos,
            chat=chat,
            metric=metric,
        )
        model, graph = self._loaded, Graph(self._loaded.weights)
        parsed = sites_of(model, graph, sites, dictionary)
        read = read_many(model, prompts, question, columns, multi_token)
        default = "contrast" if read.has_contrasts or contrast is not None else "zero"
        chosen = ablation_of(default if ablation is None else ablation, vector, scale, seed)
        cases = patch_cases(model, read, question, parsed, chosen.kind, reverse=reverse)
        check_generating(model, cases, generate)
        if each:
            parsed = swept(parsed, graph, cases)
        if keep is not None:
            parsed.append(kept_site(model, graph, keep, read.notes, chosen.kind))
        with workers.spreading(model, client) as spread:
            experiment = patch_experiment(
                model, graph, read, question, cases, chosen, parsed, spread
            )
            experiment.check_time(parsed, generate)
            return Patches(experiment, read, parsed, generate, ranked=each, reverse=reverse)

    def circuit(
        self,
        prompts: Many,
        *,
        target: TargetLike | None = None,
        versus: Tokens | None = None,
        contrast: Prompt | None = None,
        ablation: str | None = None,
        edges: int | None = None,
        faithfulness: float | None = None,
        keep: Keep | None = None,
        output: File | None = None,
        refine: bool = False,
        steps: int | None = None,
        holdout: float | None = None,
        client: Any = None,
        at: int | str = -1,
        raw: bool = False,
        bos: bool = True,
        chat: Chat = False,
        metric: Metric | None = None,
        columns: Columns | None = None,
        multi_token: str | None = None,
    ) -> FoundCircuit:
        """Find a circuit, and measure it on the real model. The rows are all heads, strongest first.

        Args:
            contrast: As in `patch`. With none, contrasts are made by changing single tokens.
            ablation: What the edges outside the circuit carry: "contrast", "mean" or "zero".
            edges: The size of the circuit.
            faithfulness: Or else double its size until it does this share of what the whole model
                does, and overshoots by no more: 0.8 accepts 0.8 to 1.2. That is the default, which
                also stops at a twentieth of all edges.
            keep: Or else measure this circuit: a file, or heads, MLPs and edges such as
                ["L9H9", "L8H6 -> L9H9:Q"]. With a file, `edges` takes that many by its scores.
            output: Write the circuit here, in the JSON of MIB and EAP-IG.
            refine: Then learn which edges to keep, for the target and the KL divergence together.
            steps: The budget for that, in steps of four prompts. The default is 200.
            holdout: The share of the prompts that is kept out of the search, to test the circuit.
                The default is a third, if there are 24 or more.
            client: As in `patch`. Refining runs here.
            metric: As in `patch`.
        """
        if faithfulness is not None and (edges is not None or keep is not None):
            raise PathsumError("Give only one of edges, faithfulness and keep.")
        arguments.check_top(edges, "edges")
        is_share = isinstance(faithfulness, Real) and 0 < float(faithfulness) <= 1
        if faithfulness is not None and not is_share:
            raise PathsumError(
                f"faithfulness is {faithfulness}, but it must be above 0 and at most 1."
            )
        if (refine or holdout) and keep is not None:
            raise PathsumError(
                "A circuit that is given is only measured. Leave out `refine=True` and `holdout=`."
            )
        if steps is not None and not refine:
            raise PathsumError("`steps=` is the budget for refining. Give `refine=True` too.")
        arguments.check_top(steps, "steps")
        check_holdout(holdout)
        ablation = "contrast" if ablation is None else ablation
        check_choice("ablation for a circuit", ablation, ABLATIONS)
        file = None if output is None else check_output(output, ".json")
        given_files = [one for one in (prompts, keep) if isinstance(one, str | os.PathLike)]
        if file and any(_same_file(file, one) for one in given_files):
            raise PathsumError(
                f"{file} holds the prompts or the circuit, which would be lost. Give another output."
            )
        question = Question(
            None, target, versus, contrast, at=at, raw=raw, bos=bos, chat=chat, metric=metric
        )
        weights, graph = self._loaded.weights, Graph(self._loaded.weights)
        read = read_many(self._loaded, prompts, question, columns, multi_token)
        given = None
        if keep is not None:
            given = kept_site(self._loaded, graph, keep, read.notes, ablation, edges).keep
        wanted = Wanted(given, edges, faithfulness, (steps or STEPS) if refine else 0, holdout)
        with workers.spreading(self._loaded, client) as spread:
            experiment = circuit_experiment(self._loaded, graph, read, question, ablation, spread)
            check_cost(experiment, wanted.refine_steps)
            found = find_circuit(experiment, wanted)
            if file:
                write_circuit(file, weights, graph, found.judged.keep, found.scores.sum(0))
            return FoundCircuit(experiment, read, found)


def _same_file(one: File, other: File) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)
