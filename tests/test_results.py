"""Results are typed, and errors speak the language of whoever called."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import pathsum
from pathsum import PathsumError, Result, Row

import tiny

PROGRAM = """
import pathsum

model = pathsum.load("gpt2")
model.patch("a b", "L0H0", bos="no")
model.circuit("a b", mlp="step")
reveal_type(model.run("a.csv", at=2).mlp)
paths = model.expand("a b")
reveal_type(paths.top().proven)
reveal_type(paths.explain()[0].parts)
reveal_type(paths.sum("...")[0].count)
paths.tree().proven
paths.top()[0].share
"""


def test_a_type_checker_knows_each_results_facts(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Reading torch's types would take most of a minute, and none of these facts needs them.
    only_ours = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *only_ours, "program.py"]
    source = {"MYPYPATH": str(Path(pathsum.__file__).parents[1])}
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | source
    )
    said = done.stdout.replace("builtins.", "")
    for kind in ("bool", "dict[str, float]", "int", "str"):
        assert f'Revealed type is "{kind}"' in said
    assert '"Tree" has no attribute "proven"' in said
    assert '"PathRow" has no attribute "share"' in said
    assert 'Argument "bos" has incompatible type "str"' in said
    assert 'Unexpected keyword argument "mlp"' in said
    assert "Found 4 errors" in said


def rows_in(value):
    if isinstance(value, Row):
        yield value
    if isinstance(value, Result):
        value = {key: getattr(value, key) for key in value.to_dict()}
    if isinstance(value, Row | dict):
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from rows_in(item)


def test_every_detail_of_a_row_is_declared_by_its_class(tiny_model):
    model = tiny_model("gpt2")
    paths = model.expand(tiny.IDS)
    results = [
        *(paths.split(keys) for keys in ("head,token", "source,order", "layer,through", "path")),
        *(paths.explain(), paths.tree(), paths.path("L1H0"), paths.sum("..."), paths.swap(1, 9)),
        *(paths.importance(), paths.attention("L1H0"), model.run([tiny.IDS], top=1)),
        *(model.patch(tiny.IDS), model.circuit(tiny.IDS), model.compose(), model.heads()),
        *(model.table(kind, "L0H0") for kind in ("ov", "trigram")),
        model.info(),
    ]
    for result in results:
        assert len(result)
        for row in rows_in(result):
            kinds = type(row).__mro__
            declared = {key for kind in kinds for key in getattr(kind, "__annotations__", ())}
            assert set(row) <= {"name", *row._lazy, *declared}


@pytest.mark.parametrize(
    ("ask", "words", "python", "flag"),
    [
        (
            lambda m: m.expand(tiny.IDS, "M1N1", layer=1),
            ["explain", "--target", "M1N1", "--layer", "1"],
            "raw=True",
            "--raw",
        ),
        (lambda m: m.expand("3 17", chat=True), ["explain", "--chat"], "chat=True", "--chat"),
        (
            lambda m: m.patch("3 17", "L0H0", ablation="contrast"),
            ["patch", "L0H0", "--ablation", "contrast"],
            "contrast=",
            "--contrast",
        ),
    ],
)
def test_an_error_names_keywords_in_python_and_flags_in_a_terminal(
    tiny_model, folder_of, shell, ask, words, python, flag
):
    with pytest.raises(PathsumError, match=python) as error:
        ask(tiny_model("gpt2"))
    assert "--" not in str(error.value)
    printed = shell.error(words[0], folder_of("gpt2"), "3 17 5 11", *words[1:])
    assert flag in printed
    assert python not in printed
