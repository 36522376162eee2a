"""Timing side by side, so that a busy machine slows a job and its peer alike."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

HERE = Path(__file__).parent
MARY = "When Mary and John went to the store, John gave a drink to"

_PROSE = (
    "The river rises in the hills and runs for two hundred miles before it reaches the plain. There "
    "it slows, drops its silt, and divides into channels that shift a little with every flood. "
    "Farmers have built their villages on the banks between them, and boats carry rice and salt "
    "from one market to the next. In the dry season the smaller channels close, and children walk "
    "across their beds to school. Nobody who lives there speaks of the river as one thing. "
)


def prompt_ids(model_name: str, length: int) -> list[int]:
    """The README's prompt at 15 tokens, and prose at any other length."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    text = MARY if length == 15 else _PROSE * (length // 80 + 1)
    return [tokenizer.bos_token_id, *tokenizer(text, verbose=False).input_ids][:length]


def reference(model_name: str) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).requires_grad_(
        False
    )


def forward_pass(model: torch.nn.Module, ids: list[int]) -> Callable[[], object]:
    """F: transformers' forward pass to the last logit, with its default attention."""
    batch = torch.tensor([ids])
    return lambda: model(batch, logits_to_keep=1, use_cache=False)


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def ratio(
    job: Callable[[], object], peer: Callable[[], object], rounds: int = 5
) -> tuple[float, float]:
    """The job's median time over the peer's, and the peer's. Rounds alternate, after a warm-up."""
    peer()
    if rounds > 1:
        job()
    ours, theirs = [], []
    for _ in range(rounds):
        theirs += [seconds(peer) for _ in range(1 if rounds > 1 else 7)]
        ours.append(seconds(job))
    return statistics.median(ours) / statistics.median(theirs), statistics.median(theirs)


def process(*command: str | Path) -> tuple[float, float, str]:
    """A whole process's seconds, its peak resident gigabytes, and its output."""
    # A process inherits its parent's peak, so a small go-between starts it.
    line = [sys.executable, HERE / "measure.py", *command]
    done = subprocess.run(
        line, capture_output=True, text=True, env=os.environ | {"TQDM_DISABLE": "1"}
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    elapsed, peak = json.loads(figures)
    return elapsed, peak, output


def pathsum_process(*arguments: str | Path) -> tuple[float, float, str]:
    return process(sys.executable, "-m", "pathsum", *arguments)


def peer_process(version: int | str, script: str, *arguments: str) -> tuple[float, float, str]:
    """A script in `peers`, under that major version of TransformerLens, or under another peer."""
    python = HERE.parent / f".venv-peers{version}" / "bin" / "python"
    return process(python, HERE / "peers" / script, *arguments)


def report(job: str, *figures: str) -> None:
    print(f"{job:<58}", *figures, sep="  ", flush=True)
