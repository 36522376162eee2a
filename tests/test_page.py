"""The page in a real browser, saved and live, against the library's own numbers."""

import base64
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from playwright.sync_api import expect, sync_playwright

import pathsum
from pathsum.answers.view import View
from pathsum.linearised.cases import VIEWS
from pathsum.report.view import page_data

import tiny

ODD = ["</script>", "<img/src=x>", "שלום", "<0xE8>", "\x1b[2J", "$a$"]


def signed(value):
    return f"{value:+z.3f}".replace("-", "\N{MINUS SIGN}")


@pytest.fixture(scope="module")
def browser():
    found = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "The page's tests need Chromium on PATH, or in CHROMIUM."
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def page(browser):
    context = browser.new_context(
        viewport={"width": 1366, "height": 768}, permissions=["clipboard-read", "clipboard-write"]
    )
    page, faults = context.new_page(), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    local = ("file:", "blob:", "data:", "http://127.0.0.1:")
    page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
    yield page
    context.close()
    assert faults == []


def opened(page, result, tmp_path):
    result.save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    return page.locator("#details")


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["gpt2-deep", "gpt_neox", "gemma2", "mixtral"])
def test_the_pages_data_is_the_librarys(tiny_model, name, view):
    paths = tiny_model(name).expand(tiny.IDS, 7, mlp=view)
    data = page_data(View(paths._paths, 12))
    for path in data["paths"][::3]:
        apart = paths.path(path["name"])
        assert path["weight"] == pytest.approx(apart[0].weight)
        assert path["up"].split() == [f'"{token.name}"' for token in apart.up[:6]]
    flow = data["flow"]
    scales = [ribbon["width"] / abs(ribbon["value"]) for ribbon in (*flow["ribbons"], flow["rest"])]
    assert scales == pytest.approx([scales[0]] * 13)
    assert flow["rest"]["value"] == pytest.approx(paths.top(12).rest)
    pattern = paths._run.trace.attention[1].pattern[0, 0]
    stored = torch.tensor(list(base64.b64decode(data["heads"]["L1H0"]["pattern"]))).double()
    torch.testing.assert_close(
        (stored / 255) ** 2, pattern[*torch.tril_indices(4, 4)], atol=0.005, rtol=0
    )


def test_opening_a_family_further_keeps_its_members_disjoint(tiny_model):
    paths = tiny_model("gpt2-deep").expand(tiny.IDS, 7)
    view = View(paths._paths, 3)
    before = view.tree()
    grown = view.open("...")
    assert len(grown["rows"]) > len(before["rows"])
    for family in (
        grown,
        view.open(next(r["name"] for r in grown["rows"][::-1] if r["name"].startswith("...@"))),
    ):
        whole, *members = paths.sum(family["name"], *(row["name"] for row in family["rows"]))
        assert [row["value"] for row in family["rows"]] == pytest.approx(
            [row.value for row in members], abs=1e-9
        )
        assert sum(row.count for row in members) == whole.count


def test_clicking_through_the_saved_page(page, mary, tmp_path):
    details, top = opened(page, mary.view(), tmp_path), mary.top(30)
    expect(page.locator("#sum")).to_contain_text(signed(mary.total))
    expect(page.locator(".ribbon")).to_have_count(30)
    page.locator(".ribbon").first.focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    apart = mary.path(top[1].name)
    for text in (
        signed(top[1].value),
        signed(top[1].parts["bias"]),
        f"{apart[0].weight:.3f}",
        apart.up[0].name,
    ):
        expect(details).to_contain_text(text)
    details.get_by_text("Copy pattern").click()
    expect(details).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == top[1].name

    page.locator("#flow").get_by_text("L9H9", exact=True).click()
    expect(details).to_contain_text(signed(mary.split("head")["L9H9"].value))
    expect(details).to_contain_text(f"{mary.attention('L9H9').query['rows'][0].value:+.3f}")
    expect(details.locator("canvas")).to_have_count(2)
    page.locator("#heat").get_by_label("L3H4:").click()
    expect(details).to_contain_text(signed(mary.split("head")["L3H4"].value))
    page.locator("#tokens button").nth(2).click()
    expect(details).to_contain_text(signed(mary.split("token")[2].value))
    expect(page.locator(".ribbon.chosen")).to_have_count(
        sum(row.nodes[0]["position"] == 2 for row in top)
    )

    family = page.locator("#tree .members > div").first
    family.locator(".toggle").first.click()
    whole, *members = (
        float(t.replace("\N{MINUS SIGN}", "-"))
        for t in family.locator(".value:visible").all_inner_texts()
    )
    assert whole == pytest.approx(mary.tree().tree.rows[0].value, abs=1e-3)
    assert sum(members) == pytest.approx(whole, abs=3e-3)
    with page.expect_download() as download:
        page.get_by_text("Save as SVG").click()
    assert len(ElementTree.parse(download.value.path()).findall(".//{*}path")) == 30


