"""The page in a real browser, saved and live, against the library's own numbers.

They run in Chromium, or in the Firefox that FIREFOX names.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from playwright.sync_api import expect, sync_playwright

import pathsum

import tiny

FIREFOX = os.environ.get("FIREFOX")
ODD = ["</script>", "<img/src=x>", "שלום", "<0xE8>", "\x1b[2J", "$a$"]
# Each request waits for its gate, so that a test decides the order of the answers.
HOLD_REQUESTS = """() => {
  const real = fetch;
  window.held = [];
  window.fetch = (url, options) =>
    new Promise((gate) => held.push({ gate, signal: options.signal })).then(() => real(url, options));
}"""
SMALLEST_LABEL = """(labels) => Math.min(
  ...labels.map((one) => parseFloat(getComputedStyle(one).fontSize) * one.getScreenCTM().a))"""
SUMS = "(all) => all.map((one) => ['.value', 'code'].map((part) => one.querySelector(part).textContent))"

expect.set_options(timeout=20_000)


def signed(value):
    return f"{value:+z.3f}".replace("-", "\N{MINUS SIGN}")


def unsigned(text):
    return float(text.replace("\N{MINUS SIGN}", "-"))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    names = ("chromium", "chromium-browser", "google-chrome")
    found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if not found and not FIREFOX:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "The page's tests need Chromium on PATH, or in CHROMIUM."
        )
    with sync_playwright() as playwright:
        if FIREFOX:
            folder = tmp_path_factory.mktemp("downloads")
            saving = {"browser.download.folderList": 2, "browser.download.dir": str(folder)}
            firefox = playwright.firefox.launch(
                channel="moz-firefox", executable_path=FIREFOX, firefox_user_prefs=saving
            )
            firefox.downloads = folder
            yield firefox
        else:
            yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1366, "height": 768})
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


def show(page, tab):
    page.get_by_role("tab", name=tab).click()


def saved(page, name):
    button = page.get_by_role("button", name=name)
    if not FIREFOX:
        with page.expect_download() as download:
            button.click()
        return Path(download.value.path()).read_text("utf-8")
    # Firefox tells its driver nothing of a download, so its folder is watched.
    button.click()
    for _ in range(200):
        page.wait_for_timeout(100)
        files = list(page.context.browser.downloads.iterdir())
        if len(files) == 1 and (text := files[0].read_text("utf-8")).endswith(
            ("</svg>", "</html>")
        ):
            files[0].unlink()
            return text
    return pytest.fail("Nothing was downloaded.")


def saved_picture(page):
    picture = ElementTree.fromstring(saved(page, "Save as SVG"))
    words = " ".join("".join(text.itertext()) for text in picture.findall(".//{*}text"))
    return picture, " ".join(words.split())


@pytest.fixture(scope="module")
def mary_page(mary):
    return mary.view()


def test_clicking_through_the_saved_page(page, mary, mary_page, tmp_path):
    details, top = opened(page, mary_page, tmp_path), mary.top(30)
    expect(page).to_have_title(re.compile("John gave a drink to.*gpt2"))
    expect(page.locator("#sum")).to_contain_text(f'read at 14:" to", is {signed(mary.total)}')
    expect(page.locator("#held")).to_contain_text("Paths list only heads")
    show(page, "Paths")
    expect(page.locator(".ribbon")).to_have_count(30)
    expect(page.locator("#flow .frame")).to_contain_text("the sum of the paths not drawn")
    page.locator(".ribbon").first.focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    apart = mary.path(top[1].name)
    for text in (signed(top[1].value), signed(top[1].parts["bias"]), f"{apart[0].weight:.3f}"):
        expect(details).to_contain_text(text)
    if not FIREFOX:  # which cannot be given the clipboard
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        details.get_by_text("Copy pattern").click()
        expect(details).to_contain_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == top[1].name

    against = next(row for row in top if row.value < 0)
    page.locator("#listed").get_by_text(against.name, exact=True).click()
    pushed = f'It pushes down most: "{mary.path(against.name).down[0].name}"'
    expect(details.get_by_text("It pushes").first).to_contain_text(pushed)
    page.locator("#flow").get_by_text("L9H9", exact=True).click()
    expect(details).to_contain_text(signed(mary.split("head")["L9H9"].value))
    expect(details).to_contain_text(f"{mary.attention('L9H9').query['rows'][0].value:+.3f}")
    page.locator("#tokens button").nth(2).click()
    expect(details).to_contain_text(signed(mary.split("token")[2].value))
    from_mary = sum(row.nodes[0]["position"] == 2 for row in top)
    expect(page.locator(".ribbon.chosen")).to_have_count(from_mary)
    page.locator("#tokens button").first.click()
    expect(details).to_contain_text("Idle heads look at position 0")

    show(page, "Families")
    family = page.locator("#tree .members > div").first
    family.locator(".link").first.click()
    whole, *members = map(unsigned, family.locator(".value").all_inner_texts())
    assert whole == pytest.approx(mary.tree().tree.rows[0].value, abs=1e-3)
    assert sum(members) == pytest.approx(whole, abs=3e-3)


def test_the_graph_comes_first_and_a_node_says_what_it_read_and_changed(page, gpt2, tmp_path):
    prompt = " cat lamp river seven blue fork cat lamp river"
    paths = gpt2.expand(prompt, " seven", " blue", contrast=prompt.replace("river", "stone", 1))
    details = opened(page, paths.view(3), tmp_path)
    expect(page.locator("#tokens button").nth(3)).to_have_text("river → stone")
    grouped, plain = paths.graph(groups="auto"), paths.graph()
    expect(page.locator(".node")).to_have_count(len(grouped))
    expect(page.locator("#graph .caption")).to_contain_text(f"{plain.share:.0%}")
    group = next(row for row in grouped if row.group)
    page.locator(".node").filter(has_text=group.members[0].name.split("@")[0]).first.click()
    details.get_by_role("button", name=group.members[0].name).first.click()
    expect(details.locator("h2").first).to_contain_text(signed(group.members[0].value))

    page.get_by_label("Group alike heads").uncheck()
    expect(page.locator(".node")).to_have_count(len(plain))
    page.get_by_label(f"L4H11@4: {signed(plain['L4H11@4'].value)}", exact=True).click()
    sentence = details.locator(".sentence").first
    expect(sentence).to_contain_text('3:" river"')
    expect(sentence).to_contain_text("the key of L")
    edge = next(edge for edge in plain.edges if edge.sender == "L4H11@4")
    details.get_by_role("button", name=edge.receiver).click()
    expect(details.locator("h2").first).to_contain_text(signed(edge.value))
    expect(page.locator(".edge.chosen")).to_have_count(1)
    words = saved_picture(page)[1]
    for text in (f"Highlighted: {edge.name}", "into the key", "Contrast: cat lamp stone"):
        assert text in words


def test_attention_maps_name_their_tokens_and_report_their_own_values(
    page, mary, mary_page, tmp_path
):
    details = opened(page, mary_page, tmp_path)
    show(page, "Last writers")
    page.locator("#heat").get_by_label("L9H9:").click()
    expect(page.locator("#more")).to_be_visible()
    for axis in ("along", "across"):
        expect(details.locator(f".{axis} > *").nth(2)).to_have_text("2 Mary")
    weight = float(mary.activation("L9H9:A")[14, 2])
    output = mary._run.trace.attention(9).weights.output_by_head(torch.float32)[9]
    size = float((mary.activation("L9H9:V")[2] @ output).norm())
    for name, value in (("Attention", weight), ("Value-weighted", weight * size)):
        details.get_by_role("button", name=name).click()
        canvas = details.locator("canvas")
        cell = canvas.bounding_box()["width"] / 15
        canvas.hover(position={"x": 2.5 * cell, "y": 14.5 * cell})
        expect(details.locator(".readout")).to_contain_text('14:" to" reads 2:" Mary"')
        shown = float(details.locator(".readout").inner_text().split()[-1])
        assert shown == pytest.approx(value, rel=0.02)
    page.keyboard.press("Escape")
    expect(page.locator("#more")).to_be_hidden()


@pytest.mark.parametrize("width", [1366, 700])
def test_a_click_on_the_heat_map_leaves_it_in_sight(page, mary, mary_page, tmp_path, width):
    page.set_viewport_size({"width": width, "height": 768})
    details = opened(page, mary_page, tmp_path)
    show(page, "Last writers")
    largest = max(abs(row.value) for row in mary.split("head") if row.name != "input")
    expect(page.locator("#scale")).to_contain_text(signed(largest))
    cell = page.locator("#heat").get_by_label("L11H10:")
    cell.click()
    expect(details.locator("h2").first).to_be_in_viewport()
    box = cell.bounding_box()
    middle = [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2]
    assert page.evaluate("(at) => document.elementFromPoint(...at).title", middle).startswith(
        "L11H10"
    )


@pytest.mark.parametrize(
    ("view", "other"), [("carry", {}), ("source", {}), ("step", {"contrast": tiny.CONTRAST})]
)
def test_the_number_beside_a_pattern_is_its_value(page, tiny_model, tmp_path, view, other):
    paths = tiny_model("gpt2-deep").expand(tiny.IDS, 7, mlp=view, **other)
    opened(page, paths.view(6, groups={"ends": "L0H0@3, L2H0@3"}), tmp_path)
    pairs = page.evaluate(
        """() => [...document.querySelectorAll(
          "#tokens button, .ribbon, .stop, .node, .edge, #heat button, #tree .link")
        ].flatMap((item) => {
          item.dispatchEvent(new MouseEvent("click"));
          if (item.matches(".node, .edge") && !document.querySelector(".pattern-sum")) throw item;
          return [...document.querySelectorAll(".pattern-sum")].map((sum) =>
            [sum.querySelector("code").textContent, sum.querySelector(".value").textContent]);
        })"""
    )
    assert len(dict(pairs)) > 25
    assert "... > (L0H0|L2H0)@3 > ..." in dict(pairs)
    for pattern, value in set(map(tuple, pairs)):
        assert unsigned(value) == pytest.approx(float(paths.sum(pattern)), abs=6e-4), pattern


def test_an_answers_own_tokens_are_set_apart_and_start_paths(page, tiny_model, tmp_path):
    paths = tiny_model("gpt2").expand(tiny.IDS, "4 5", "6 7")
    details = opened(page, paths.view(6), tmp_path)
    expect(page.locator("#sum")).to_contain_text(
        """read at 3:"11" and at the answers' own tokens"""
    )
    expect(page.locator("#tokens .answer")).to_have_text(["4", "6"])
    expect(page.locator("#tokens .read")).to_have_text(["11", "4", "6"])
    page.locator("#tokens button").last.click()
    expect(details.locator("h2").first).to_contain_text(signed(float(paths.sum("input@5 > ..."))))
    expect(details).to_contain_text("It is a token of the versus")
    assert '4:"4" of the target, 5:"6" of the versus' in saved_picture(page)[1]


