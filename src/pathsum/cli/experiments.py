"""The commands that experiment on the real model: circuits of edges or neurons, and patches."""

from typing import Literal

from pathsum.cli.arguments import (
    Flag,
    HoldoutBy,
    Integer,
    Judge,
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
    PAIR_FLAGS,
    PATCH_FLAGS,
    ROW_FLAGS,
    DictionaryFlags,
    PairFlags,
    PatchFlags,
    RowFlags,
    prompts_of,
)


def circuit(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    ablation: Literal["zero", "mean", "position_mean", "contrast"] | None = None,
    edges: Integer | None = None,
    faithfulness: float | None = None,
    keep: str | None = None,
    signed: Flag = False,
    output: Output = None,
    refine: Flag = False,
    steps: Integer | None = None,
    holdout: float | None = None,
    holdout_by: HoldoutBy = None,
    judge: Judge = None,
    scheduler: Scheduler = None,
    metric: MetricName = None,
    flags: PairFlags = PAIR_FLAGS,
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
    signed
        With --keep and --edges: take the highest scores, as MIB does, and not the largest in size.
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
    check_not_read(output, prompt, keep, str(judge) if judge else None)
    prompts, options = prompts_of(prompt, flags), flags.options | rows.options
    result = common.load(model).circuit(
        prompts,
        ablation=ablation,
        edges=edges,
        faithfulness=faithfulness,
        keep=keep,
        signed=signed,
        output=output,
        refine=refine,
        steps=steps,
        holdout=holdout,
        holdout_by=holdout_by,
        judge=judge,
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
    top: Integer | None = None,
    ablation: Literal["zero", "mean", "position_mean", "contrast"] = "contrast",
    keep: str | None = None,
    output: Output = None,
    holdout: float | None = None,
    holdout_by: HoldoutBy = None,
    judge: Judge = None,
    scheduler: Scheduler = None,
    metric: MetricName = None,
    flags: PairFlags = PAIR_FLAGS,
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
    keep
        Test these neurons instead of finding some: a file from --output, or "M10N2326, M9N860".
    output
        A .json file for the neurons.
    holdout
        The share of the prompts that is kept for testing. With 24 or more, the default is a third.
    """
    prompts, options = prompts_of(prompt, flags), flags.options | rows.options
    options |= {"metric": metric, "holdout": holdout, "client": scheduler}
    options |= {"holdout_by": holdout_by, "judge": judge, "keep": keep, "output": output}
    common.show(common.load(model).neurons(prompts, top=top, ablation=ablation, **options))


def patch(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *sites: str,
    reverse: Flag = False,
    each: Flag = False,
    keep: str | None = None,
    generate: Integer = 0,
    layer: Integer | None = None,
    scheduler: Scheduler = None,
    metric: MetricName = None,
    flags: PatchFlags = PATCH_FLAGS,
    rows: RowFlags = ROW_FLAGS,
    dictionaries: DictionaryFlags = DICTIONARY_FLAGS,
    common: Common = COMMON,
) -> None:
    """Remove or replace parts of the real model, and measure what happens.

    The measured change is the real model's, where later layers may make up for the loss. Beside it are
    two changes that are exact sums of paths. Frozen counts every path, with attention patterns, norm
    divisors and MLP gates held, so it misses any change in where a head looks. Direct counts only what
    goes straight to the logit.

    Parameters
    ----------
    sites
        What to change, one experiment each: a head's output (L9H9@-1) or query (L9H9:Q), the stream
        entering a layer (R5@7), attention's whole output (A5), a neuron (M10N2326), a feature (L8F12),
        attention to a token ("head@-1 ignores @2"), an edge ("L8H6 -> L9H9:Q") or a path
        ("input@2 > L9H9@14"). Here input is the embeddings, without the biases that it has in sum.
        With no site, every head is tried.
    reverse
        Run the contrast instead, and take the replacements from the prompt.
    each
        Try each head, neuron or edge of a site on its own. After `@*`, try each position too.
    generate
        Also continue the prompt by this many tokens, with and without each site.
    layer
        Read the target from the residual stream that enters this layer (the logit lens).
    keep
        A circuit, as a file or written out: replace every edge outside it.
    """
    prompts, options = prompts_of(prompt, flags), flags.options | rows.options
    loaded = common.load(model)
    result = loaded.patch(
        prompts,
        *sites,
        reverse=reverse,
        each=each,
        keep=keep,
        generate=generate,
        layer=layer,
        client=scheduler,
        metric=metric,
        dictionary=dictionaries.load(loaded),
        **options,
    )
    common.show(result)


COMMANDS = (circuit, neurons, patch)
