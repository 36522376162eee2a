"""The command that intervenes on the real model."""

from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

from pathsum.cli.arguments import (
    Flag,
    Integer,
    ModelName,
)
from pathsum.cli.common import COMMON, Common
from pathsum.cli.dictionaries import DICTIONARY_FLAGS, DictionaryFlags
from pathsum.cli.many import (
    ROW_FLAGS,
    Contrast,
    MetricName,
    PromptOrFile,
    RowFlags,
    Scheduler,
    experiment_options,
    prompts_of,
)
from pathsum.cli.options import TARGET_FLAGS, TargetFlags
from pathsum.errors import PathsumError


def patch(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *sites: str,
    contrast: Contrast = None,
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
        mlp=flags.mlp,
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


COMMANDS = (patch,)