def test_the_page_and_the_figure_draw_the_same_ribbons(page, tiny_model, tmp_path):
    result = tiny_model("gpt2-deep").expand(tiny.IDS, 7, contrast=tiny.CONTRAST).view(8)
    opened(page, result, tmp_path)
    axes = result.figure().axes[0]
    assert page.locator("#flow .frame text").all_text_contents() == [
        t.get_text() for t in axes.texts
    ]
    curves = [one.get_attribute("d") for one in page.locator(".ribbon path").all()]
    painted = [each.get_path() for each in axes.patches if type(each).__name__ == "PathPatch"][-8:]
    for curve, path in zip(curves, painted, strict=True):
        assert list(map(float, re.findall(r"[\d.]+", curve))) == path.vertices.flatten().tolist()


def test_a_crowded_picture_stays_readable_and_clickable(page, tiny_model, tmp_path):
    ids = [(7 * n) % 23 for n in range(tiny_model("gpt2-deep")._loaded.weights.context)]
    paths = tiny_model("gpt2-deep").expand(ids, 7, mlp="step")
    page.set_viewport_size({"width": 700, "height": 768})
    details = opened(page, paths.view(200), tmp_path)
    largest = max(paths.split("token"), key=lambda row: abs(row.value))
    expect(page.locator("#ranked button").first).to_contain_text(signed(largest.value))
    show(page, "Paths")
    labels = page.locator("#flow .frame text")
    assert labels.evaluate_all(SMALLEST_LABEL) > 8.9
    expect(page.locator("#flow .cue")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
    page.get_by_label("Zoom in").click()
    assert labels.evaluate_all(SMALLEST_LABEL) > 11

    opened(page, paths.view(1), tmp_path)
    show(page, "Paths")
    x, y = page.locator(".ribbon path").evaluate(
        """(ribbon) => {
          ribbon.setAttribute("stroke-width", 1);
          const { x, y } = ribbon.getPointAtLength(9).matrixTransform(ribbon.getScreenCTM());
          return [x, y];
        }"""
    )
    page.mouse.click(x, y + 4)
    expect(details).to_contain_text(paths.top(1)[0].name)


def test_a_saved_picture_stands_alone(page, tiny_model, tmp_path):
    paths = tiny_model("gpt2-deep").expand(tiny.IDS, 7, 2, contrast=tiny.CONTRAST)
    result = paths.view(8)
    opened(page, result, tmp_path)
    show(page, "Paths")
    page.locator("#listed .link").first.click()
    picture, words = saved_picture(page)
    assert words.startswith(f"Model: {Path(result.model).name} ")
    for text in (
        "Prompt: 3 17 5 11 Contrast: 3 9 5 20",
        'The logit of "7" minus the logit of "2"',
        f"Highlighted: {result[0].name}",
        "for: raises the difference",
    ):
        assert text in words
    ribbons = [group for group in picture.findall(".//{*}g") if "ribbon" in group.get("class", "")]
    assert [float(ribbon.get("opacity")) == 1 for ribbon in ribbons] == [True] + [False] * 7
    assert "var(" not in ElementTree.tostring(picture, "unicode")


@pytest.mark.skipif(bool(FIREFOX), reason="Firefox cannot be told its theme over WebDriver BiDi.")
def test_a_change_of_theme_keeps_the_choice(page, mary_page, tmp_path):
    details = opened(page, mary_page, tmp_path)
    show(page, "Paths")
    page.locator("#listed .link").first.click()
    chosen = page.locator(".ribbon.chosen path")
    light = chosen.evaluate("(ribbon) => getComputedStyle(ribbon).stroke")
    page.emulate_media(color_scheme="dark")
    expect(chosen).not_to_have_css("stroke", light)
    expect(details).to_contain_text(mary_page[0].name)
    picture = saved_picture(page)[0]
    assert (picture[0].get("fill"), picture[1].get("fill")) == ("#fff", "#1c2128")


def node(page, text):
    return page.locator(".node").filter(has_text=text).first


def listed_values(details, title):
    """Of the rows under a heading. A row for several stands for those that it hides."""
    return details.get_by_role("heading", name=title).evaluate(
        """(item) => {
          const values = [];
          while ((item = item.nextElementSibling)?.querySelector(".value"))
            values.push(item.querySelector(".value").textContent);
          return values;
        }"""
    )


def test_the_lists_of_a_panel_add_up_and_a_saved_graph_says_what_it_lights(
    page, mary_page, tmp_path
):
    details = opened(page, mary_page, tmp_path)
    expect(page.locator(".node").last).to_be_in_viewport(ratio=1)
    for words in ("its number is all paths through it", 'dashed, or "against"'):
        expect(page.locator("#graph .frame")).to_contain_text(words)

    def expect_sum(title):
        whole = unsigned(details.locator(".value").first.inner_text())
        assert sum(map(unsigned, listed_values(details, title))) == pytest.approx(whole, abs=5e-3)

    page.locator("#tokens button").nth(2).click()
    expect(details.locator("summary")).to_contain_text("more")
    expect_sum("It has")
    node(page, "L9H9").click()
    for title in ("Its members", "Its ways in", "Its ways out"):
        expect_sum(title)
    expect(details).to_contain_text("mean attention")
    group = node(page, "L9H9").get_attribute("aria-label").rpartition(":")[0]
    details.get_by_role("button", name="L9H9@14").click()
    picture, words = saved_picture(page)
    assert f"Highlighted: {group}, with" in words
    thick = [
        g for g in picture.findall(".//{*}g") if g.find("{*}rect[@stroke-width='3']") is not None
    ]
    assert [g.get("aria-label").startswith(group) for g in thick] == [True]


def test_the_target_and_a_chosen_label_stay_in_sight_in_a_small_window(page, mary_page, tmp_path):
    page.set_viewport_size({"width": 560, "height": 680})
    opened(page, mary_page, tmp_path)
    expect(page.locator("#graph .cue")).to_be_visible()
    expect(page.locator(".node").last).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 700, "height": 768})
    show(page, "Paths")
    label = page.locator("#flow").get_by_text("L9H9", exact=True)
    label.click()
    box = label.bounding_box()
    assert 0 < box["y"] + box["height"] < page.locator("#side").bounding_box()["y"]


