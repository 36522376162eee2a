// Where an answer came from. Every number is listed for each word, and those of a stretch add up.

const data = JSON.parse(byId("data").textContent);
const SOURCES_LISTED = 5;
const HEADS_LISTED = 6;
const LONGEST_EXCERPT = 90;

let stretch; // the first and last of the words that are chosen
let anchor = 0;
let dragging = false;
let source = null;

const within = (values) => values.slice(stretch[0], stretch[1] + 1).reduce((a, b) => a + b, 0);
const bySize = (a, b) => Math.abs(b.value) - Math.abs(a.value);
const isWhole = () => stretch[0] === 0 && stretch[1] === data.words.length - 1;

function excerpt(text) {
  const letters = [...text.trim().replace(/\s+/g, " ")];
  const more = letters.length > LONGEST_EXCERPT ? "…" : "";
  return element("bdi", {}, letters.slice(0, LONGEST_EXCERPT).join("") + more);
}

function chooseWords(first, last = first) {
  stretch = [Math.min(first, last), Math.max(first, last)];
  draw();
}

function chooseSource(number) {
  if (number === null && byId("side").contains(document.activeElement)) pieces[source].focus();
  source = number;
  draw();
  if (number !== null) pieces[number].scrollIntoView({ block: "nearest" });
}

function wordButton({ text }, n) {
  const press = ({ shiftKey }) => {
    if (!shiftKey) anchor = n;
    chooseWords(anchor, n);
  };
  const attributes = {
    role: "button",
    onmousedown: (event) => {
      dragging = true;
      press(event);
    },
    onmouseenter: () => dragging && chooseWords(anchor, n),
    // A key's click has no count. The mouse has acted already, when it went down.
    onclick: (event) => event.detail || press(event),
    ondblclick: () => {
      const { sentence } = data.words[n];
      const sentences = data.words.map((each) => each.sentence);
      chooseWords(sentences.indexOf(sentence), sentences.lastIndexOf(sentence));
    },
  };
  return element("span", attributes, text);
}

function drawSum(shares) {
  const [own, bare] = data.ends.map(within);
  const routing = data.routing ? within(data.routing) : 0;
  const parts = [
    `pieces ${signed(total(shares))}`,
    data.routing && `routing ${signed(routing)}`,
    `length ${signed(own - bare - total(shares) - routing)}`,
  ];
  const subject = isWhole() ? "The answer's log-probability" : "The log-probability of those words";
  const little = !isWhole() && own - bare < data.little;
  fill(
    byId("sum"),
    `${subject} is ${signed(own)} with the context and ${signed(bare)} without (measured). `,
    `The difference of ${signed(own - bare)} is exactly: ${parts.filter(Boolean).join(", ")}. `,
    little && element("b", {}, "They owe the context little or nothing."),
  );
}

function drawContext(shares) {
  // Words that the context hardly moved must not be shaded as darkly as those that it did.
  const largest = Math.max(data.little, ...shares.map(({ value }) => Math.abs(value)));
  const tint = (value) => shade(value * (Math.abs(value) / largest), largest, 55);
  for (const { value, n } of shares) {
    pieces[n].setAttribute("style", tint(value));
    pieces[n].title = `Piece ${n}: ${signed(value)}`;
    pieces[n].setAttribute("aria-current", n === source);
  }
  const step = (part) => {
    const swatch = element("span", { class: "swatch", style: tint(part * largest) });
    return element("span", {}, swatch, signed(part * largest));
  };
  fill(byId("scale"), ...[-1, 0, 0.5, 1].map(step));
}

function drawLargest(shares) {
  const entry = ({ value, n }) => {
    const { text, falls } = data.pieces[n];
    const fall = falls && element("span", { class: "quiet" }, ` fall ${signed(within(falls))}`);
    const made = link(() => chooseSource(n), number(value), `${n}: `, excerpt(text), fall);
    made.id = `source ${n}`;
    return line(made);
  };
  fill(
    byId("largest"),
    element("h2", {}, "Largest sources"),
    ...firstFew(shares.toSorted(bySize), entry, SOURCES_LISTED),
    quiet(data.method),
    source === null && quiet("Choose a source to see its heads."),
  );
}

function headLines({ all, largest }, share) {
  const heads = Object.entries(largest).map(([name, values]) => ({ name, value: within(values) }));
  const listed = heads.sort(bySize).slice(0, HEADS_LISTED);
  const rows = [
    ...listed,
    { name: "other heads", value: within(all) - total(listed) },
    { name: "by way of other tokens", value: share - within(all) },
  ];
  const widest = Math.max(...rows.map(({ value }) => Math.abs(value))) || 1;
  const bar = (value) => {
    const style = `width: ${(100 * Math.abs(value)) / widest}%; ${shade(value, Math.abs(value))}`;
    return element("span", { class: "length", style });
  };
  const cells = rows.flatMap(({ name, value }) => [
    number(value),
    element("span", {}, name),
    bar(value),
  ]);
  return [
    element("div", { id: "heads" }, ...cells),
    quiet(
      "Each head reads this piece from the answer's own positions. The rest reaches other tokens " +
        "first. The rows add up to the share.",
    ),
  ];
}

function drawSource() {
  document.body.classList.toggle("choosing", source !== null);
  if (source === null) return fill(byId("source"));
  const { text, values, falls, heads, document: name } = data.pieces[source];
  const fall = falls
    ? `Really removing it costs ${signed(within(falls))} (measured).`
    : "It was not removed as a check.";
  fill(
    byId("source"),
    element("h2", {}, `Piece ${source}`, name && ` of ${name}`),
    line(excerpt(text)),
    line(`Its share is ${signed(within(values))} (exact). ${fall}`),
    element("h2", {}, "The heads that brought it"),
    ...(heads ? headLines(heads, within(values)) : [quiet("Only larger pieces were followed.")]),
  );
}

function draw() {
  for (const [n, each] of words.entries())
    each.setAttribute("aria-pressed", !isWhole() && stretch[0] <= n && n <= stretch[1]);
  byId("whole-answer").disabled = isWhole();
  const shares = data.pieces.map(({ values }, n) => ({ value: within(values), n }));
  drawSum(shares);
  drawContext(shares);
  drawLargest(shares);
  drawSource();
}

const words = rove(data.words.map(wordButton));
const pieces = rove(
  data.pieces.map(({ text }, n) =>
    element("span", { role: "button", onclick: () => chooseSource(n) }, text),
  ),
);

function start() {
  const titled = pieces.flatMap((piece, n) => {
    const name = data.pieces[n].document;
    const isNew = name && name !== data.pieces[n - 1]?.document;
    return [isNew && element("h2", { class: "quiet" }, name), piece];
  });
  const wholeAnswer = () => chooseWords(0, words.length - 1);
  fill(byId("title"), data.verdict && warning(data.verdict), data.title);
  fill(byId("prompt"), "Prompt: ", element("bdi", {}, data.prompt));
  fill(
    byId("hint"),
    "Click or drag to choose words. Shift extends, and a double click takes a sentence.",
  );
  fill(byId("answer"), ...words);
  fill(byId("context"), ...titled);
  fill(byId("remarks"), ...data.backups.map((text) => line(text)), ...data.notes.map(warning));
  byId("whole-answer").onclick = wholeAnswer;
  byId("close").onclick = () => chooseSource(null);
  addEventListener("mouseup", () => {
    dragging = false;
  });
  addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") return;
    if (source === null) wholeAnswer();
    else chooseSource(null);
  });
  keepFocus(() => pieces[source]);
  document.title = `Sources · ${data.model} · pathsum`;
  wholeAnswer();
}

start();
