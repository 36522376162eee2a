// The largest paths, as ribbons and as a list.

const SMALL = { fill: paint("quiet"), "font-size": 11 };

function curve(points) {
  const bends = points.slice(1).map(([x, y], index) => {
    const [fromX, fromY] = points[index];
    return `C${(fromX + x) / 2},${fromY} ${(fromX + x) / 2},${y} ${x},${y}`;
  });
  return `M${points[0]} ${bends.join(" ")}`;
}

function drawBands(flow) {
  return flow.bands.flatMap(({ position, label: text, y, height }, index) => {
    const middle = y + height / 2;
    const right = { "text-anchor": "end" };
    if (position === null) return [label(flow.left - 8, middle, text, right)];
    const band = { x: 0, y, width: flow.sea.x, height, fill: paint(index % 2 ? "paper" : "band") };
    const weight = position in data.changes ? 700 : 400;
    const token = { role: "button", "font-weight": weight, onclick: () => clickToken(position) };
    return [
      element("svg:rect", band),
      label(4, middle, position, SMALL),
      label(flow.left - 8, middle, text, { ...right, ...token }),
    ];
  });
}

function drawStop({ name, position, x, y, height }) {
  const bar = { x: x - 2, y, width: 4, height: Math.max(height, 1), fill: paint("ink") };
  if (name === "token") return element("svg:rect", bar);
  const halo = { stroke: paint("paper"), "stroke-width": 3, "paint-order": "stroke" };
  const text = label(x + 5, y + height / 2, name, { ...halo, "font-size": 11 });
  const stop = {
    class: "stop",
    role: "button",
    onclick: () => choose("unit", `${name}@${position}`),
  };
  return element("svg:g", stop, element("svg:rect", bar), text);
}

function drawEnd({ x, y, height, value, label: text }, colour) {
  const bar = { x, y, width: 6, height: Math.max(height, 1), fill: paint(colour) };
  return element(
    "svg:g",
    { class: "end" },
    element("svg:rect", bar),
    label(x + 10, y + height / 2 - 7, text, SMALL),
    label(x + 10, y + height / 2 + 7, signed(value), {
      "font-weight": colour === "ink" ? 700 : 400,
    }),
  );
}

function drawRibbon({ points, width, value }, path) {
  const title = `${path.name}: ${signed(value)}`;
  const attributes = {
    class: "ribbon",
    role: "button",
    "aria-label": title,
    d: curve(points),
    fill: "none",
    stroke: paint(sign(value)),
    "stroke-opacity": 0.6,
    "stroke-width": Math.max(width, 1),
    onclick: () => choose("path", path.name),
  };
  return element("svg:path", attributes, element("svg:title", {}, title));
}

function pathLine(path) {
  const name = element("code", {}, path.name);
  return line(link(() => choose("path", path.name), number(path.value), name));
}

function drawRibbons() {
  const { flow, paths, proven, matching } = shown;
  const { rest, sea } = flow;
  const restBand = { x: flow.left, y: rest.y - rest.width / 2, height: rest.width };
  const grey = { fill: paint("quiet"), opacity: 0.25 };
  const picture = canvasOf(
    flow.width,
    flow.height,
    ...drawBands(flow),
    ...flow.columns.map(({ x, label: text }) =>
      label(x, 16, text, { ...SMALL, "text-anchor": "middle" }),
    ),
    element("svg:rect", { id: "rest", ...restBand, width: sea.x - flow.left, ...grey }),
    label(flow.left - 8, rest.y, "paths not drawn", { "text-anchor": "end" }),
    ...flow.ribbons.map(({ points }, n) =>
      reach(curve(points), () => choose("path", paths[n].name)),
    ),
    ...rove(flow.ribbons.map((ribbon, n) => drawRibbon(ribbon, paths[n]))),
    ...flow.stops.map(drawStop),
    ...flow.ends.map((end) => drawEnd({ ...end, x: sea.x }, sign(end.value))),
    drawEnd({ ...restBand, x: sea.x, value: rest.value, label: "not drawn" }, "quiet"),
    drawEnd({ ...flow.sum, label: "sum" }, "ink"),
  );
  const count = paths.length === 1 ? "largest path" : `${paths.length} largest paths`;
  const which = matching ? `${count} among those that match ${matching}` : count;
  const search = proven ? "none larger was missed" : "that none larger was missed is an estimate";
  const caption = `The ${which} (values are exact; ${search})`;
  drawPicture(byId("flow"), picture, caption, [
    ...signKey(),
    [stroke("quiet", { "stroke-opacity": 0.25 }), "the sum of the paths not drawn"],
    [stroke("ink", { "stroke-width": 2 }), "width is size, all to one scale"],
  ]);
  fill(byId("listed"), element("h2", {}, "The same paths, largest first"), ...paths.map(pathLine));
  fill(
    byId("notes"),
    ...[...new Set([...data.notes, ...shown.notes])].map((text) => line(word(text))),
  );
}