def test_the_keyboard_reaches_copy_at_once_and_finds_its_way_back(page, mary_page, tmp_path):
    details = opened(page, mary_page, tmp_path)
    copy = details.get_by_role("button", name="Copy pattern").first

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    node(page, "L9H9").focus()
    press("Enter")
    expect(copy).to_be_focused()
    press("Tab", "Enter")
    expect(details.locator("h2").first).to_contain_text("L9H9@14")
    expect(copy).to_be_focused()
    press("Escape")
    expect(node(page, "L9H9")).to_be_focused()

    show(page, "Families")
    families = page.locator("#tree .link")
    closed = families.count()
    press("Tab", "ArrowDown", "ArrowRight")
    expect(families.nth(1)).to_be_focused()
    expect(families.nth(1)).to_contain_text("ending with L")
    assert families.count() > closed
    press("ArrowDown", "ArrowLeft", "ArrowLeft")
    expect(families).to_have_count(closed)
    press("Enter")
    expect(copy).to_be_focused()
    press("Escape")
    expect(families.nth(1)).to_be_focused()


@pytest.mark.parametrize("size", [1e-4, 1e-9])
def test_small_values_keep_their_figures_and_signs(page, tmp_path, size):
    head = {"ov": [[0, -1], [3, 0]], "qk": [[1, 0], [0, 2]]}
    model = pathsum.from_matrices(
        [[1, 0], [0, 1], [1, 1]], [[size, 0, 0], [0, size, 0]], [[head]] * 2
    )
    paths = model.expand([0, 1, 2], 0, contrast=[1, 1, 2])
    result = paths.view()
    details = opened(page, result, tmp_path)
    shown = page.locator("#listed .value").all_text_contents()
    assert list(map(unsigned, shown)) == pytest.approx(
        [row.value for row in result], abs=size / 100
    )
    # The marks are worded in Python, and the panel in the browser.
    total = page.locator("#flow .frame text[font-weight='700']").text_content()
    assert unsigned(total) == pytest.approx(paths.total, rel=0.01, abs=0)
    expect(page.locator("#sum")).to_contain_text(total)
    node(page, "target").click()
    expect(node(page, "target")).to_contain_text(details.locator(".value").first.inner_text())


