// The strip of tokens, the tree of families, and the heat map of last writers.

const TOKENS_RANKED = 5;
const NOTHING = "∅";
const FIRST_POSITION = "Idle heads look at position 0, so its value says little about its token.";

// A dot stands for the first bytes of a character, which is shown at its last.
const inText = (token, text) => (/<0x..>"$/.test(token) && !text.trim() ? `${text}·` : text);

function drawTokens() {
  const largest = Math.max(...data.by_token.map(Math.abs));
  const tokens = data.line.map((position, n) => {
    const value = data.by_token[n];
    const attributes = {
      id: `token ${position}`,
      class: "plain",
      title: `${place(position)} adds ${signed(value)}`,
      style: shade(value, largest, 55),
      onclick: () => clickToken(position),
    };
    const other = data.changes[position];
    const shownOther = other ? inText(other, data.running_contrast[n]).trim() || other : NOTHING;
    const change = other !== undefined && element("i", {}, " → ", word(shownOther));
    const own = isOwn(position) ? inText(data.words[n], data.running[n]) : ` ${NOTHING}`;
    const token = element("button", attributes, word(own), change);
    token.classList.toggle("read", data.reads.includes(position));
    token.classList.toggle("answer", position in data.sides);
    return token;
  });
  fill(byId("answers"), word(data.answers));
  fill(byId("tokens"), ...rove(tokens));
  const ranked = data.by_token
    .map((value, n) => ({ value, position: data.line[n] }))
    .filter(({ value }) => value)
    .sort((a, b) => Math.abs(b.value) - Math.abs(a.value))
    .slice(0, TOKENS_RANKED);
  const entry = ({ value, position }) =>
    link(() => clickToken(position), word(place(position)), " ", number(value));
  const rests = !data.ends && ranked.slice(0, 3).some(({ position }) => position === 0);

  fill(
    byId("ranked"),
    element("span", { class: "quiet" }, "Adds most:"),
    ...rove(ranked.map(entry)),
    rests && element("span", { class: "quiet" }, FIRST_POSITION),
  );
}

// The strip shows three lines until it is asked for more. The ranked list says what they hide.
function fitTokens() {
  const strip = byId("tokens");
  const isWhole = strip.classList.contains("whole");
  const isCut = strip.scrollHeight > strip.clientHeight + 2;
  byId("whole").hidden = !isWhole && !isCut;
  byId("whole").textContent = isWhole ? "Fewer tokens ↑" : `All ${data.words.length} tokens ↓`;
  byId("ranked").hidden = byId("whole").hidden && data.by_token.filter(Boolean).length < 2;
}

const isRest = (family) => family.words === "others";
const familyWords = (family) => (isRest(family) ? "the rest of this family" : family.words);
const canGrow = (family) =>
  data.live && !isRest(family) && !family.single && family.name.startsWith("...");

function findFamily(name, family = data.tree) {
  if (family.name === name) return family;
  return family.rows.map((member) => findFamily(name, member)).find(Boolean);
}

// The tree is drawn from `data`, which also holds what is open, so that a saved page has it all.
function drawTree() {
  data.tree.open ??= true;
  fill(byId("tree"), drawFamily(data.tree, null));
  rove([...byId("tree").querySelectorAll(".link")]);
}

// A rest has another pattern whenever its family grows.
const idOf = (family, parent) =>
  isRest(family) ? `rest of ${parent.name}` : `family ${family.name}`;

function drawFamily(family, parent) {
  const opens = family.rows.length > 0 || canGrow(family) || (data.live && isRest(family));
  const setOpen = (open) => {
    if (data.live && isRest(family)) return grow(parent);
    if (open && canGrow(family) && !family.rows.length) return grow(family);
    family.open = open && family.rows.length > 0;
    drawTree();
  };
  const toggle = {
    type: "button",
    id: `toggle ${idOf(family, parent)}`,
    class: "plain toggle",
    tabindex: -1,
    "aria-expanded": Boolean(family.open),
    "aria-label": `Open or close ${familyWords(family)}`,
    onclick: () => setOpen(!family.open),
  };
  const pick = () => {
    choose("family", family.name);
    setOpen(true);
  };
  const name = link(pick, number(family.value), word(familyWords(family)));
  name.id = idOf(family, parent);
  // Right opens and Left closes, or else goes up to the parent.
  name.onkeydown = (event) => {
    if (event.key === "ArrowRight" && opens && !family.open) setOpen(true);
    else if (event.key !== "ArrowLeft") return;
    else if (family.open) setOpen(false);
    else if (parent) byId(idOf(parent)).focus();
    event.preventDefault();
  };
  const members = family.open ? family.rows : [];
  return element(
    "div",
    {},
    element(
      "div",
      { class: "family" },
      opens
        ? element("button", toggle, family.open ? "▾" : "▸")
        : element("span", { class: "toggle" }),
      name,
    ),
    family.problem && warning(family.problem),
    element("div", { class: "members" }, ...members.map((row) => drawFamily(row, family))),
  );
}

function drawHeat() {
  const units = Object.entries(data.writers).flatMap(([name, value]) => {
    const [, layer, head] = name.match(/^[LM](\d+)(?:H(\d+))?$/) ?? [];
    return layer ? [{ name, value, layer: Number(layer), column: head ?? "MLP" }] : [];
  });
  const columns = [...new Set(units.map((unit) => unit.column))];
  const layers = [...new Set(units.map((unit) => unit.layer))];
  const largest = Math.max(0, ...units.map((unit) => Math.abs(unit.value)));
  const at = (row, column) => `grid-area: ${row + 2} / ${column + 2};`;
  const cells = units.map(({ name, value, layer, column }) => {
    const title = `${name}: ${signed(value)}`;
    const style = at(layers.indexOf(layer), columns.indexOf(column)) + shade(value, largest);
    const onclick = () => choose("unit", name);
    return element("button", { class: "plain", title, "aria-label": title, style, onclick });
  });
  byId("heat").style.gridTemplateColumns = `28px repeat(${columns.length}, minmax(22px, 56px))`;
  byId("heat").style.gridAutoRows = layers.length > 16 ? "16px" : "28px";
  fill(
    byId("heat"),
    ...columns.map((column, n) =>
      element("span", { style: at(-1, n) }, column === "MLP" ? column : `H${column}`),
    ),
    ...layers.map((layer, n) => element("span", { style: at(n, -1) }, `L${layer}`)),
    ...rove(cells, columns.length),
  );
  const step = (share) => {
    const swatch = element("span", { class: "swatch", style: shade(share, 1) });
    return element("span", {}, swatch, signed(share * largest));
  };
  fill(byId("scale"), ...[-1, -0.25, -0.04, 0, 0.04, 0.25, 1].map(step));
}
