"""The commands that experiment on the real model: circuits of edges or neurons, and patches."""

from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

from pathsum.cli.arguments import (
    ContrastText,
    Flag,
    Integer,
    MetricName,
    ModelName,
    Output,
    PromptOrFile,
    Scheduler,
    check_not_read,
)
from pathsum.cli.common import COMMON, Common
from pathsum.cli.options import (
    DICTIONARY_FLAGS,
    FROZEN_FLAGS,
    ROW_FLAGS,
    TARGET_FLAGS,
    DictionaryFlags,
    FrozenFlags,
    RowFlags,
    TargetFlags,
    experiment_options,
    prompts_of,
)
from pathsum.errors import PathsumError


def circuit(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    contrast: ContrastText = None,
    ablation: Literal["zero", "mean", "contrast"] | None = None,
    edges: Integer | None = None,
    faithfulness: float | None = None,
    keep: str | None = None,
    output: Output = None,
    refine: Flag = False,
    steps: Integer | None = None,
    holdout: float | None = None,
    scheduler: Scheduler = None,
    metric: MetricName = None,
    flags: TargetFlags = TARGET_FLAGS,
    rows: RowFlags = ROW_FLAGS,
    common: Common = COMMON,
) -> None:
    """Find a circuit for a task, and test it on the real model.

    A circuit is a set of edges, each of which is what one head or MLP reads of another. Its
    faithfulness is how much of the target comes back when only those edges keep their own values.

    Parameters
    ----------
    ablation
        What the edges outside the circuit carry. The default is their values on the contrast.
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
    check_not_read(output, prompt, keep)
    prompts, options = prompts_of(prompt, flags), experiment_options(flags, rows, contrast)
    result = common.load(model).circuit(
        prompts,
        ablation=ablation,
        edges=edges,
        faithfulness=faithfulness,
        keep=keep,
        output=output,
        refine=refine,
        steps=steps,
        holdout=holdout,
        client=scheduler,
        metric=metric,
        **options,
    )
    common.show(result)


def neurons(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    contrast: ContrastText = None,
    top: Integer | None = None,
    ablation: Literal["zero", "mean", "contrast"] = "contrast",
    holdout: float | None = None,
    scheduler: Scheduler = None,
    metric: MetricName = None,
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
    prompts, options = prompts_of(prompt, flags), experiment_options(flags, rows, contrast)
    options |= {"metric": metric, "holdout": holdout, "client": scheduler}
    common.show(common.load(model).neurons(prompts, top=top, ablation=ablation, **options))


def patch(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *sites: str,
    contrast: ContrastText = None,
    ablation: Literal["zero", "mean", "contrast", "noise", "set", "add", "remove"] | None = None,
    vector: Path | None = None,
    scale: float | None = None,
    seed: Integer | None = None,
    reverse: Flag = False,
    each: Flag = False,
    keep: str | None = None,
    generate: Integer = 0,
    scheduler: Scheduler = None,
    metric: MetricName = None,
    flags: FrozenFlags = FROZEN_FLAGS,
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
    prompts, options = prompts_of(prompt, flags), experiment_options(flags, rows, contrast)
    given_vector = None if vector is None else _vector(vector)
    loaded = common.load(model)
    result = loaded.patch(
        prompts,
        *sites,
        ablation=ablation,
        vector=given_vector,
        scale=scale,
        seed=seed,
        reverse=reverse,
        each=each,
        keep=keep,
        generate=generate,
        client=scheduler,
        metric=metric,
        dictionary=dictionaries.load(loaded),
        **options,
    )
    common.show(result)


def _vector(file: Path) -> Any:
    import numpy as np

    try:
        # Mapped, so that a wrong and huge file is refused by its shape without being read.
        return np.lib.format.open_memmap(file, "r")
    except (ValueError, SyntaxError, TokenError):  # The last two are for a damaged header.
        raise PathsumError(
            f"{file} is not an array of numbers. Write one with numpy.save."
        ) from None


COMMANDS = (circuit, neurons, patch)