@pytest.mark.parametrize(
    ("name", "other"),
    [("qwen3_5_text", {}), ("qwen3_5_text", {"blank": 1}), ("gemma4_text", {"blank": 1})],
)
def test_every_panel_opens_on_the_recent_families(page, tiny_model, tmp_path, name, other):
    model = tiny_model(name)
    paths = model.expand(tiny.IDS, 7, **other)
    details = opened(page, paths.view(4), tmp_path)
    page.locator("#tokens button, .ribbon, .stop, .node, .edge, #tree .link").evaluate_all(
        "(all) => all.forEach((item) => item.dispatchEvent(new MouseEvent('click')))"
    )
    show(page, "Last writers")
    weights = model._loaded.weights
    for layer in range(len(weights.blocks)):
        page.locator("#heat").get_by_label(f"L{layer}H0:").click()
        attends = layer in weights.attention_layers
        expect(details).to_contain_text("Where it looks" if attends else "has no attention pattern")


def odd_model():
    head = {"ov": torch.eye(6), "qk": torch.eye(6)}
    return pathsum.from_matrices(torch.eye(6) + 0.1, torch.eye(6), [[head], [head]], tokens=ODD)


def test_odd_tokens_are_text(page, gpt2, tmp_path):
    paths = odd_model().expand(" ".join(ODD))
    opened(page, paths.view(), tmp_path)
    assert page.locator("#tokens button").all_inner_texts() == [*ODD[:4], "\\u001b[2J", "$a$"]
    assert "</script> <img/src=x>" in saved_picture(page)[1]
    show(page, "Paths")
    page.locator("#flow").get_by_text("L1H0", exact=True).first.click()
    assert page.locator("img").count() == 0
    opened(page, paths.split("token"), tmp_path)
    expect(page.locator("table")).to_contain_text("<img/src=x>")
    opened(page, gpt2.expand("a\n 語", bos=False).view(), tmp_path)
    assert page.locator("#tokens button").all_inner_texts() == ["a", "\\n", " ·", "·", "語"]


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "pathsum", "view", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate(timeout=30)[1]


