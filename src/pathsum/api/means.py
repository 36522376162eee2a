"""Means of path sums over many prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pathsum.answers.means import Means
from pathsum.api import arguments, runs
from pathsum.api.arguments import Blank, Prompt, TargetLike, Tokens
from pathsum.api.jobs import Job, job_of
from pathsum.api.many import File
from pathsum.api.reading import Many, read_many
from pathsum.api.whole_answers import ADVICE
from pathsum.datasets.columns import Columns
from pathsum.datasets.questions import Question
from pathsum.errors import PathsumError, check_count
from pathsum.model.chat import Chat
from pathsum.model.loading import Loaded
from pathsum.paths.parser import parse
from pathsum.paths.search import MOST_PATHS
from pathsum.paths.splits import parse_keys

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
        pairs: bool = False,
        contrast: Prompt | None = None,
        blank: Blank | None = None,
        metric: str = "logit",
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

        Arguments that are not listed are as in `expand`, and apply to each row with none of its own.

        Args:
            prompts: A file's name, a data frame, or a list of texts or of dicts with prompt, target,
                versus and contrast.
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
            matching: Keep the split and the largest paths to this pattern.
            query: Explain this head's attention instead, by the paths into its query.
            key: Or by the paths into its keys.
            source: What that head looks at, such as "@target". The default is each prompt's strongest.
            columns: What the columns mean, as in {"prompt": "sentence", "target": "good"}.
            multi_token: Count an answer of several tokens by its "first", or as a "whole".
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
        if multi_token == "whole" and top:
            raise PathsumError(
                'Each token has largest paths of its own, so `top=` takes `multi_token="first"`.'
            )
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
        job = job_of(model, question, pairs, dictionary)
        job = _on_attention(model, job, query, key, source)
        question = replace(
            job.question,
            target=_in_ids(model, job.question.target, multi_token),
            versus=_in_ids(model, job.question.versus, multi_token),
        )
        job = replace(job, question=question, by=keys, sums=sums, top=top, matching=matching)
        prompts = Path(prompts) if isinstance(prompts, str) else prompts
        attending = bool(job.query or job.key or job.unit)
        read = read_many(model, prompts, question, columns, multi_token, attending=attending)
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
    if job.question.metric != "logit":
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


def _in_ids(model: Loaded, side: Any, multi_token: str | None) -> Any:
    """A stored run is known by its options, so each spelling of a token must give the same ones."""
    if side is None or arguments.is_direction(side):
        return side
    if multi_token is not None and not isinstance(side, Mapping):
        return arguments.plain(arguments.listed_tokens(side))
    return arguments.weighted(model, side) or arguments.token_ids(model, side, advice=ADVICE)[0]
