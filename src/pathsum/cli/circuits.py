"""The commands that find a circuit: of edges, or of neurons."""

from typing import Literal

from pathsum.cli.arguments import Flag, Integer, ModelName, Output
from pathsum.cli.common import COMMON, Common
from pathsum.cli.many import (
    ROW_FLAGS,
    Contrast,
    MetricName,
    PromptOrFile,
    RowFlags,
    Scheduler,
    check_not_read,
    experiment_options,
    prompts_of,
)
from pathsum.cli.options import TARGET_FLAGS, TargetFlags
from pathsum.errors import PathsumError


def circuit(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    contrast: Contrast = None,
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
    contrast: Contrast = None,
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
    if flags.mlp != TARGET_FLAGS.mlp:
        raise PathsumError(
            f"--mlp is {flags.mlp}, but neurons are always ranked by all paths through them. Leave "
            "it out."
        )
    prompts, options = prompts_of(prompt, flags), experiment_options(flags, rows, contrast)
    options |= {"metric": metric, "holdout": holdout, "client": scheduler}
    common.show(common.load(model).neurons(prompts, top=top, ablation=ablation, **options))


COMMANDS = (circuit, neurons)
