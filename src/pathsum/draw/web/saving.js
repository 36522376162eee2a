// Saving a picture that stands alone, and the page as it is on screen.

const LINE = 17;
const MARGIN = 10;
// Taken before anything is drawn.
const blankPage = document.documentElement.cloneNode(true);

function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
}

function wrapped(text, width) {
  const ruler = element("canvas").getContext("2d");
  ruler.font = `${FONT}px sans-serif`;
  const lines = [""];
  // A long word is taken in pieces, as some scripts have no spaces.
  for (const piece of text.match(/\S{1,30}\s*|\s+/gu)) {
    if (ruler.measureText(lines.at(-1) + piece).width > width) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines;
}

function savedCaption(holder) {
  const [prompt, contrast] = data.texts;
  return [
    `Model: ${data.model}`,
    `Prompt: ${prompt}`,
    contrast !== undefined && `Contrast: ${contrast}`,
    ...data.differences,
    data.length,
    data.answers,
    `Target: ${byId("sum").textContent} ${byId("held").textContent}`,
    holder.querySelector(".caption").textContent,
    holder.querySelector(".chosen") &&
      `Highlighted: ${tab === "graph" ? litInGraph() : panel.words}`,
  ].filter(Boolean);
}

function savePicture() {
  const holder = byId(tab);
  const picture = holder.querySelector(".frame > svg").cloneNode(true);
  for (const unseen of picture.querySelectorAll(".reach")) unseen.remove();
  const drawn = picture.viewBox.baseVal;
  const width = Math.max(drawn.width, 640);
  const lines = savedCaption(holder).flatMap((text) => wrapped(text, width - 4 * MARGIN));
  const top = MARGIN + LINE * lines.length;
  const height = top + drawn.height + MARGIN;
  const saved = canvasOf(
    width,
    height,
    element("svg:rect", { width, height, fill: paint("paper") }),
    ...lines.map((text, n) => label(MARGIN, MARGIN + LINE * (n + 0.5), text)),
    element("svg:g", { transform: `translate(0 ${top})` }, ...picture.children),
  );
  // Editors and other viewers do not know the theme's variables, and paper is white in any theme.
  const sample = document.body.appendChild(element("div", { class: "on-paper" }));
  const theme = getComputedStyle(sample);
  for (const item of saved.querySelectorAll("*")) {
    for (const name of ["fill", "stroke"]) {
      const [, variable] = item.getAttribute(name)?.match(/^var\((.*)\)$/) ?? [];
      if (variable) item.setAttribute(name, theme.getPropertyValue(variable));
    }
  }
  sample.remove();
  download(`${tab}.svg`, new XMLSerializer().serializeToString(saved), "image/svg+xml");
}

function savePage() {
  const screen = { tab, grouped, chosen, shown: shown === data ? null : shown };
  const held = JSON.stringify({ ...data, live: null, screen });
  blankPage.querySelector("#data").textContent = held.replaceAll("<", "\\u003c");
  download("paths.html", `<!doctype html>${blankPage.outerHTML}`, "text/html");
}
