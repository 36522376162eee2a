"""What has been released stays: names, arguments, flags, JSON keys, and stored files.

After adding to the interface, `python tests/test_public.py` pins the additions. It removes nothing.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pydoc
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import pathsum
from pathsum import cli
from pathsum.many.question import Question

import tiny

RELEASED = Path(__file__).parent / "released"
INTERFACE = RELEASED / "interface.json"
COMMANDS = [
    "explain MODEL PROMPT",
    "explain MODEL PROMPT --answer '4 5'",
    "explain MODEL PROMPT --key L1H0",
    *(
        f"split MODEL PROMPT --by {by}"
        for by in ("head,token", "source,order", "layer,through", "path")
    ),
    "graph MODEL PROMPT --blank 1",
    "graph MODEL FOLDER/prompts.txt",
    "tree MODEL PROMPT --top 2",
    "path MODEL PROMPT L1H0",
    "sum MODEL PROMPT ...",
    "split MODEL PROMPT --by neuron,position --top 2",
    "split MODEL PROMPT --by feature,position --dictionary FOLDER/directions.npy --site R1",
    "unit MODEL PROMPT M0N1 --blank 1",
    "neurons MODEL PROMPT --contrast '3 9 5 11' --top 2",
    "generate MODEL PROMPT",
    "sources MODEL PROMPT --context FOLDER/context.txt --answer '4 5'",
    "swap MODEL PROMPT 2 9",
    "importance MODEL PROMPT",
    "attention MODEL PROMPT L1H0",
    "view MODEL PROMPT -o FOLDER/page.html",
    "circuit MODEL PROMPT",
    "patch MODEL PROMPT",
    "run MODEL FOLDER/prompts.txt",
    "open FOLDER/run.csv",
    *(f"table MODEL {table}" for table in ("ov L0H0", "ov L0H0 --own", "trigram L0H0")),
    *(f"{verb} MODEL" for verb in ("compose", "heads", "info")),
]


def arguments(function):
    """One line each, with the place of a positional one and any default."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {place}" * (parameter.kind < parameter.KEYWORD_ONLY)
        if parameter.name != "self":
            yield f"{parameter.replace(annotation=parameter.empty)}{where}"


def library():
    for name in pathsum.__all__:
        public = getattr(pathsum, name)
        called = inspect.isfunction(public) or name == "LowRank"
        yield name, arguments(public) if called else ()
        for member, value in inspect.getmembers(public) if inspect.isclass(public) else ():
            ours = getattr(getattr(value, "fget", value), "__module__", None) or ""
            if ours.startswith("pathsum") and not member.startswith("_"):
                yield f"{name}.{member}", arguments(value) if callable(value) else ()


def flags():
    for verb in {command.split()[0] for command in COMMANDS}:
        collection = cli.app[verb].assemble_argument_collection(
            default_parameter=cli.app.default_parameter
        )
        yield f"pathsum {verb}", [n for a in collection for n in a.names if n.startswith("-")]


def keys(value, prefix=""):
    for item in value if isinstance(value, list) else ():
        yield from keys(item, prefix)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        yield from keys(item, f"{prefix}{key}.")


def json_keys(model, folder):
    (folder / "prompts.txt").write_text("3 17 5\nwords\n")
    (folder / "context.txt").write_text("6 7")
    np.save(folder / "directions.npy", np.eye(12)[:2])
    pathsum.load(model).run(folder / "prompts.txt", output=folder / "run.csv")
    for command in COMMANDS:
        line = command.replace("PROMPT", "'3 17 5 11'").replace("MODEL", shlex.quote(str(model)))
        words = [word.replace("FOLDER", str(folder)) for word in shlex.split(line)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert cli.run([*words, "--json"]) == 0
        yield f"pathsum {command} --json", keys(json.loads(output.getvalue()))


def interface(model, folder):
    parts = (*library(), *flags(), *json_keys(model, folder))
    return {name: set(lines) for name, lines in parts}


def test_the_interface_is_the_one_that_is_pinned(folder_of, tmp_path):
    pinned = {name: set(lines) for name, lines in json.loads(INTERFACE.read_text()).items()}
    assert interface(folder_of("gpt2"), tmp_path) == pinned
    assert {f"pathsum {verb}" for verb in cli.app if verb[0] != "-"} <= set(pinned)


def test_a_method_refuses_each_shared_option_that_it_does_not_show():
    shared = {field.name for field in dataclasses.fields(Question)}
    for name in ("expand", "expand_answer", "run", "graph", "patch", "circuit", "neurons"):
        method = getattr(toy(), name)
        given = ["a b", "a"] if name == "expand_answer" else ["a b"]
        for option in {*shared, "misspelt"} - set(inspect.signature(method).parameters):
            with pytest.raises(TypeError, match=f"{name}.* unexpected keyword argument '{option}'"):
                method(*given, **{option: None})
        assert "bos: bool = True" in pydoc.render_doc(method)


# The stored files were made from these, with the options below.
PROMPTS = [{"prompt": "a b", "target": "a"}, {"prompt": "= b a", "target": "b"}, {"prompt": "z"}]
OPTIONS = {"by": "head", "sums": ["input@0 > ..."], "top": 2}


def toy():
    head = {"ov": [[0, 1], [1, 0]], "qk": [[1, 0], [0, 2]]}
    embed, unembed = [[1, 0], [0, 1], [1, 1]], [[1, 0, 0], [0, 1, 0]]
    return pathsum.from_matrices(embed, unembed, [[head], [head]], tokens=["a", "b", "="])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["run-{}.csv", "run-{}.parquet", "stopped-{}.csv"])
