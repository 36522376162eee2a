"""Runs each page's python and console blocks in order, and compares what they print."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^```(python|console)\n(.*?)^```\n(?:```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE
)
NUMBER = re.compile(r"[-+]?\d+\.\d+|-?\de[-+]\d\d")
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]


def same(shown, printed):
    """The words must agree, and each number to within its last digit or so."""
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", printed).split():
        return False
    pairs = zip(NUMBER.findall(shown), NUMBER.findall(printed), strict=True)
    return all(
        abs(float(a) - float(b)) < 2.5 * 10.0 ** -len(a.partition(".")[2] or "000")
        for a, b in pairs
    )


def assert_shown(shown, printed):
    """A page may leave lines out, but those that it shows must be printed, in order."""
    lines = iter(printed.splitlines())
    for line in shown.splitlines():
        if line.strip(" -."):
            assert any(same(line, other) for other in lines), f"{line!r} is not in:\n{printed}"


def anchors(page):
    """What a link may have after its #: each heading, less its punctuation."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_print_what_the_page_shows(page, shell, capsys, gpt2, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    for kind, code, shown in BLOCK.findall(page.read_text("utf-8")):
        if kind == "python":
            capsys.readouterr()
            exec(code, names)
            assert_shown(shown, capsys.readouterr().out)
            continue
        for example in re.split(r"^\$ pathsum ", code, flags=re.MULTILINE)[1:]:
            command, _, shown = example.replace("\\\n", "").partition("\n")
            assert_shown(shown, shell.text(*shlex.split(command)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in LINK.findall(page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor in anchors(target)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\) \|", README.read_text("utf-8"), re.MULTILINE)
    assert sorted(ROOT / file for file in listed) == PAGES[1:]


def test_a_wrong_figure_would_be_noticed():
    assert same("+1.381  a", "+1.382 a")
    assert not same("+1.381  a", "+1.391 a")
    assert not same("+1.381  a", "+1.381 b")