@pytest.fixture(scope="module")
def address(folder_of):
    with serving(
        folder_of("gpt2-deep"), "1 2", "--serve", "--dtype", "float64", "--top", "8"
    ) as url:
        yield url


@pytest.fixture
def live(page, address):
    page.goto(address)
    return page


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("gpt2-deep")


def enter(page, **fields):
    for name, text in fields.items():
        page.locator(f"[name={name}]").fill(text)
    page.keyboard.press("Enter")


def expect_answer(page, paths):
    expect(page.locator("#sum")).to_contain_text(signed(paths.total))
    expect(page.locator("#status")).to_be_empty()
    expect(page.locator("#results")).to_have_css("opacity", "1")


def expect_stale(page):
    expect(page.locator("#status")).to_contain_text("earlier question")
    expect(page.locator("#results")).not_to_have_css("opacity", "1")


def test_a_stopped_server_is_named_with_the_next_step(browser, address, model):
    with browser.new_context() as context:  # The usual page fails on an error in its console.
        page = context.new_page()
        page.goto(address)
        page.route("**/*", lambda route: route.abort("connectionrefused"))
        enter(page, prompt="3 17 5")
        expect(page.get_by_text("view --serve again")).to_be_visible()
        page.unroute("**/*")
        enter(page, prompt="3 17 6")
        expect_answer(page, model.expand("3 17 6"))


def test_clicking_through_live_mode(live, model):
    details, prompt = live.locator("#details"), "3 17 5 11"
    enter(live, target="7", prompt=prompt)
    expect(live.locator("[name=prompt]")).to_have_value(prompt)
    live.get_by_label("MLPs").select_option("step")
    expect(live.locator("#held")).to_contain_text("Paths list the MLPs")
    paths = model.expand(prompt, 7, mlp="step")
    expect_answer(live, paths)

    show(live, "Paths")
    enter(live, pattern="... > M1N3 > L2H0")
    expect(details).to_contain_text(signed(float(paths.sum("... > M1N3 > L2H0"))))
    matching = paths.top(8, matching="... > M1N3 > L2H0")
    label = f"{matching[0].name}: {signed(matching[0].value)}"
    expect(live.locator(".ribbon").first).to_have_attribute("aria-label", label)
    live.locator("#tokens button").nth(1).click()
    own = [row.name for row in matching if row.nodes[0]["position"] == 1]
    expect(details.locator(".link code")).to_have_text(own[:6])
    enter(live, token="9")
    expect(details.get_by_role("row", name="real (measured)")).to_be_in_viewport()
    expect(details).to_contain_text(f"{paths.swap(1, 9).real:+.3f}")

    show(live, "Last writers")
    live.locator("#heat").get_by_label("L1H1:").click()
    expect(details).to_contain_text("The margin by")
    details.get_by_text("Zero L1H1").click()
    expect(details).to_contain_text(f"{model.patch(prompt, 'L1H1', target=7)[0].after:+.3f}")


