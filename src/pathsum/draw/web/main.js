// `data` is the whole expansion. `shown` is what the ribbons draw: all of it, or one pattern's paths.

const TABS = ["graph", "paths", "families", "writers"];
const VIEWS = {
  carry: "Paths list only heads, but each value includes what the MLPs do on the way.",
  source: "Each MLP's output starts paths of its own.",
  step: "Paths list the MLPs that they pass, as well as the heads.",
};

let data;
let shown;
let tab = TABS[0];

function showTab(name) {
  tab = name;
  for (const [n, id] of TABS.entries()) {
    byId(id).hidden = id !== name;
    byId("tabs").children[n].setAttribute("aria-selected", id === name);
  }
  byId("tools").hidden = !byId(name).querySelector(".frame");
  byId("grouping").hidden = name !== "graph" || data.graphs.length < 2;
  fitPictures();
}

function sumSentence() {
  const others = data.reads.length > 1 ? " and at the answers' own tokens" : "";
  const target = `${capital(data.target)}, read at ${place(data.position)}${others},`;
  const error = `error in adding up ${data.error.toExponential(0)}`;
  if (data.ends) {
    const [own, other] = data.ends.map(signed);
    const ends =
      data.metric === "kl" || data.is_margin
        ? ""
        : `${own} ${data.runs[0]} and ${other} ${data.runs[1]}, a difference of `;
    return `${target} is ${ends}${signed(data.total)} (measured). The paths add up to that (${error}).`;
  }
  const capped = data.capped === null ? "" : `, and ${signed(data.capped)} after the softcap`;
  const parts = `paths ${signed(data.matched)}, constant ${signed(data.constant)}`;
  return `${target} is ${signed(data.total)} (measured${capped}): ${parts}, ${error}.`;
}

function drawHeading() {
  const likely = ([token, chance]) => `${token} (p = ${chance.toFixed(3)})`;
  const other = data.ends ? `, and ${data.runs[1]} ${likely(data.contrast_prediction)}` : "";
  fill(byId("title"), word(`${data.model} predicts ${likely(data.prediction)}${other}`));
  fill(byId("sum"), word(sumSentence()));
  const differences = [...data.differences.map((text) => `${text}.`), data.length].join(" ").trim();
  fill(byId("differences"), word(differences)).hidden = !differences;
  const held = data.has_mlps
    ? "attention, norm divisors and MLP gates"
    : "attention and norm divisors";
  const method = data.ends
    ? "Values are exact shares of the difference."
    : `Values are exact, with ${held} held fixed.`;
  fill(byId("held"), data.has_mlps ? `${method} ${VIEWS[data.mlp]}` : method);
  const [prompt] = data.texts;
  const brief = prompt.length > 40 ? `…${prompt.slice(-40)}` : prompt;
  document.title = `${brief}${data.ends ? " (contrast)" : ""} · ${data.model} · pathsum`;
}

function drawShown(ribbons) {
  shown = ribbons;
  drawRibbons();
  if (shown.matching) showChoice("pattern", shown.matching);
  else showChoice(null);
}

function drawAll(expansion) {
  data = expansion;
  digits = data.digits;
  byId("results").hidden = false;
  drawReply();
  drawHeading();
  drawTokens();
  fitTokens();
  grouped = data.screen?.grouped ?? grouped;
  drawGraph();
  drawTree();
  drawHeat();
  drawShown(data.screen?.shown ?? data);
  showTab(data.screen?.tab ?? tab);
  const saved = data.screen?.chosen;
  if (saved) showChoice(saved.kind, saved.key, saved.answers);
}

function start(expansion) {
  const tabs = TABS.map((id) => {
    const attributes = { type: "button", role: "tab", class: "plain", onclick: () => showTab(id) };
    return element("button", attributes, byId(id).getAttribute("aria-label"));
  });
  fill(byId("tabs"), ...rove(tabs));
  byId("grouping").onchange = ({ target }) => {
    grouped = target.checked;
    drawGraph();
    highlightGraph();
  };
  byId("smaller").onclick = () => zoomBy(1 / ZOOM_STEP);
  byId("larger").onclick = () => zoomBy(ZOOM_STEP);
  byId("save").onclick = savePicture;
  byId("keep").onclick = savePage;
  byId("close").onclick = clearChoice;
  byId("more").onclick = () => byId("side").scrollBy(0, 0.8 * byId("side").clientHeight);
  byId("side").onscroll = cueMore;
  const sizes = new ResizeObserver(cueMore);
  for (const id of ["details", "side"]) sizes.observe(byId(id));
  byId("whole").onclick = () => {
    byId("tokens").classList.toggle("whole");
    fitTokens();
  };
  addEventListener("resize", () => data && fitTokens());
  addEventListener("resize", fitPictures);
  addEventListener("keydown", (event) => event.key === "Escape" && data && clearChoice());
  addEventListener("click", notePress, { capture: true });
  keepFocus(wayBack);
  if (expansion.live) goLive(expansion);
  else drawAll(expansion);
}

start(JSON.parse(byId("data").textContent));
