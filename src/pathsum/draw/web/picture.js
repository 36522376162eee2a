// Painting the marks of a graph or of ribbons, at a size at which they can be read.
// Their colours are the theme's variables, so a change of theme needs no drawing.

const FONT = 12;
const LEAST_FONT = 9; // A picture scrolls sooner than show a label smaller, unless it is zoomed out.
const LEAST_IN_A_GRAPH = 8; // which is read as a whole
const MOST_FITTED_SCALE = 1.15;
const LEAST_HEIGHT = 240;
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

const beziers = ([start, ...rest]) => `M${start} C${rest.join(" ")}`;
const dashes = (dash) => dash.join(" ") || "none";

function drawStroke({ curve, width, tone, dash, opacity, arrow }) {
  const style = {
    stroke: paint(tone),
    "stroke-width": width,
    "stroke-opacity": opacity,
    "stroke-dasharray": dashes(dash),
  };
  return [
    element("svg:path", { d: beziers(curve), fill: "none", ...style }),
    arrow.length > 0 && element("svg:polygon", { points: arrow.join(" "), fill: paint(tone) }),
  ];
}

function drawRectangle({ fill: inside, opacity, tone, line: thickness, dash, ...frame }) {
  return element("svg:rect", {
    ...frame,
    fill: paint(inside),
    "fill-opacity": opacity,
    stroke: paint(tone),
    "stroke-width": thickness,
    "stroke-dasharray": dashes(dash),
  });
}

function drawLabel({ x, y, text, size, anchor, tone, bold, halo }) {
  const font = { "font-size": size, "font-weight": bold ? 700 : 400 };
  const rim = halo && { stroke: paint("paper"), "stroke-width": 3, "paint-order": "stroke" };
  return label(x, y, text, { ...font, ...rim, "text-anchor": anchor, fill: paint(tone) });
}

const drawMarks = ({ strokes, rectangles, labels }) => [
  ...strokes.flatMap(drawStroke),
  ...rectangles.map(drawRectangle),
  ...labels.map(drawLabel),
];

// `kind` is its class. One that has a value says so when it is pointed at.
function choosable(kind, part, onclick) {
  const attributes = { class: kind, role: "button", onclick };
  if (part.value === undefined) return element("svg:g", attributes, ...drawMarks(part));
  const title = `${part.name}: ${signed(part.value)}`;
  const named = { ...attributes, "aria-label": title };
  return element("svg:g", named, element("svg:title", {}, title), ...drawMarks(part));
}

// A wide, unseen copy of an edge, which takes the clicks that just miss it.
function reach(edge, drawn, onclick) {
  const style = { fill: "none", stroke: "transparent", "stroke-width": 11 };
  const d = beziers(edge.strokes[0].curve);
  const made = element("svg:path", { class: "reach", d, ...style, onclick });
  return Object.assign(made, { edge: drawn });
}

// Its edges are of one `kind`, and `pick` is given the name of one that is clicked.
function drawPicture(holder, { width, height, background, edges }, caption, kind, pick, nodes) {
  const drawn = rove(edges.map((edge) => choosable(kind, edge, () => pick(edge.name))));
  const picture = canvasOf(
    width,
    height,
    ...drawMarks(background),
    ...edges.map((edge, n) => reach(edge, drawn[n], () => pick(edge.name))),
    ...drawn,
    ...rove(nodes),
  );
  fill(
    holder,
    element("p", { class: "cue", hidden: "" }, "Scroll for the rest"),
    element("p", { class: "caption quiet" }, word(caption)),
    element("div", { class: "frame" }, picture),
  );
  fitPictures();
}

function fitPictures() {
  for (const frame of document.querySelectorAll(".frame")) {
    const cue = frame.parentNode.firstChild;
    cue.hidden = true;
    if (fit(frame)) continue;
    cue.hidden = false; // It may take a line of the room.
    fit(frame);
  }
}

// Says whether all of the picture shows. A graph keeps to the first screen, with its target in sight.
function fit(frame) {
  const picture = frame.firstChild;
  const { width, height } = picture.viewBox.baseVal;
  const target = [...picture.querySelectorAll(".node")].at(-1);
  const sizes = [...picture.querySelectorAll("[font-size]")].map((text) =>
    text.getAttribute("font-size"),
  );
  const least = (target ? LEAST_IN_A_GRAPH : LEAST_FONT) / Math.min(FONT, ...sizes);
  const top = frame.getBoundingClientRect().top + scrollY;
  const room = Math.max(Math.floor(innerHeight - top), LEAST_HEIGHT);
  const most = Math.min(Math.max(room / height, target ? 0 : 1), MOST_FITTED_SCALE);
  const fitted = Math.max(Math.min(frame.offsetWidth / width, most), least);
  picture.setAttribute("width", Math.floor(width * fitted * zoom));
  picture.setAttribute("height", Math.floor(height * fitted * zoom));
  frame.style.maxHeight = target && zoom <= 1 ? `${room}px` : "";
  if (target && !panel) {
    const [box, seen] = [target, frame].map((each) => each.getBoundingClientRect());
    const beyond = [
      box.right - seen.left - frame.clientWidth,
      box.bottom - seen.top - frame.clientHeight,
    ];
    frame.scrollBy(...beyond.map((pixels) => Math.max(pixels + FONT, 0)));
  }
  return frame.scrollWidth <= frame.clientWidth && frame.scrollHeight <= frame.clientHeight;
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

// Attributes again, for a saved picture.
function mark(selector, isChosen) {
  for (const [index, item] of document.querySelectorAll(selector).entries()) {
    const own = Boolean(isChosen(index));
    const outline = item.querySelector("rect");
    item.setAttribute("aria-current", own);
    item.setAttribute("text-decoration", own && item.matches(".stop") ? "underline" : "none");
    if (item.matches(".node")) outline.setAttribute("stroke-width", own ? 3 : 1);
  }
}