def test_the_question_is_in_the_address_and_comes_back_with_its_own_results(live, model):
    enter(live, prompt="3 17 5")
    expect_answer(live, model.expand("3 17 5"))
    show(live, "Paths")
    enter(live, pattern="... > L2H0")
    expect(live.locator("#flow .caption")).to_contain_text("match ... > L2H0")
    live.reload()
    expect_answer(live, model.expand("3 17 5"))
    expect(live.locator("#flow .caption")).to_contain_text("match ... > L2H0")
    for step, prompt in ((-2, "1 2"), (1, "3 17 5")):
        live.evaluate("(step) => setTimeout(() => history.go(step))", step)
        expect_answer(live, model.expand(prompt))
        expect(live.locator("[name=prompt]")).to_have_value(prompt)
        expect(live.locator("[name=pattern]")).to_have_value("")
        expect(live.locator("#flow .caption")).not_to_contain_text("match")


def test_only_the_latest_request_is_drawn_and_a_pattern_waits_for_it(live, model):
    show(live, "Paths")
    live.evaluate(HOLD_REQUESTS)
    enter(live, prompt="4 5 6")
    enter(live, prompt="7 8 9")
    enter(live, pattern="... > L1H0")
    assert live.evaluate("held.map(({ signal }) => signal.aborted)") == [True, False]
    live.evaluate("held[0].gate()")
    expect(live.locator("#status")).to_contain_text("Working")
    expect_stale(live)
    live.evaluate("held[1].gate()")
    expect_answer(live, paths := model.expand("7 8 9"))
    expect(live.locator("#pattern-status")).to_contain_text("Working")
    live.evaluate("held[2].gate()")
    expect(live.locator("#details")).to_contain_text(signed(float(paths.sum("... > L1H0"))))

    enter(live, prompt="4 5 6")
    live.get_by_role("button", name="Stop").click()
    assert live.evaluate("held[3].signal.aborted")
    live.evaluate("held[3].gate()")
    expect(live.locator("#status")).to_contain_text("Stopped")
    expect_stale(live)


def test_errors_stay_and_results_that_they_outdate_are_marked(live, model):
    live.locator("[name=prompt]").fill("1 2 3")
    expect_stale(live)
    enter(live, target="99")
    expect(live.locator("#status")).to_contain_text("not a token id")
    show(live, "Last writers")
    live.locator("#heat").get_by_label("L1H1:").click()
    live.get_by_text("Zero L1H1").click()
    expect(live.locator("#details")).to_contain_text("measured")
    expect(live.locator("#status")).to_contain_text("not a token id")
    expect_stale(live)
    enter(live, target="4")
    expect_answer(live, model.expand("1 2 3", 4))

    show(live, "Paths")
    enter(live, pattern="L2H0 ^ L1H0")
    expect(live.locator("#pattern-status pre")).to_be_visible()
    text, caret = live.locator("#pattern-status pre").inner_text().split("\n")
    assert text.index("^") == caret.index("^")
    expect(live.locator("#flow")).not_to_have_css("opacity", "1")


def test_the_tree_opens_after_other_questions_and_keeps_what_was_open(live, address, model):
    enter(live, prompt="3 17 5 12")
    expect_answer(live, paths := model.expand("3 17 5 12"))
    for prompt in ("8", "9"):
        question = {"prompt": prompt, "target": "", "versus": "", "mlp": "carry"}
        reply = live.request.post(address.replace("/?", "/explain?"), data=json.dumps(question))
        assert reply.json()["texts"] == [prompt]
    show(live, "Families")
    rows = live.locator("#tree > div > .members > div")
    sibling = rows.filter(has_text="ending with L2").first
    sibling.locator(".link").first.click()
    expect(sibling.locator(".members > div").first).to_be_visible()
    before, members = rows.count(), sibling.inner_text()
    rows.last.locator(".link").click()
    expect(rows).to_have_count(before + 5)
    assert sibling.inner_text() == members
    values = rows.locator("> .family .value").all_inner_texts()
    assert sum(map(unsigned, values)) == pytest.approx(paths.total - paths.constant, abs=0.01)


def test_live_mode_takes_a_contrast_or_a_click_that_blanks(live, model):
    prompt, contrast, details = "3 17 5 11", "3 9 5 11", live.locator("#details")
    enter(live, target="7", prompt=prompt, contrast=prompt)
    expect(live.locator("#status")).to_contain_text("the same tokens")
    enter(live, contrast=contrast)
    expect_answer(live, model.expand(prompt, 7, contrast=contrast))
    live.get_by_label("Metric").select_option("logprob")
    expect_answer(live, model.expand(prompt, 7, contrast=contrast, metric="logprob"))
    show(live, "Last writers")
    live.locator("#heat").get_by_label("L1H1:").click()
    expect(details.get_by_role("button", name="On the contrast")).to_be_visible()
    details.get_by_text("Take L1H1 from the contrast").click()
    patched = model.patch(prompt, "L1H1", target=7, contrast=contrast, metric="logprob")
    expect(details).to_contain_text(f"{patched[0].after:+.3f}")

    tokens = live.locator("#tokens button")
    tokens.nth(2).click()
    details.get_by_text("Blank it").click()
    expect_answer(live, model.expand(prompt, 7, blank=2, metric="logprob"))
    live.get_by_label("Click to blank").check()
    before = tokens.nth(0).bounding_box()
    live.locator("[name=prompt]").fill("1")
    assert tokens.nth(0).bounding_box() == before
    tokens.nth(0).click()
    expect_answer(live, model.expand(prompt, 7, blank=[0, 2], metric="logprob"))
    tokens.nth(0).click()
    tokens.nth(2).click()
    expect_answer(live, model.expand(prompt, 7, metric="logprob"))
    live.get_by_label("Metric").select_option("default")
    enter(live, target="7 8", versus="4 5 6")
    expect_answer(live, model.expand(prompt, "7 8", "4 5 6"))


