"""Commands that take a file of prompts as readily as one prompt."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from pathsum.cli.dictionaries import DICTIONARY_FLAGS, DictionaryFlags
from pathsum.cli.options import (
    COMMON,
    CONTRAST_FLAGS,
    TARGET_FLAGS,
    Common,
    ContrastFlags,
    Flag,
    Matching,
    ModelName,
    Output,
    TargetFlags,
    Words,
    place,
)
from pathsum.datasets.records import SUFFIXES
from pathsum.errors import PathsumError

PromptOrFile = Annotated[
    str,
    Parameter(
        help="One prompt, or a file of them (.csv, .tsv, .json, .jsonl, .txt).",
        allow_leading_hyphen=True,
    ),
]
Contrast = Annotated[
    str | None,
    Parameter(
        help="The same prompt with a word changed, in as many tokens. Replacements come from it.",
        allow_leading_hyphen=True,
    ),
]
Scheduler = Annotated[
    str | None,
    Parameter(help="The address of a Dask scheduler, to spread the work over a cluster."),
]
MetricName = Annotated[
    Literal["logit", "logprob", "prob", "kl"],
    Parameter(
        help="What is measured: the target's logit, log-probability or probability, or the KL "
        "divergence from the untouched model."
    ),
]
Ablation = Annotated[
    Literal["zero", "mean", "contrast"] | None,
    Parameter(
        help="What the edges outside the circuit carry. The default is their values on the contrast."
    ),
]


@Parameter(name="*", group=Group("A file of prompts", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class RowFlags:
    """
    Parameters
    ----------
    columns
        What a file's columns mean, as in prompt=sentence,target=good or "prompt={city} is in".
    multi_token
        Count an answer of several tokens by its first token, or by the sum over all of them.
    """

    columns: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    multi_token: Literal["first", "whole"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"columns": ",".join(self.columns) or None, "multi_token": self.multi_token}


ROW_FLAGS = RowFlags()


def patch(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *sites: str,
    contrast: Contrast = None,
    ablation: Literal["zero", "mean", "contrast", "noise", "set", "add", "remove"] | None = None,
    vector: Path | None = None,
    scale: float | None = None,
    seed: int | None = None,
    reverse: Flag = False,
    each: Flag = False,
    keep: str | None = None,
    generate: int = 0,
    scheduler: Scheduler = None,
    metric: MetricName = "logit",
    flags: TargetFlags = TARGET_FLAGS,
    rows: RowFlags = ROW_FLAGS,
    dictionaries: DictionaryFlags = DICTIONARY_FLAGS,
    common: Common = COMMON,
) -> None:
    """Remove or replace parts of the real model, and measure what happens.

    Beside each measurement is what the paths of a frozen run predict.

    Parameters
    ----------
    sites
        What to change, one experiment each: a head's output (L9H9@-1) or query (L9H9:Q), the stream
        entering a layer (R5@7), a neuron (M10N2326), a feature (L8F12), attention to a token
        ("head@-1 ignores @2"), an edge ("L8H6 -> L9H9:Q") or a path ("input@2 > L9H9@14"). Here input
        is the embeddings, without the biases that it has in sum. With no site, every head is tried.
    ablation
        What takes the place of each site. The default is contrast if there is one, and otherwise zero.
        With set, add or remove, give --vector.
    vector
        A .npy file with one vector, as wide as the residual stream or as a head.
    scale
        Multiplies the vector or the share removed. For noise, its standard deviation. For a neuron or
        a feature, the number to set or add.
    seed
        The seed of the noise.
    reverse
        Run the contrast instead, and take the replacements from the prompt.
    each
        Try each head, neuron or edge of a site on its own. After `@*`, try each position too.
    generate
        Also continue the prompt by this many tokens, with and without each site.
    keep
        A circuit, as a file or written out: replace every edge outside it.
    """
    prompts, options = prompts_of(prompt, contrast, flags)
    options |= {"metric": metric, **rows.options}
    options |= {"vector": vector and _vector(vector), "scale": scale, "seed": seed}
    options |= {"reverse": reverse, "generate": generate, "client": scheduler}
    loaded = common.load(model)
    options["dictionary"] = dictionaries.load(loaded)
    result = loaded.patch(
        prompts, *sites, ablation=ablation, each=each, keep=keep, mlp=flags.mlp, **options
    )
    common.show(result)


def circuit(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    contrast: Contrast = None,
    ablation: Ablation = None,
    edges: int | None = None,
    faithfulness: float | None = None,
    keep: str | None = None,
    output: Output = None,
    refine: Flag = False,
    steps: int | None = None,
    holdout: float | None = None,
    scheduler: Scheduler = None,
    metric: MetricName = "logit",
    flags: TargetFlags = TARGET_FLAGS,
    rows: RowFlags = ROW_FLAGS,
    common: Common = COMMON,
) -> None:
    """Find a circuit for a task, and test it on the real model.

    A circuit is a set of edges, each of which is what one head or MLP reads of another. Its
    faithfulness is how much of the target comes back when only those edges keep their own values.

    Parameters
    ----------
    edges
        How many edges to keep. With a file for --keep, that many of its highest-scoring edges.
    faithfulness
        In place of --edges: double the size until the circuit is this faithful. The default is 0.8,
        with at most a twentieth of all edges.
    keep
        Test this circuit instead of finding one: a file, or heads and edges such as
        "L9H9, L8H6 -> L9H9:Q".
    output
        A .json file for the circuit, in the format of MIB and EAP-IG.
    refine
        Then improve the choice of edges by gradient descent, to match both the target and the whole
        prediction.
    steps
        How many steps --refine takes, on four prompts each. The default is 200.
    holdout
        The share of the prompts that is kept for testing. With 24 or more, the default is a third.
    """
    prompts, options = prompts_of(prompt, contrast, flags)
    options |= {"metric": metric, **rows.options}
    sizes: dict[str, Any] = {"edges": edges, "faithfulness": faithfulness, "keep": keep}
    sizes |= {"refine": refine, "steps": steps, "holdout": holdout, "client": scheduler}
    common.show(
        common.load(model).circuit(prompts, ablation=ablation, output=output, **sizes, **options)
    )


def neurons(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    contrast: Contrast = None,
    top: int | None = None,
    ablation: Literal["zero", "mean", "contrast"] = "contrast",
    holdout: float | None = None,
    scheduler: Scheduler = None,
    metric: MetricName = "logit",
    flags: TargetFlags = TARGET_FLAGS,
    rows: RowFlags = ROW_FLAGS,
    common: Common = COMMON,
) -> None:
    """Find the neurons that carry the difference between two prompts, and test them.

    Parameters
    ----------
    top
        How many neurons to choose. The default is 100. Smaller numbers are measured too.
    ablation
        What the other neurons are set to in the test.
    holdout
        The share of the prompts that is kept for testing. With 24 or more, the default is a third.
    """
    prompts, options = prompts_of(prompt, contrast, flags)
    options |= {"metric": metric, "holdout": holdout, "client": scheduler, **rows.options}
    common.show(common.load(model).neurons(prompts, top=top, ablation=ablation, **options))


def run(
    model: ModelName,
    file: Path,
    /,
    *,
    by: str | None = None,
    sums: Annotated[Words, Parameter(name="--sum")] = (),
    top: int | None = None,
    output: Output = None,
    scheduler: Scheduler = None,
    pairs: Flag = False,
    matching: Matching = None,
    query: str | None = None,
    key: str | None = None,
    source: Annotated[str | None, Parameter(name="--from")] = None,
    layer: int | None = None,
    flags: ContrastFlags = CONTRAST_FLAGS,
    rows: RowFlags = ROW_FLAGS,
    dictionaries: DictionaryFlags = DICTIONARY_FLAGS,
    common: Common = COMMON,
) -> None:
    """Average splits, sums and the largest paths over a file of prompts.

    Repeat --revision to follow them through training.

    Parameters
    ----------
    file
        CSV, TSV, JSON, JSON Lines or plain text.
    by
        One or two keys, as in split. With no --by, --sum or --top, it is head.
    sums
        A pattern, as in sum. Repeat it for more.
    top
        Find this many of each prompt's largest paths, and list those that recur.
    output
        A .parquet or .csv file for every prompt's rows. The same command resumes a stopped run.
    pairs
        Explain the difference between each prompt and the contrast in its row.
    query
        In place of a target: explain why this head looks where it does, by the paths into its query.
    key
        The same, by the paths into the head's keys.
    source
        With --query or --key: what the head looks at, such as @target.
    layer
        Read the target from the residual stream that enters this layer (the logit lens).
    """
    file = _file(file, flags)
    revisions = common.revision if len(common.revision) > 1 else ()
    first = replace(common, revision=common.revision[:1]).load(model)
    options: dict[str, Any] = {"by": by, "sums": sums, "top": top, "pairs": pairs, "mlp": flags.mlp}
    options |= (
        flags.options
        | rows.options
        | {
            "matching": matching,
            "query": query,
            "key": key,
            "source": place(source),
            "layer": layer,
            "dictionary": dictionaries.load(first),
        }
    )
    result = first.run(file, output=output, revisions=revisions, client=scheduler, **options)
    common.show(result)


def prompts_of(prompt: str, contrast: str | None, flags: TargetFlags) -> tuple[Any, dict[str, Any]]:
    # A misspelt file's name must not be explained as if it were a prompt.
    is_file = prompt.lower().endswith(SUFFIXES) and (" " not in prompt or os.path.exists(prompt))
    options = flags.options | {"contrast": contrast and flags.prompt(contrast)}
    return _file(Path(prompt), flags) if is_file else [flags.prompt(prompt)], options


def _vector(file: Path) -> Any:
    import numpy as np

    try:
        # Mapped, so that a wrong and huge file is refused by its shape without being read.
        return np.lib.format.open_memmap(file, "r")
    except ValueError:
        raise PathsumError(
            f"{file} is not an array of numbers. Write one with numpy.save."
        ) from None


def _file(path: Path, flags: TargetFlags) -> Path:
    if flags.ids:
        raise PathsumError("--ids is for one prompt. In a JSON file, give each as a list of ids.")
    return path


COMMANDS = (circuit, neurons, patch, run)