def odd_model():
    head = {"ov": torch.eye(6), "qk": torch.eye(6)}
    return pathsum.from_matrices(torch.eye(6) + 0.1, torch.eye(6), [[head], [head]], tokens=ODD)


def test_odd_tokens_are_text(page, gpt2, tmp_path):
    paths = odd_model().expand(" ".join(ODD))
    opened(page, paths.view(), tmp_path)
    assert page.locator("#tokens button").all_inner_texts() == [*ODD[:4], "\\u001b[2J", "$a$"]
    page.locator("#flow").get_by_text("L1H0", exact=True).first.click()
    assert page.locator("img").count() == 0
    opened(page, paths.split("token"), tmp_path)
    expect(page.locator("table")).to_contain_text("<img/src=x>")
    opened(page, gpt2.expand("a\n 語", bos=False).view(), tmp_path)
    assert page.locator("#tokens button").all_inner_texts() == [
        "a",
        "\\n",
        " <0xE8>",
        "<0xAA>",
        "<0x9E>",
    ]


@pytest.fixture(scope="module")
def address(folder_of):
    command = [
        sys.executable,
        "-m",
        "pathsum",
        "view",
        folder_of("gpt2-deep"),
        "--serve",
        "--dtype",
        "float64",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        yield server.stdout.readline().strip()
        server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate(timeout=30)[1]


def test_clicking_through_live_mode(page, address, tiny_model):
    model, details = tiny_model("gpt2-deep"), page.locator("#details")
    prompt = "3 17 5 11"
    paths = model.expand(prompt, 7, mlp="step")
    page.goto(address)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Target").fill("7")
    page.get_by_label("MLPs").select_option("step")
    page.get_by_role("button", name="Explain").click()
    expect(page.locator("#sum")).to_contain_text(signed(paths.total))

    rows = page.locator("#tree > div > .members > div")
    before = rows.count()
    rows.last.locator(".toggle").click()
    expect(rows).to_have_count(before + 5)
    page.get_by_label("Pattern").fill("... > L2H0")
    page.keyboard.press("Enter")
    expect(details).to_contain_text(signed(float(paths.sum("... > L2H0"))))
    expect(page.locator(".ribbon").first).to_have_attribute(
        "aria-label",
        f"{(best := paths.top(1, matching='... > L2H0')[0]).name}: {signed(best.value)}",
    )
    page.get_by_label("Pattern").fill("L2H0 >")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("column 7")

    page.locator("#tokens button").nth(1).click()
    page.get_by_label("Swap it for").fill("9")
    page.keyboard.press("Enter")
    expect(details).to_contain_text(f"{paths.swap(1, 9).real:+.3f}")
    page.locator("#heat").get_by_label("L1H1:").click()
    expect(details).to_contain_text("That margin")
    details.get_by_text("Zero L1H1").click()
    expect(details).to_contain_text(f"{model.patch(prompt, 'L1H1', target=7)[0].after:+.3f}")


def test_the_server_answers_only_its_own_page(address):
    url, question = urlsplit(address), {"prompt": "1 2", "target": "", "versus": "", "mlp": "carry"}

    def status(path, body=None, **headers):
        connection = http.client.HTTPConnection(url.hostname, url.port)
        connection.request("POST" if body else "GET", path, body, headers)
        with connection.getresponse() as response:
            connection.close()
            return response.status

    assert url.hostname == "127.0.0.1"
    assert [status(f"/?{url.query}"), status(f"/explain?{url.query}", json.dumps(question))] == [
        200,
        200,
    ]
    assert [status("/"), status("/explain?token=guess", json.dumps(question))] == [403, 403]
    assert status(f"/?{url.query}", Host="example.test") == 400
    assert status(f"/explain?{url.query}", "x" * 70_000) == 413
    assert [status(f"/explain?{url.query}", body) for body in ("[", '{"prompt": 1}')] == [400, 400]


def test_the_example_notebook_runs_and_its_views_share_a_page(page, gpt2, tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples" / "tour.ipynb", 4)
    NotebookClient(notebook, timeout=180).execute()
    outputs = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert any("image/png" in output for output in outputs)
    (tmp_path / "notebook.html").write_text(
        '<meta charset="utf-8">' + "".join(o.get("text/html", "") for o in outputs)
    )
    page.goto((tmp_path / "notebook.html").as_uri())
    first, second = (page.frame_locator("iframe").nth(n) for n in range(2))
    first.locator("#tokens button").nth(2).click()
    expect(first.locator("#details")).to_contain_text("all that flows")
    expect(second.locator("#details")).to_contain_text("Choose a ribbon")
    expect(second.locator(".ribbon")).to_have_count(30)
