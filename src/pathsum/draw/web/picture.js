// What the pictures share: labels, a key, and a size at which they can be read.
// Their colours are the theme's variables, so a change of theme needs no drawing.

const FONT = 12;
const LEAST_FONT = 9; // A picture scrolls sooner than show a label smaller, unless it is zoomed out.
const MOST_FITTED_SCALE = 1.15;
const ZOOM_STEP = 1.25;

const paint = (name) => `var(--${name})`;
let zoom = 1;

function label(x, y, text, attributes = {}) {
  const style = "unicode-bidi: bidi-override; white-space: pre";
  const defaults = { x, y, dy: "0.35em", fill: paint("ink"), style };
  return element("svg:text", { ...defaults, ...attributes }, text);
}

function canvasOf(width, height, ...children) {
  const font = { "font-size": FONT, "font-family": "sans-serif" };
  const frame = { viewBox: `0 0 ${width} ${height}`, width, height, ...font };
  return element("svg:svg", frame, ...children);
}

// A sample for the key, 24 wide and 14 high.
function stroke(colour, attributes = {}) {
  const style = { stroke: paint(colour), "stroke-width": 8, "stroke-opacity": 0.6 };
  return element("svg:path", { d: "M0,7 H24", fill: "none", ...style, ...attributes });
}

function signKey() {
  const what = data.ends ? "difference" : "target";
  return [
    [stroke("up"), `for: raises the ${what}`],
    [stroke("down"), "against: lowers it"],
  ];
}

// A wide, unseen copy of a line, which takes the clicks that just miss it.
function reach(d, onclick) {
  const style = { fill: "none", stroke: "transparent", "stroke-width": 11 };
  return element("svg:path", { class: "reach", d, ...style, onclick });
}

// `key` is a list of samples, each with its words.
function drawPicture(holder, picture, caption, key) {
  const entries = key.map(([sample, text]) => element("li", {}, canvasOf(24, 14, sample), text));
  fill(
    holder,
    element("p", { class: "caption quiet" }, word(caption)),
    element("ul", { class: "key quiet" }, ...entries),
    element("p", { class: "cue", hidden: "" }, "Scroll sideways for the rest →"),
    element("div", { class: "frame" }, picture),
  );
  fitPictures();
}

function fitPictures() {
  for (const frame of document.querySelectorAll(".frame")) {
    const picture = frame.firstChild;
    const { width, height } = picture.viewBox.baseVal;
    const sizes = [...picture.querySelectorAll("[font-size]")].map((text) =>
      text.getAttribute("font-size"),
    );
    const least = LEAST_FONT / Math.min(FONT, ...sizes);
    // It grows only while all of it stays on the first screen.
    const room = innerHeight - (frame.getBoundingClientRect().top + scrollY);
    const most = Math.min(Math.max(room / height, 1), MOST_FITTED_SCALE);
    const fitted = Math.max(Math.min(frame.clientWidth / width, most), least);
    picture.setAttribute("width", Math.floor(width * fitted * zoom));
    picture.setAttribute("height", Math.floor(height * fitted * zoom));
    frame.previousSibling.hidden = frame.scrollWidth <= frame.clientWidth;
  }
}

function zoomBy(factor) {
  zoom = Math.min(Math.max(zoom * factor, ZOOM_STEP ** -4), ZOOM_STEP ** 6);
  fitPictures();
}

// With no test, or one that nothing meets, all items stay as they were drawn.
function highlight(selector, isChosen, faded = 0.16) {
  const items = [...document.querySelectorAll(selector)];
  const chosenOnes = items.filter((_, index) => isChosen?.(index));
  for (const item of items) {
    const own = chosenOnes.includes(item);
    item.classList.toggle("chosen", own);
    // An attribute, and not a class, so that a saved picture keeps it.
    item.setAttribute("opacity", own || !chosenOnes.length ? 1 : faded);
  }
}
