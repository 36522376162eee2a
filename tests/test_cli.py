import io
import os
import signal
import subprocess
import sys

import pytest
from test_splits import expected_split

import pathsum

import tiny
from enumeration import assert_same, every_path, merged

IDS = "3 17 5 11"


def by_start(paths):
    chosen = [path for path in paths if [name for name, _ in path.nodes[1:]] == ["L0H0", "L1H1"]]
    return expected_split(chosen, ("token",), "carry")


def by_ending(paths):
    return {"... > L1H0": sum(path.value for path in paths if path.nodes[-1][0] == "L1H0")}


def split_by(*keys, view="carry"):
    return lambda paths: expected_split(paths, keys, view)


# The verb and its flags, the same question in Python, and its rows from the list of every path.
QUESTIONS = [
    ("explain", [], {}, merged),
    ("explain", ["--top", "3", "--prove", "--matching", "... > L1H0"], {}, merged),
    ("split", ["--by", "head,token", "--top", "5"], {}, split_by("head", "token")),
    (
        "split",
        ["--by", "path", "--mlp", "source"],
        {"mlp": "source"},
        split_by("path", view="source"),
    ),
    ("tree", ["--top", "200", "--at", "-3"], {"at": -3}, merged),
    ("path", ["L0H0 > L1H1", "--raw"], {"raw": True}, by_start),
    (
        "sum",
        ["... > L1H0", "--target", "4", "--target", "5", "--versus", "6"],
        {"target": [4, 5], "versus": 6},
        by_ending,
    ),
    ("swap", ["-2", "9"], {}, split_by("head")),
]


@pytest.mark.parametrize(("verb", "more", "options", "rows_of"), QUESTIONS)
def test_json_is_one_object_whose_rows_are_those_of_enumeration(
    shell, folder_of, tiny_model, verb, more, options, rows_of
):
    answer = shell.json(verb, folder_of("gpt2"), IDS, *more, "--ids", "--dtype", "float64")
    assert answer["schema"] == 1
    assert answer["tokens"] == IDS.split()
    paths = every_path(tiny_model("gpt2").expand(tiny.IDS, **options), options.get("mlp", "carry"))
    rows, expected = {row["name"]: row["value"] for row in answer["rows"]}, rows_of(paths)
    assert_same(rows, {name: expected[name] for name in rows})
    all_paths = sum(path.value for path in paths)
    assert answer["rest"] == pytest.approx(all_paths - sum(rows.values()), abs=1e-9)
    assert answer["total"] == pytest.approx(all_paths + answer["constant"], abs=1e-9)
    assert abs(answer["error"]) < 1e-9
    text = shell.text(verb, folder_of("gpt2"), IDS, *more, "--ids")
    assert f"{answer['total']:+.3f}" in text
    assert "exact" in text


def test_explain_fits_on_one_screen(shell, mary):
    prompt = "".join(mary.tokens[1:])
    text = shell.text("explain gpt2 --target ' Mary' --versus ' John'", prompt)
    assert len(text.splitlines()) <= 40
    assert max(map(len, text.splitlines())) <= 100
    for part in (
        '2:" Mary"',
        "probability 0.677",
        "1.35e20",
        "rest",
        "constant",
        "error",
        "held fixed",
    ):
        assert part in text


def test_tokens_stay_text_in_a_terminal(shell, gpt2, monkeypatch):
    prompt = "a\n[red]\x1b[2J\u202e</script>=1+1 語"
    for terminal in ("0", "1"):
        monkeypatch.setenv("TTY_COMPATIBLE", terminal)
        text = shell.text("split gpt2 --by token", prompt)
        assert "\x1b[2J" not in text
        assert "\u202e" not in text
        for shown in ('"\\n"', '"\\u001b"', '"["', "<0xE8>"):
            assert shown in text
    assert "\x1b" not in shell.error("explain gpt2 a --matching", "\x1b[2J")
    names = ["[red]", "[/red]", ":smile:"]
    model = pathsum.from_matrices([[1], [2], [3]], [[1, 0, 0]], tokens=names)
    assert all(name in str(model.expand(" ".join(names)).split("token")) for name in names)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_can_come_from_standard_input(shell, gpt2, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("a\r\nb\r\n".encode(encoding))))
    assert shell.json("split gpt2 - --no-bos")["tokens"] == ["a", "\n", "b"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["expain"], "explain"),
        (["explain", "MODEL"], "PROMPT"),
        (["explain", "MODEL", ""], "empty"),
        (["explain", "MODEL", "words"], "no tokenizer"),
        (["explain", "MODEL", IDS, "--top", "many"], "--top"),
        (["explain", "MODEL", IDS, "--top", "-1"], "from 1 to"),
        (["explain", "MODEL", IDS, "--mlp", "all"], "carry"),
        (["explain", "MODEL", IDS, "--tpo", "1"], "--tpo"),
        (["sum", "MODEL", IDS], "no pattern"),
        (["sum", "nowhere", IDS, "input >"], "column 8"),
        (["run", "MODEL", "a.txt", "--ids"], "one prompt"),
        (["info", "MODEL", "--length", "33"], "from 1 to 32"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(shell, folder_of, words, message):
    assert message in shell.error(
        *(folder_of("gpt2") if word == "MODEL" else word for word in words)
    )


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "arguments",
    [["-c", "import pathsum"], ["-m", "pathsum", "--help"], ["-m", "pathsum", "sum", "-h"]],
)
def test_help_and_a_bare_import_leave_torch_alone(arguments):
    imported = python("-X", "importtime", *arguments, check=True).stderr
    assert "pathsum" in imported
    assert "torch" not in imported


def test_a_command_imports_no_oracle(folder_of):
    done = python(
        "-X", "importtime", "-m", "pathsum", "explain", folder_of("gpt2"), IDS, check=True
    )
    assert "torch" in done.stderr
    assert "transformers" not in done.stderr.replace("torch.nn.modules.transformer", "")


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_long_work_shows_progress_and_stops_cleanly(gpt2):
    command = [sys.executable, "-m", "pathsum", "explain", "gpt2", "a " * 80, "--prove"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.read(16).strip()
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (130, b"")
    assert b"Traceback" not in err
