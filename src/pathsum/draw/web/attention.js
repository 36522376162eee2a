// A head's attention, as maps with the tokens along their sides.

const MOST_LABELS = 20;
const SOURCES_LISTED = 3;

// A row for each position that reads, or only for the one that the target is read at.
function attentionRows(coded, whole) {
  const weights = Array.from(atob(coded), (byte) => (byte.charCodeAt(0) / 255) ** 2);
  if (!whole) return [weights];
  return data.words.map((_, to) => weights.slice((to * (to + 1)) / 2, ((to + 1) * (to + 2)) / 2));
}

function attentionMaps(head, readers) {
  const rows = attentionRows(head.pattern, head.whole);
  if (head.contrast) {
    const [own, other] = data.runs.map(capital);
    return { [own]: rows, [other]: attentionRows(head.contrast, head.whole) };
  }
  if (!head.sizes) return { Attention: rows };
  const { norms, divisors } = head.sizes;
  const weighted = rows.map((row, n) =>
    row.map((weight, from) => (weight * norms[from]) / (divisors?.[readers[n]] ?? 1)),
  );
  return { Attention: rows, "Value-weighted": weighted };
}

// On a long prompt, only some evenly spaced positions get a label.
function axis(name, positions) {
  const every = Math.ceil(positions.length / MOST_LABELS);
  const labels = positions.flatMap((position, n) => {
    if ((positions.length - 1 - n) % every) return [];
    const text = `${position} ${bare(data.words[slot(position)]).trim()}`;
    return [
      element("bdo", { dir: "ltr", style: `--at: ${(100 * (n + 0.5)) / positions.length}%` }, text),
    ];
  });
  return element("div", { class: `axis ${name}` }, ...labels);
}

function drawMap(name, rows, readers) {
  const size = { width: data.words.length, height: rows.length };
  const canvas = element("canvas", { ...size, role: "img", "aria-label": name });
  const image = new ImageData(size.width, size.height);
  const most = Math.max(...rows.map((row) => Math.max(...row))) || 1;
  for (const [n, row] of rows.entries()) {
    for (const [from, weight] of row.entries()) {
      image.data[4 * (n * size.width + from) + 3] = 255 * Math.sqrt(weight / most);
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  const scale = `Each row reads the columns. The strongest is ${most.toFixed(2)}. Point at a cell for its own.`;
  const readout = element("p", { class: "quiet readout" }, scale);
  canvas.onmouseleave = () => fill(readout, scale);
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const row = Math.floor((offsetY / canvas.clientHeight) * size.height);
    const from = Math.floor((offsetX / canvas.clientWidth) * size.width);
    if (rows[row]?.[from] === undefined) return;
    fill(
      readout,
      word(
        `${name}: ${place(readers[row])} reads ${place(data.line[from])} with ${rows[row][from].toFixed(2)}`,
      ),
    );
  };
  const columns = axis("across", data.line);
  return element(
    "div",
    {},
    readout,
    element("div", { class: "map" }, axis("along", readers), canvas, columns),
  );
}

function mostRead(row, to) {
  const ranked = [...row.keys()].sort((a, b) => row[b] - row[a]).slice(0, SOURCES_LISTED);
  const sources = ranked.map((from) => `${place(data.line[from])} ${row[from].toFixed(2)}`);
  return line(word(`From ${place(to)}: ${sources.join(", ")}`));
}

function drawAttention(head, position) {
  const to = head.whole ? position : data.position;
  const readers = head.whole ? data.line : [data.position];
  const maps = attentionMaps(head, readers);
  const holder = element("div");
  const select = (name) => {
    for (const one of buttons) one.setAttribute("aria-pressed", one.textContent === name);
    fill(holder, mostRead(maps[name][readers.indexOf(to)], to), drawMap(name, maps[name], readers));
  };
  const buttons = Object.keys(maps).map((name) => button(name, () => select(name)));
  select(buttons[0].textContent);
  const title = element("h2", {}, "Where it looks");
  return element("div", {}, title, element("div", { class: "bar" }, ...buttons), holder);
}
