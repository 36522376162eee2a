"""A contrast as it is printed, and its flags."""

import json

import pytest

import tiny
from enumeration import assert_same, merged
from secant_enumeration import both_runs, list_contrast

IDS, CONTRAST = "3 17 5 11", "3 9 5 20"
EXACT = ("--ids", "--dtype", "float64")


def printed(result):
    return " ".join(str(result).split())


def test_explain_marks_the_changes_and_gives_both_runs(tiny_model):
    model, contrast = tiny_model("gpt2"), [3, 9, 20, 11]
    text = printed(model.expand(tiny.IDS, 7, contrast=contrast).explain(3))
    assert "Prompt: 3 [17 5] 11 Contrast: 3 [9 20] 11 " in text
    runs = both_runs(model._loaded.weights, tiny.IDS, contrast)
    own, other = (run.logits[-1].softmax(0).max(0) for run in runs)
    assert f'"{own.indices}" with probability {own.values:.3f} on the prompt' in text
    assert f'"{other.indices}" with {other.values:.3f} on the contrast' in text
    listing = list_contrast(model, tiny.IDS, 7, contrast=contrast)
    assert (
        f"{listing.ends[0]:+.3f} on the prompt and {listing.ends[1]:+.3f} on the contrast" in text
    )
    assert f"difference of {listing.total:+.3f}" in text
    assert "To see why" not in text
    assert "To see why" in printed(model.expand(tiny.IDS, 7).explain(3))


def test_the_largest_long_path_is_told_with_the_measured_attention(tiny_model):
    model = tiny_model("gpt2")
    paths = model.expand(tiny.IDS, 7, contrast=tiny.CONTRAST)
    values = merged(list_contrast(model, tiny.IDS, 7, contrast=tiny.CONTRAST).paths)
    runs = both_runs(model._loaded.weights, tiny.IDS, tiny.CONTRAST)

    def looks(layer, head, to, source):
        own, other = (run.attention[layer].pattern[head, to, source] for run in runs)
        return f'{source}:"{tiny.IDS[source]}" ({own:.2f} | {other:.2f})'

    path = "input@1 > L0H0:Q@1 > L1H1:V@3"
    assert path == max(values, key=lambda name: abs(values[name]))
    assert (
        '1. At position 1 the prompt has "17" where the contrast has "9". '
        '2. That changes where head 0 of layer 0 looks from 1:"17": '
        f"more at {looks(0, 0, 1, 0)} and less at {looks(0, 0, 1, 1)}. "
        f'3. Head 1 of layer 1 moves that from {looks(1, 1, 3, 1)} to 3:"11". '
        f"4. That raises the target by {values[path]:.3f}."
    ) in printed(paths.explain(3))
    path = "input@1 > L0H1:K@2 > L1H0:V@3"
    text = printed(paths.path(path))
    assert f'how strongly head 1 of layer 0, at 2:"5", looks at {looks(0, 1, 2, 1)}.' in text
    effect = "raises" if values[path] > 0 else "lowers"
    assert f"{effect} the target by {abs(values[path]):.3f}" in text


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--contrast", CONTRAST, "--target", "7"], {"contrast": tiny.CONTRAST, "target": 7}),
        (["--contrast", CONTRAST, "--metric", "kl"], {"contrast": tiny.CONTRAST, "metric": "kl"}),
        (
            ["--blank", "1..2", "--target", "7", "--metric", "logprob"],
            {"blank": [1, 2], "target": 7, "metric": "logprob"},
        ),
        (["--blank", "0", "--blank", "-1", "--target", "7"], {"blank": [0, 3], "target": 7}),
    ],
)
def test_the_flags_give_the_paths_of_enumeration(shell, folder_of, tiny_model, flags, options):
    answer = shell.json("explain", folder_of("gpt2"), IDS, *flags, *EXACT)
    listing = list_contrast(tiny_model("gpt2"), tiny.IDS, **options)
    rows, values = {row["name"]: row["value"] for row in answer["rows"]}, merged(listing.paths)
    assert_same(rows, {name: values[name] for name in rows})
    assert answer["ends"] == pytest.approx(listing.ends, abs=1e-9)


@pytest.fixture
def pairs_file(tmp_path):
    file = tmp_path / "pairs.json"
    file.write_text(json.dumps([{"prompt": tiny.IDS, "contrast": tiny.CONTRAST, "target": 7}]))
    return file


def test_a_file_of_pairs_is_contrasted_by_its_rows_or_by_a_blank(
    shell, folder_of, tiny_model, pairs_file
):
    words = "run", folder_of("gpt2"), pairs_file, "--dtype", "float64"
    for flags, options in (
        (["--metric", "prob"], {"contrast": tiny.CONTRAST, "metric": "prob"}),
        (["--blank", "2"], {"blank": [2]}),
    ):
        ends = list_contrast(tiny_model("gpt2"), tiny.IDS, 7, **options).ends
        assert shell.json(*words, *flags)["ends"] == pytest.approx(ends, abs=1e-9)


@pytest.mark.parametrize(
    ("verb", "flags", "named"),
    [
        ("explain", ["--contrast", "3 11", "--at", "1"], ["only one of the prompts", "--at"]),
        ("explain", ["--contrast", CONTRAST, "--blank", "1"], ["--contrast or --blank"]),
        ("explain", ["--metric", "kl"], ["two predictions", "--contrast or --blank"]),
        ("explain", ["--blank", "1", "--metric", "prob", "--raw"], ["--raw"]),
        ("explain", ["--blank", "1", "--metric", "prob", "--key", "L1H0"], ["out --metric"]),
        ("explain", ["--blank", "1", "--metric", "odds"], ["--metric"]),
        ("sum", ["... > L1H0:Q"], ["--contrast"]),
        ("run", ["--metric", "kl", "--no-pairs"], ["--contrast or --blank"]),
        ("run", ["--no-pairs", "--contrast", CONTRAST], ["--no-pairs asks", "--contrast"]),
        ("run", ["--pairs", "--blank", "1"], ["--blank makes", "--pairs and --contrast"]),
    ],
)
def test_a_refusal_names_flags(shell, folder_of, pairs_file, verb, flags, named):
    given = [pairs_file] if verb == "run" else [IDS, "--ids"]
    message = printed(shell.error(verb, folder_of("gpt2"), *given, *flags))
    assert [words for words in named if words not in message] == []
    assert "`" not in message
