"""faithfulness (and KL) on prompts held out, beside edge attribution patching and EAP-IG"""

import tempfile
from pathlib import Path

import torch

import pathsum
from pathsum.asking.cases import case_of
from pathsum.circuits.circuit_file import read_circuit
from pathsum.circuits.experiment import Experiment
from pathsum.circuits.scores import estimated_scores
from pathsum.circuits.search import Wanted, ladder, trials
from pathsum.edits.graph import Graph, grown
from pathsum.edits.replacements import Ablation, FromContrast
from pathsum.linear.run import freeze
from pathsum.many.batches import batches
from pathsum.many.question import Question

import tasks
from harness import report, seconds

SIZES = {"gpt2": (100, 400), "pythia-70m": (50, 200)}
CHOOSING, JUDGING = 48, 48
# Where the gradient is taken, from the prompt (0) to the contrast (1).
PEERS = {"EAP": (0.0,), "EAP-IG": (0.0, 0.2, 0.4, 0.6, 0.8)}


def experiments(model: pathsum.Model, rows: list[tasks.Row]) -> tuple[Experiment, Experiment]:
    loaded = model._loaded
    cases = [case_of(loaded, Question(**row, line=line)) for line, row in enumerate(rows)]
    whole = Experiment(loaded, Graph(loaded.weights), cases, Ablation("contrast"))
    return whole.part(range(CHOOSING)), whole.part(range(CHOOSING, len(rows)))


def peer_scores(choosing: Experiment, steps: tuple[float, ...]) -> torch.Tensor:
    model, total = choosing.model, torch.zeros(choosing.graph.edges.shape)
    for cases in batches(choosing.cases, 256):
        run = freeze(model, cases)
        for _, into, scores in estimated_scores(run, choosing.graph, FromContrast(run.real), steps):
            total[into, : scores.shape[-1]] += scores.sum((0, 1))
    return total


def compare(name: str, task: str) -> None:
    model, sizes = pathsum.load(name), SIZES[name]
    rows = tasks.rows(task, CHOOSING + JUDGING, model._loaded.vocabulary.encode)
    choosing, judging = experiments(model, rows)
    scores = {}
    ours = seconds(lambda: scores.update(pathsum=choosing.scores(choosing.edges_by_position).total))
    for peer, steps in PEERS.items():
        theirs = seconds(lambda p=peer, s=steps: scores.update({p: peer_scores(choosing, s)}))
    circuits = {}
    for size in sizes:
        circuits["pathsum", size] = ladder(choosing, scores["pathsum"], Wanted(size=size))[0][
            0
        ].keep
        circuits |= {
            (peer, size): grown(choosing.graph, scores[peer].abs(), size) for peer in PEERS
        }
    judged = dict(zip(circuits, trials(judging, list(circuits.values())), strict=True))
    report(f"{name}, {task}", f"scored in {ours / theirs:.2f} of EAP-IG's time")
    for size in sizes:
        report(f"  {size} edges", *(f"{m} {shown(judged[m, size])}" for m in scores))


def refined(name: str, task: str, size: int) -> None:
    model = pathsum.load(name)
    rows = tasks.rows(task, CHOOSING + JUDGING, model._loaded.vocabulary.encode)
    _, judging = experiments(model, rows)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "circuit.json"
        options = {"edges": size, "refine": True, "holdout": 0, "output": file}
        elapsed = seconds(lambda: model.circuit(rows[:CHOOSING], **options))
        keep = read_circuit(file, model._loaded.weights, judging.graph)
    report(
        f"{name}, {task}, {size} edges refined", shown(*trials(judging, [keep])), f"{elapsed:.0f} s"
    )


def shown(trial) -> str:
    return f"{trial.faithfulness:.2f} ({trial.kept.divergences.mean():.2f})"


def main() -> None:
    refined("gpt2", "indirect object, third name", 400)
    for name in SIZES:
        for task in tasks.TASKS:
            compare(name, task)
