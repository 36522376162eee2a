"""The questions that take many prompts as readily as one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pathsum.answers.experiments import FoundCircuit, Patches
from pathsum.answers.means import Means
from pathsum.api import arguments, runs
from pathsum.api.arguments import Blank, Prompt, Tokens
from pathsum.api.cases import Many, read_many
from pathsum.api.experiments import circuit_experiment, patch_experiment, sites_of
from pathsum.circuits.circuit_file import read_circuit, write_circuit
from pathsum.circuits.graph import Graph
from pathsum.datasets.questions import Question
from pathsum.errors import PathsumError, check_count
from pathsum.files import check_output
from pathsum.model.loading import Loaded
from pathsum.paths.parser import parse
from pathsum.paths.search import MOST_PATHS
from pathsum.paths.splits import parse_keys

File = str | os.PathLike[str]


class ManyPrompts:
    """The part of `Model` that runs batches.

    `prompts` is a text, a `pathlib.Path` to a file, a data frame, or a list of texts or of dicts with
    prompt, target, versus and contrast. `target`, `versus`, `at`, `raw`, `bos` and `chat` are as in
    `expand`, and apply to every prompt that has none of its own.
    """

    _loaded: Loaded

    def patch(
        self,
        prompts: Many,
        *sites: str,
        target: Tokens | None = None,
        versus: Tokens | None = None,
        contrast: Prompt | None = None,
        ablation: str | None = None,
        each: bool = False,
        keep: File | None = None,
        at: int | str = -1,
        mlp: str = "carry",
        raw: bool = False,
        bos: bool = True,
        chat: bool = False,
    ) -> Patches:
        """Intervene on the real model, and on the frozen one. Each row's value is the measured change.

        Args:
            sites: One experiment each: units ("L9H9@-1"), edges ("L8H6 -> L9H9:Q") or a path
                ("input@2 > L9H9@14"). With none, and no `keep`, every head is tried in turn.
            contrast: A prompt of the same length to take replacements from.
            ablation: "zero", "mean" or "contrast". The default is contrast if there is one, else zero.
            each: Try the units of each site one at a time.
            keep: A circuit file. Every edge outside it is replaced.
            mlp: In view carry, a change along a path also passes through the MLPs on its way.
        """
        if not sites and keep is None:
            sites, each = ("head",), True
        question = Question(None, target, versus, contrast, at, mlp, raw, bos, chat)
        graph = Graph(self._loaded.weights)
        parsed = sites_of(self._loaded, graph, sites, _path(keep), each=each)
        read = read_many(prompts, chat=chat)
        experiment = patch_experiment(self._loaded, graph, read, question, ablation, parsed)
        return Patches(experiment, read, parsed, ranked=each)

    def circuit(
        self,
        prompts: Many,
        *,
        target: Tokens | None = None,
        versus: Tokens | None = None,
        contrast: Prompt | None = None,
        ablation: str | None = None,
        edges: int | None = None,
        faithfulness: float | None = None,
        keep: File | None = None,
        output: File | None = None,
        at: int | str = -1,
        raw: bool = False,
        bos: bool = True,
        chat: bool = False,
    ) -> FoundCircuit:
        """Find a circuit, and measure it on the real model. The rows are all heads, strongest first.

        Args:
            contrast: As in `patch`. With none, contrasts are made by changing single tokens.
            ablation: What the edges outside the circuit carry: "contrast", "mean" or "zero".
            edges: The size of the circuit.
            faithfulness: Or else double its size until it is this faithful. The default is 0.8.
            keep: Or else score the circuit in this file.
            output: Write the circuit here, in the JSON of MIB and EAP-IG.
        """
        if sum(option is not None for option in (edges, faithfulness, keep)) > 1:
            raise PathsumError("Give only one of edges, faithfulness and keep.")
        arguments.check_top(edges, "edges")
        if faithfulness is not None and not 0 < faithfulness <= 1:
            raise PathsumError(
                f"faithfulness is {faithfulness}, but it must be above 0 and at most 1."
            )
        file = None if output is None else check_output(output, ".json")
        question = Question(None, target, versus, contrast, at, raw=raw, bos=bos, chat=chat)
        weights, graph = self._loaded.weights, Graph(self._loaded.weights)
        read = read_many(prompts, chat=chat)
        given = None if keep is None else read_circuit(Path(keep), weights, graph)
        experiment = circuit_experiment(self._loaded, graph, read, question, ablation)
        found = experiment.circuit(edges, faithfulness or 0.8, given)
        if file:
            write_circuit(file, weights, graph, found.keep, found.scores.sum(0))
        return FoundCircuit(experiment, read, found)

    def run(
        self,
        prompts: Many,
        *,
        by: str | None = None,
        sums: Sequence[str] = (),
        top: int | None = None,
        output: File | None = None,
        revisions: Sequence[str] = (),
        client: Any = None,
        target: Tokens | None = None,
        versus: Tokens | None = None,
        at: int | str = -1,
        mlp: str = "carry",
        raw: bool = False,
        bos: bool = True,
        chat: bool = False,
        pairs: bool = False,
        contrast: Prompt | None = None,
        blank: Blank | None = None,
        metric: str = "logit",
    ) -> Means:
        """Means over many prompts. Here a lone text is a file's name. The default is a split by head.

        Args:
            by: One or two keys to split by, as in `Expansion.split`.
            sums: Patterns to sum. They may use named positions, as in "input@target > ...".
            top: Find this many of each prompt's largest paths, and list those that recur.
            output: A .parquet or .csv file for every prompt's rows. A stopped run resumes from it.
            revisions: Run each of these revisions of the model in turn.
            client: A Dask client, or a scheduler's address.
            pairs: Expand the difference between each prompt and its own contrast.
            contrast: The same, with this contrast for each prompt that has none.
            blank: Or else expand each prompt against itself with this blanked, as in `expand`.
            metric: With any of those three, "logit", "logprob", "prob" or "kl".
        """
        sums, revisions = (
            (x,) if isinstance(x, str) else tuple(dict.fromkeys(x)) for x in (sums, revisions)
        )
        for pattern in sums:
            parse(pattern)
        if top is not None:
            check_count("top", top, MOST_PATHS)
        keys = parse_keys([by or "head"]) if by is not None or not (sums or top) else ()
        sides = [
            None if t is None else arguments.token_ids(self._loaded, t)[0] for t in (target, versus)
        ]
        pairs = pairs or contrast is not None
        if pairs and blank is not None:
            raise PathsumError(
                "`blank=` makes its own contrasts. Leave out `pairs=True` and `contrast=`."
            )
        if contrast is not None and not isinstance(contrast, str | list):
            contrast = arguments.prompt_ids(self._loaded, contrast, bos=bos, role="contrast")[0]
        blank = list(blank) if isinstance(blank, range) else blank
        question = Question(
            None, sides[0], sides[1], contrast, at, mlp, raw, bos, chat, None, blank, metric
        )
        read = read_many(Path(prompts) if isinstance(prompts, str) else prompts, chat=chat)
        job = runs.Job(question, keys, sums, top, pairs)
        return runs.run(self._loaded, read, job, revisions, _path(output), client)


def _path(file: File | None) -> Path | None:
    return None if file is None else Path(file)