def test_a_stored_run_opens_whole(tmp_path, prompts_run, name, version):
    """Format 2 holds a fingerprint, so this also fails if the toy's is no longer what it was."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    name, fresh = name.format(version), toy().run(PROMPTS, **OPTIONS)
    prompts_run.clear()
    opened = pathsum.open_run(tmp_path / (f"{name}.partial" if "stopped" in name else name))
    stored = toy().run(PROMPTS, **OPTIONS, output=tmp_path / name)
    # A path's mean over the prompts that listed it is what was stored. A resumed run goes further.
    as_stored = {row.name: row.get("when_listed", row.value) for row in fresh}
    assert {row.name: row.value for row in opened} == pytest.approx(as_stored)
    assert "which overstates it" in opened.notes[0]
    expected = {row.name: row.value for row in (fresh if "stopped" in name else opened)}
    assert {row.name: row.value for row in stored} == pytest.approx(expected)
    assert (stored.prompts, stored.first) == (2, fresh.first)
    assert [skip["line"] for skip in stored.skipped] == [3]
    assert stored["L1H0"].value
    assert opened.skipped == stored.skipped
    assert any("format 1" in note for note in stored.notes) == (version == 1)
    # Format 1 has no fingerprint, so its prompts are run again, only to compare their totals.
    assert len(prompts_run) == (2 if version == 1 else 0) + (2 if "stopped" in name else 0)


PAIRS = [
    {"prompt": "a b", "contrast": "b b", "target": "a"},
    {"prompt": "= b a", "contrast": "= a a", "target": "b", "versus": "a"},
]
PAIRED = {"by": "through,port", "sums": ["input@changed > L0H0:K > ..."], "pairs": True}


@pytest.mark.parametrize("name", ["pairs-2.csv", "pairs-2.parquet"])
def test_a_stored_run_of_pairs_opens_whole(tmp_path, prompts_run, name):
    fresh = toy().run(PAIRS, **PAIRED, metric="logprob")
    prompts_run.clear()
    file = shutil.copy(RELEASED / name, tmp_path)
    for stored in (
        pathsum.open_run(file),
        toy().run(PAIRS, **PAIRED, metric="logprob", output=file),
    ):
        values = ({row.name: row.value for row in result} for result in (stored, fresh))
        assert next(values) == pytest.approx(next(values))
        assert [*stored.ends, stored.rest] == pytest.approx([*fresh.ends, fresh.rest])
        assert (stored.first, stored.contrast, stored.metric) == (fresh.first, "b b", "logprob")
        assert stored["L0H0:K"].value
    assert not prompts_run


UNALIGNED = [{"prompt": "b a b", "target": "a"}, {"prompt": "= b b", "target": "a"}]
BY_POSITION = {"by": "token", "mean_top": 3}


def test_a_stored_run_with_mean_paths_and_narrowed_positions_opens_whole(tmp_path, prompts_run):
    fresh = {row.name: row.value for row in toy().run(UNALIGNED, **BY_POSITION)}
    prompts_run.clear()
    file = shutil.copy(RELEASED / "positions-2.csv", tmp_path)
    for stored in (pathsum.open_run(file), toy().run(UNALIGNED, **BY_POSITION, output=file)):
        assert {row.name: row.value for row in stored} == pytest.approx(fresh)
        assert "input@-2.only" in {row.name for row in stored}
        assert len(stored.mean_paths) == 3
    assert not prompts_run


def test_a_stored_circuit_opens_whole():
    circuit = toy().circuit("a b", target="a", contrast="b b", keep=RELEASED / "circuit-1.json")
    edges = {"L0H0 -> logits", "L1H0 -> logits", "input -> L0H0:V", "input -> L0H0:K"}
    assert {edge.name for edge in circuit.edges} == edges


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = interface(tiny.save("gpt2", Path(scratch)), Path(scratch))
    for name, lines in json.loads(INTERFACE.read_text()).items():
        found[name] = found.get(name, set()) | set(lines)
    entries = (f" {json.dumps(name)}: {json.dumps(sorted(found[name]))}" for name in sorted(found))
    INTERFACE.write_text("{\n" + ",\n".join(entries) + "\n}\n")
