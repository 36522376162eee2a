"""Means of path sums over many prompts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pathsum.api import arguments, runs
from pathsum.api.arguments import Blank, Prompt, TargetLike, Tokens
from pathsum.api.jobs import Job, job_of, read_for
from pathsum.api.many import File
from pathsum.api.reading import Many
from pathsum.errors import PathsumError, check_count
from pathsum.grammar.parser import parse
from pathsum.many.columns import Columns
from pathsum.many.question import Question
from pathsum.model.chat import Chat
from pathsum.model.loading import Loaded
from pathsum.paths.search import MOST_PATHS
from pathsum.paths.splits import parse_keys
from pathsum.questions.means import Means

_MOST_NEURONS = 100_000


class FileRuns:
    """A part of `Model`. Its prompts are given as those of `ManyPrompts` are."""

    _loaded: Loaded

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
        target: TargetLike | None = None,
        versus: Tokens | None = None,
        at: int | str = -1,
        mlp: str = "carry",
        raw: bool = False,
        bos: bool = True,
        chat: Chat = False,
        pairs: bool | None = None,
        contrast: Prompt | None = None,
        blank: Blank | None = None,
        metric: str | None = None,
        matching: str | None = None,
        query: str | None = None,
        key: str | None = None,
        source: int | str | None = None,
        columns: Columns | None = None,
        multi_token: str | None = None,
        layer: int | None = None,
        dictionary: Any = None,
    ) -> Means:
        """Expand many prompts, and give means with confidence intervals. The default is by head.

        Arguments that are not listed are as in `expand`, and apply to each row in place of its own.

        Args:
            prompts: A file's name, a data frame, or a list of texts or of dicts with prompt, target,
                versus and contrast.
            by: One or two keys to split by, as in `Expansion.split`.
            sums: Patterns to sum. They may use named positions, as in "input@target > ...".
            top: Find this many of each prompt's largest paths, and list those that recur.
            output: A .parquet or .csv file for every prompt's rows. A stopped run resumes from it.
            revisions: Run each of these revisions of the model in turn.
            client: A Dask client, or a scheduler's address.
            pairs: Expand the difference between each prompt and its own contrast, which is the default
                if the rows have any. False makes a frozen run of each.
            contrast: One contrast for all prompts.
            blank: Or else expand each prompt against itself with this blanked, as in `expand`.
            matching: Keep the split and the largest paths to this pattern.
            query: Explain this head's attention instead, by the paths into its query.
            key: Or by the paths into its keys.
            source: What that head looks at, such as "@target". The default is each prompt's strongest.
            columns: What the columns mean, as in {"prompt": "sentence", "target": "good"}.
            multi_token: Count answers of several tokens as a "whole", or by the "first" token at which
                the target and the versus part.
            layer: The logit lens, as in `expand`. The target may also be a neuron or a feature.
            dictionary: As in `expand`. The paths from each one's error are summed too.
        """
        model, sums, revisions = self._loaded, _each_once(sums), _each_once(revisions)
        for pattern in sums if matching is None else (*sums, matching):
            parse(pattern)
        if top is not None:
            check_count("top", top, MOST_PATHS)
        splits = by is not None or not (sums or top)
        keys = parse_keys([by or "head"]) if splits else ()
        _check_storable(model, keys)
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
            layer=layer,
            blank=blank,
            metric=metric,
        )
        job = _on_attention(model, job_of(model, question, dictionary), query, key, source)
        job = replace(job, by=keys, sums=sums, top=top, matching=matching)
        job, read = read_for(model, job, prompts, pairs, columns, multi_token)
        return runs.run(
            model, read, job, revisions, None if output is None else Path(output), client
        )


def _each_once(texts: str | Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(dict.fromkeys(texts))


def _on_attention(
    model: Loaded, job: Job, query: str | None, key: str | None, source: int | str | None
) -> Job:
    """The job with a head's attention as its target, if a head is named."""
    head = key if query is None else query
    if (query is not None and key is not None) or (source is not None and head is None):
        raise PathsumError("Give one of `query=` and `key=`. A source goes with either.")
    if head is None:
        return job
    if job.unit or job.question.layer is not None:
        raise PathsumError(
            "A head's attention is the target, so it takes no other, and no `layer=`."
        )
    if job.question.measured != "logit":
        raise PathsumError("A head's attention has no metric. Leave out `metric=`.")
    head, source = str(arguments.head(model, head)), arguments.plain(source)
    return (
        replace(job, query=head, source=source) if query else replace(job, key=head, source=source)
    )


def _check_storable(model: Loaded, keys: tuple[str, ...]) -> None:
    """A run keeps a row for each neuron of each prompt."""
    if "neuron" not in keys:
        return
    count = sum(model.weights.neuron_counts().values())
    if len(keys) > 1 or count > _MOST_NEURONS:
        raise PathsumError(
            f"A run splits by neuron alone, and for at most {_MOST_NEURONS:,} of them. This model has "
            f"{count:,}. `neurons` ranks any number over a file of pairs, with their positions."
        )