def test_a_blank_belongs_to_its_prompt_and_a_click_keeps_what_was_typed(live, model):
    prompt, tokens, blank = (
        "3 17 5 11",
        live.locator("#tokens button"),
        live.locator("[name=blank]"),
    )
    enter(live, prompt=prompt)
    expect_answer(live, model.expand(prompt))
    enter(live, blank="99")
    expect(live.locator("#status")).to_contain_text("Blank: Position 99 does not exist")
    expect(blank).to_have_attribute("aria-invalid", "true")
    live.locator("[name=target]").fill("7")
    tokens.nth(1).press("Enter")
    live.get_by_text("Blank it").press("Enter")
    expect_answer(live, model.expand(prompt, 7, blank=1))
    expect(tokens.nth(1)).to_be_focused()
    enter(live, prompt="4 5 6")
    expect(blank).to_have_value("")
    expect_answer(live, model.expand("4 5 6", 7))


def test_what_is_on_screen_is_saved_as_a_page_with_no_token(live, address, model, tmp_path):
    enter(live, prompt="3 17 5 11")
    expect_answer(live, paths := model.expand("3 17 5 11"))
    show(live, "Paths")
    enter(live, pattern="... > L2H1")
    expect(live.locator("#flow .caption")).to_contain_text("match ... > L2H1")
    assert "that match ... > L2H1" in saved_picture(live)[1]
    live.locator("#tokens button").nth(1).click()
    enter(live, token="9")
    expect(live.locator("#details")).to_contain_text("real (measured)")
    text = saved(live, "Save page")
    assert address.partition("token=")[2] not in text
    (tmp_path / "kept.html").write_text(text, "utf-8")
    live.goto((tmp_path / "kept.html").as_uri())
    expect_answer(live, paths)
    expect(live.locator("#question")).to_be_hidden()
    expect(live.locator("#flow .caption")).to_be_visible()
    expect(live.locator("#flow .caption")).to_contain_text("match ... > L2H1")
    expect(live.locator("#details")).to_contain_text(f"{paths.swap(1, 9).real:+.3f}")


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
    expect(second.locator("#details")).to_contain_text("Choose a node")
    expect(second.locator(".ribbon")).to_have_count(30)


def test_live_mode_takes_unequal_prompts_and_explains_an_experiment(live, model):
    prompt, contrast, details = "3 17 5 11", "3 9 4 17 11", live.locator("#details")
    enter(live, target="7", prompt=prompt, contrast=contrast)
    expect_answer(live, paths := model.expand(prompt, 7, contrast=contrast))
    expect(live.locator("#differences")).to_contain_text("is length")
    live.locator("#tokens button").nth(2).click()
    expect(details).to_contain_text("Only the contrast has this token")
    expect(details.locator(".pattern-sum code")).to_have_text("input@c2 > ...")
    expect(details.locator(".pattern-sum")).to_contain_text(
        signed(float(paths.sum("input@c2 > ...")))
    )
    show(live, "Last writers")
    live.locator("#heat").get_by_label("L1H1:").click()
    details.get_by_role("button", name="On the contrast").click()
    looks = paths.activation("L1H1:A@-1", contrast=True)
    expect(details).to_contain_text(f"{looks.max():.2f}")
    details.get_by_text("Explain this experiment").click()
    expect(live.locator("[name=edit]")).to_have_value("L1H1")
    expect_answer(live, model.expand(prompt, 7, contrast=contrast, edit="L1H1"))
    expect(live.locator("#differences")).to_contain_text(
        "Edit: L1H1, replaced by its value on the contrast"
    )


