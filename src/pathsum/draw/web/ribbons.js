// The largest paths, as ribbons and as a list.

// One with no name is a token.
function drawStop(stop) {
  const { name, position } = stop;
  return choosable("stop", stop, () =>
    name ? choose("unit", `${name}@${position}`) : clickToken(position),
  );
}

function pathLine(path) {
  const name = element("code", {}, path.name);
  return line(link(() => choose("path", path.name), number(path.value), name));
}

function drawRibbons() {
  const { flow, paths, proven, matching } = shown;
  const count = paths.length === 1 ? "largest path" : `${paths.length} largest paths`;
  const which = matching ? `${count} among those that match ${matching}` : count;
  const search = proven ? "none larger was missed" : "that none larger was missed is an estimate";
  const caption = `The ${which} (values are exact; ${search}). Width is size, all to one scale.`;
  const stops = flow.nodes.map(drawStop);
  drawPicture(byId("flow"), flow, caption, "ribbon", (name) => choose("path", name), stops);
  fill(byId("listed"), element("h2", {}, "The same paths, largest first"), ...paths.map(pathLine));
  rove([...byId("listed").querySelectorAll("button")]);
  fill(
    byId("notes"),
    ...[...new Set([...data.notes, ...shown.notes])].map((text) => line(word(text))),
  );
}
