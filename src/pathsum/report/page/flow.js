// The flow picture. Colours are written into it, so that a saved copy stands alone.

function curve(points) {
  const bends = points.slice(1).map(([x, y], index) => {
    const [fromX, fromY] = points[index];
    return `C${(fromX + x) / 2},${fromY} ${(fromX + x) / 2},${y} ${x},${y}`;
  });
  return `M${points[0]} ${bends.join(" ")}`;
}

function label(x, y, text, attributes = {}) {
  const style = "unicode-bidi: bidi-override; white-space: pre";
  const defaults = { x, y, dy: "0.35em", fill: colour("ink"), style };
  return element("svg:text", { ...defaults, ...attributes }, text);
}

function drawBands(flow) {
  return flow.bands.flatMap(({ position, label: text, y, height }, index) => {
    const middle = y + height / 2;
    const right = { "text-anchor": "end" };
    if (position === null) return [label(flow.left - 8, middle, text, right)];
    const band = { x: 0, y, width: flow.sea.x, height, fill: colour(index % 2 ? "paper" : "band") };
    const choose = { role: "button", onclick: () => chooseToken(position) };
    return [
      element("svg:rect", band),
      label(4, middle, position, { fill: colour("quiet"), "font-size": 10 }),
      label(flow.left - 8, middle, text, { ...right, ...choose }),
    ];
  });
}

function drawStop({ name, position, x, y, height }) {
  const bar = { x: x - 2, y, width: 4, height: Math.max(height, 1), fill: colour("ink") };
  if (name === "token") return element("svg:rect", bar);
  const halo = { stroke: colour("paper"), "stroke-width": 3, "paint-order": "stroke" };
  const text = label(x + 5, y + height / 2, name, { ...halo, "font-size": 11 });
  const onclick = () => chooseUnit(name, position);
  return element("svg:g", { role: "button", onclick }, element("svg:rect", bar), text);
}

function drawFlow({ flow, paths, proven, matched }) {
  const { rest, sea } = flow;
  const ribbons = flow.ribbons.map((ribbon, index) => {
    const title = `${paths[index].name}: ${signed(ribbon.value)}`;
    const attributes = {
      class: "ribbon",
      role: "button",
      "aria-label": title,
      d: curve(ribbon.points),
      fill: "none",
      stroke: colour(sign(ribbon.value)),
      "stroke-opacity": 0.55,
      "stroke-width": ribbon.width,
      onclick: () => choosePath(paths[index]),
    };
    return element("svg:path", attributes, element("svg:title", {}, title));
  });
  rove(ribbons);
  const quiet = { fill: colour("quiet") };
  const unlisted = { x: flow.left, y: rest.y - rest.width / 2, width: sea.x - flow.left };
  const picture = element(
    "svg:svg",
    { viewBox: `0 0 ${flow.width} ${flow.height}`, "font-size": 12, "font-family": "sans-serif" },
    element("svg:rect", { width: flow.width, height: flow.height, fill: colour("paper") }),
    ...drawBands(flow),
    ...flow.columns.map(({ x, label: text }) =>
      label(x, 16, text, { ...quiet, "text-anchor": "middle", "font-size": 11 }),
    ),
    element("svg:rect", { id: "rest", ...unlisted, height: rest.width, ...quiet, opacity: 0.25 }),
    label(flow.left - 8, rest.y, `all others ${signed(rest.value)}`, { "text-anchor": "end" }),
    ...ribbons,
    ...flow.stops.map(drawStop),
    element("svg:rect", { x: sea.x, y: sea.y, width: 6, height: sea.height, fill: colour("ink") }),
    label(sea.x + 11, sea.y + sea.height / 2 - 8, "sum", quiet),
    label(sea.x + 11, sea.y + sea.height / 2 + 8, signed(matched), { "font-weight": 600 }),
  );
  byId("flow").replaceChildren(picture);
  byId("legend").replaceChildren(
    `The ${paths.length} largest paths (${proven ? "proven" : "estimated"}); values are exact. `,
    "Width is size: ",
    element("b", { class: "up" }, "for"),
    " or ",
    element("b", { class: "down" }, "against"),
    ".",
  );
}

function highlight(isChosen) {
  for (const [index, ribbon] of document.querySelectorAll(".ribbon").entries()) {
    const chosen = isChosen?.(shown.paths[index]);
    ribbon.classList.toggle("chosen", chosen === true);
    ribbon.classList.toggle("faded", chosen === false);
  }
}

function savePicture() {
  const text = new XMLSerializer().serializeToString(byId("flow").firstChild);
  const href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  element("a", { href, download: "paths.svg" }).click();
}