@pytest.mark.parametrize("kind", ["lengths", "edit", "weights"])
def test_every_pattern_on_a_page_of_two_runs_sums_to_its_value(page, tiny_model, tmp_path, kind):
    asked = {
        "lengths": {"contrast": [3, 9, 4, 17, 11]},
        "edit": {"edit": "L0H0, M0@2"},
        "weights": {
            "contrast_model": tiny.save("gpt2", tmp_path / "other", layer_norm_epsilon=0.1)
        },
    }[kind]
    paths = tiny_model("gpt2").expand(tiny.IDS, 7, **asked)
    details, seen = opened(page, paths.view(6), tmp_path), set()
    for tab, selector in (
        ("Graph", "#graph .node, #graph .edge, #tokens button"),
        ("Paths", ".ribbon, .stop"),
    ):
        show(page, tab)
        for item in page.locator(selector).all():
            item.dispatch_event("click")
            seen |= set(map(tuple, details.locator(".pattern-sum").evaluate_all(SUMS)))
    assert len(seen) > 12
    assert any(pattern.startswith("... > length@") for _, pattern in seen) == (kind == "lengths")
    for value, pattern in seen:
        assert unsigned(value) == pytest.approx(float(paths.sum(pattern)), abs=6e-4), pattern


def test_choosing_words_shades_the_context_and_a_source_shows_its_heads(page, gpt2, tmp_path):
    forged = "</script><img src=x onerror=alert(1)>\N{RIGHT-TO-LEFT OVERRIDE}."
    asked = "Q: Who sells what?\nA:", " Ann sells pears. Bo sells figs."
    context = {"<b>a</b>": "Ann sells pears. It rains.", "b": f"Bo sells figs. {forged}"}
    found = gpt2.sources(asked[0], context, asked[1])
    paths = gpt2.expand_answer(*asked, context=context)
    opened(page, found, tmp_path)
    words, pieces = (page.locator(f"#{name} > span") for name in ("answer", "context"))

    def expect_shares(stretch):
        titles = [piece.get_attribute("title") for piece in pieces.all()]
        shares = [row.value for row in stretch.sum(*(row.pattern for row in found))]
        assert [unsigned(text.split()[-1]) for text in titles] == pytest.approx(shares, abs=2e-3)
        assert unsigned(re.search(r"difference of (\S+)", page.inner_text("#sum"))[1]) == (
            pytest.approx(stretch.total, abs=2e-3)
        )

    expect_shares(paths)
    assert page.locator("main img, main h2 b").count() == 0
    expect(pieces.last).to_contain_text("</script><img src=x onerror=alert(1)>\\u202e.")
    words.nth(2).click()
    expect_shares(paths["pears."])
    words.nth(1).click(modifiers=["Shift"])
    expect_shares(paths["sells pears."])
    words.nth(4).dblclick()
    if FIREFOX:  # whose driver gives two single clicks
        words.nth(4).dispatch_event("dblclick")
    expect_shares(paths["Bo sells figs."])
    words.nth(4).drag_to(words.nth(5))
    expect_shares(paths["sells figs."])
    page.keyboard.press("Escape")
    expect_shares(paths)
    words.first.focus()
    for key in ("Enter", "ArrowRight", "Shift+Enter"):
        page.keyboard.press(key)
    expect_shares(paths["Ann sells"])

    pieces.first.click()
    cells = page.locator("#heads > span").all_inner_texts()
    head = next(row for row in found.heads if (row.piece, row.name) == (0, cells[1]))
    assert unsigned(cells[0]) == pytest.approx(
        float(paths["Ann sells"].sum(head.pattern)), abs=2e-3
    )
    share = float(paths["Ann sells"].sum(found[0].pattern))
    assert sum(map(unsigned, cells[::3])) == pytest.approx(share, abs=6e-3)

    page.set_content(found._repr_html_())
    expect(page.frame_locator("iframe").locator("#largest")).to_contain_text("sells")


def test_live_mode_shows_a_chats_reply_and_explains_any_of_its_tokens(page, real_model):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, france = real_model(name), "What is the capital of France?"
    options = ["--serve", "--top", "3", "--opening", "The capital of France is"]
    with serving(name, france, *options) as url:
        page.goto(url)
        page.set_default_timeout(90_000)
        tokens, title = page.locator("#reply > [role=button]"), page.locator("#title")
        expect(page.locator("#reply")).to_have_text("The capital of France is Paris.")
        expect(page.locator("#opening")).to_have_value("The capital of France is")
        system = "Answer in a few words."
        enter(page, system=system, prompt="Who wrote Hamlet?")
        expect(page.locator("#opening")).to_have_value("")
        reply = model.generate("Who wrote Hamlet?", 64, chat={"system": system})
        expect(page.locator("#reply")).to_contain_text(reply[:20], timeout=90_000)
        tokens.nth(2).click()
        asked = model.expand_answer(
            "Who wrote Hamlet?", reply, metric="logit", chat={"system": system}
        )
        expect(title).to_contain_text(f'predicts "{tokens.nth(2).text_content()}"', timeout=90_000)
        shown = re.search(r" is (\S+) \(measured", page.inner_text("#sum"))[1]
        assert unsigned(shown) == pytest.approx(asked[2].total, abs=2e-3)
        expect(tokens.nth(2)).to_have_attribute("aria-pressed", "true")
        page.fill("#opening", "It was")
        page.fill("#prompt", "Who wrote Emma?")
        expect(page.locator("#opening")).to_have_value("It was")
        expect(page.locator("[name=clicked]")).to_have_value("")
