// What a click on a path, a head, a token or a family shows.

const line = (...children) => element("p", {}, ...children);
const aside = (text) => element("p", { class: "quiet" }, text);
const at = (position) => word(`${position}:${data.words[position]}`);

function show(title, pattern, isChosen, ...children) {
  const code = element("code", {}, pattern);
  const copy = button("Copy pattern", async () => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(pattern);
    } catch {
      // A notebook's frame may not be given the clipboard.
      document.execCommand("copy");
    }
    copy.textContent = "Copied";
  });
  const bar = element("div", { class: "bar" }, code, copy);
  bar.style.display = pattern ? "" : "none";
  byId("details").replaceChildren(
    element("h2", {}, ...title),
    bar,
    element("div", {}, ...children),
  );
  byId("details").scrollTop = 0;
  byId("details").scrollIntoView({ block: "nearest" });
  highlight(isChosen);
}

function showNothing() {
  byId("details").replaceChildren(
    element("h2", {}, "Choose a ribbon, a head or a token"),
    aside("Tab and the arrow keys work too, and Escape clears the choice."),
  );
  highlight(null);
}

function choosePath(path) {
  const parts = Object.entries(path.parts).map(([part, value]) => `${part} ${signed(value)}`);
  const product = `weight ${path.weight.toFixed(3)} × OV ${signed(path.value / path.weight)}`;
  show(
    [number(path.value), word(path.words)],
    path.name,
    (other) => other === path,
    line(`${product} = ${signed(path.value)}`),
    parts.length > 0 && line(`Parts: ${parts.join(", ")}`),
    path.up.length > 0 && line("It pushes up most: ", word(path.up)),
  );
}

function chooseFamily(family) {
  const [, position, tail] = family.name.match(/^\.\.\.@(\d+) > (.*)$/) ?? [];
  const isMember = (path) =>
    path.name === family.name || path.name.endsWith(`@${position} > ${tail}`);
  const drawn = family.words !== "others" && family.name !== "...";
  show([number(family.value), word(family.words)], family.name, drawn ? isMember : null);
}

function chooseToken(position) {
  const starts = (path) => path.nodes[0].position === position;
  const own = data.paths.filter(starts);
  const value = data.by_token[position] ?? 0;
  const listed = own.reduce((sum, path) => sum + path.value, 0);
  show(
    [number(value), "all that flows from ", at(position)],
    `${data.source}@${position} > ...`,
    starts,
    ...own.slice(0, 6).map((path) => line(number(path.value), element("code", {}, path.name))),
    line(number(value - own.slice(0, 6).reduce((sum, path) => sum + path.value, 0)), "all others"),
    aside(`Drawn: ${own.length} of its paths, which add ${signed(listed)}.`),
    data.live && swapForm(position),
  );
}

function chooseUnit(name, position) {
  const head = data.heads[name];
  const passes = (path) => path.nodes.some((node) => node.name === name);
  const to = position ?? head?.look?.[0] ?? data.position;
  const why = element("div");
  if (head?.why && to === head.look[0]) why.append(tables(head.why));
  else if (head && data.live) answer(why, "why", { head: name, to });
  else if (head) why.append(aside("For why it looks there, use live mode or pathsum attention."));
  const isWire = !head && data.mlp === "carry";
  show(
    [number(data.writers[name]), `${name} as the last writer`],
    isWire ? "" : `... > ${name} > ...`,
    passes,
    aside(
      isWire ? "In this view it is part of the wire." : "The pattern has all paths through it.",
    ),
    data.live && ablationButton(name),
    head ? drawPatterns(head) : null,
    why,
  );
}

function patternRows(head) {
  const weights = Array.from(atob(head.pattern), (byte) => (byte.charCodeAt(0) / 255) ** 2);
  if (!head.whole) return [weights];
  return data.words.map((_, to) => weights.slice((to * (to + 1)) / 2, ((to + 1) * (to + 2)) / 2));
}

function drawPatterns(head) {
  const plain = patternRows(head);
  const largest = Math.max(...head.norms) || 1;
  const weighted = plain.map((row) =>
    row.map((weight, from) => (weight * head.norms[from]) / largest),
  );
  const readout = aside(
    head.whole
      ? "Each row is a position that reads. Point at a cell for its weight."
      : "The row that is read.",
  );
  const figure = (rows, caption) => {
    const canvas = element("canvas", {
      width: data.words.length,
      height: rows.length,
      role: "img",
    });
    const context = canvas.getContext("2d");
    const most = Math.max(...rows.map((row) => Math.max(...row))) || 1;
    context.fillStyle = colour("ink");
    context.fillRect(0, 0, canvas.width, canvas.height);
    const image = context.getImageData(0, 0, canvas.width, canvas.height);
    for (let pixel = 0; pixel < image.data.length / 4; pixel++) {
      const weight = rows[Math.floor(pixel / canvas.width)][pixel % canvas.width] ?? 0;
      image.data[4 * pixel + 3] = 255 * Math.sqrt(weight / most);
    }
    context.putImageData(image, 0, 0);
    canvas.setAttribute("aria-label", caption);
    canvas.onmousemove = ({ offsetX, offsetY }) => {
      const row = Math.floor((offsetY / canvas.clientHeight) * rows.length);
      const from = Math.floor((offsetX / canvas.clientWidth) * canvas.width);
      if (plain[row]?.[from] === undefined) return;
      const to = at(head.whole ? row : data.position);
      readout.replaceChildren(to, " reads ", at(from), `: ${plain[row][from].toFixed(2)}`);
    };
    return element("figure", {}, canvas, element("figcaption", {}, caption));
  };
  const both = [figure(plain, "Attention"), figure(weighted, "Value-weighted")];
  return element("div", {}, element("div", { class: "patterns" }, ...both), readout);
}
