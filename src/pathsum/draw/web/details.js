// The side panel: what a click on a path, a head, a token or a family shows.
//
// Each kind of choice gives its `words`, a `body`, and tests of the `paths`, `nodes` and `edges`
// that it lights up.

const MOST_LISTED = 6;
const NO_PATTERN =
  "This is a Gated DeltaNet head. It writes to a memory and reads from it, and has no attention pattern.";
const PANELS = {
  node: nodePanel,
  edge: edgePanel,
  path: pathPanel,
  unit: unitPanel,
  token: tokenPanel,
  family: familyPanel,
  pattern: patternPanel,
};

// `answers` are the server's, by action. The whole choice is plain data, which a saved page keeps.
let chosen = null;
let panel = null;

let pressed = {}; // the latest click: whether a key made it, and its `item` if that is not in the panel
let opener = null; // the item whose panel is open

function showChoice(kind, key, answers = {}) {
  chosen = kind ? { kind, key, answers } : null;
  panel = kind ? PANELS[kind](key) : null;
  fill(byId("details"), ...(panel?.body ?? guide()));
  document.body.classList.toggle("choosing", Boolean(panel));
  byId("side").scrollTop = 0;
  highlight(".ribbon", (n) => panel?.paths?.(shown.paths[n]));
  mark(".stop", (n) => panel?.stops?.(shown.flow.nodes[n]));
  highlightGraph();
}

function notePress({ target, detail }) {
  const control = target.closest('main :is(button, [role="button"])');
  pressed = { byKey: !detail, item: control ?? target.edge };
}

// A key takes the focus on to the panel, and Escape brings it back.
function choose(kind, key) {
  showChoice(kind, key);
  opener = pressed.item ?? opener;
  // In a narrow window the panel rises from the bottom, and must not cover what was chosen.
  if (pressed.item) current(opener)?.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (pressed.byKey || !pressed.item) {
    (byId("details").querySelector("button") ?? byId("close")).focus({ preventScroll: true });
  }
}

const wayBack = () => current(opener) ?? byId("tabs").querySelector('[aria-selected="true"]');

function clearChoice() {
  if (byId("side").contains(document.activeElement)) wayBack().focus();
  showChoice(null);
}

function cueMore() {
  const side = byId("side");
  const below =
    byId("details").getBoundingClientRect().bottom - side.getBoundingClientRect().bottom;
  byId("more").hidden = below < 8;
}

function guide() {
  const others = Object.entries(data.ports)
    .slice(3)
    .map(([port, name]) => `${name} (${port})`);
  const ports =
    "A path enters a head by its query (Q), which changes where it looks; by its keys (K), which change what draws it; or by its values (V), which it moves." +
    (others.length ? ` Some heads of this model also have a ${others.join(", a ")}.` : "");
  return [
    element("h2", {}, "Choose a node, a ribbon or a token"),
    quiet(
      "A path starts at a token, is moved along by attention heads, and ends at the target. Each has an exact value, and together with any constant they add up to what the model really gave.",
    ),
    quiet(
      "L9H9 is head 9 of layer 9, and M9 is that layer's MLP. @14 is the position that it writes to.",
    ),
    data.ends && quiet(ports),
    quiet("Tab and the arrow keys work too. Enter chooses and comes here, and Escape goes back."),
  ];
}

// A pattern only ever appears here, beside its own value.
function patternSum(value, words, pattern) {
  const code = element("code", { class: "wide" }, pattern);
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
  const title = element("h2", {}, number(value), word(words));
  return element(
    "div",
    { class: "pattern-sum" },
    title,
    element("div", { class: "bar" }, code, copy),
  );
}

function pathPanel(name) {
  const path = shown.paths.find((one) => one.name === name);
  const parts = Object.entries(path.parts).map(([part, value]) => `${part} ${signed(value)}`);
  const pushes = (path.value < 0 ? ["down", "up"] : ["up", "down"])
    .filter((way) => path[way])
    .map((way) => line(`It pushes ${way} most: `, word(path[way])));
  const factors =
    path.weight > 0 &&
    `Attention ${path.weight.toFixed(3)} × what it moves ${signed(path.value / path.weight)}`;
  return {
    words: name,
    paths: (other) => other === path,
    body: [
      patternSum(path.value, path.words, name),
      data.ends && quiet(`Attention is given as (${data.runs.join(" | ")}).`),
      ...path.story.map((sentence) => line(word(sentence))),
      factors && line(`${factors} = ${signed(path.value)}`),
      parts.length > 1 && line(`By what it starts from: ${parts.join(", ")}`),
      ...pushes,
    ],
  };
}

// `whole` is the sum of all such paths, drawn or not.
function drawnAmong(isMember, whole) {
  const own = shown.paths.filter(isMember);
  const among = shown.matching ? `drawn for ${shown.matching}` : "drawn";
  return [
    element("h2", {}, `It has ${own.length} of the ${shown.paths.length} paths ${among}`),
    ...firstFew(own, pathLine, MOST_LISTED),
    restLine(whole - total(own), "its paths that are not drawn"),
  ];
}

function familyPanel(name) {
  const family = findFamily(name);
  const [, tail] = name.match(/^\.\.\.(@c?\d+ > .*)$/) ?? [];
  const paths = (path) => path.name === name || (tail && path.name.endsWith(tail));
  const listed = isRest(family) || name === "..." ? [] : drawnAmong(paths, family.value);
  return {
    words: name,
    paths,
    body: [patternSum(family.value, familyWords(family), name), ...listed],
  };
}

function patternPanel(pattern) {
  return { body: [patternSum(shown.matched, "all paths that match", pattern), tables(shown.html)] };
}

function clickToken(position) {
  if (byId("blanking").firstChild.checked) toggleBlank(position);
  else choose("token", position);
}

function tokenPanel(position) {
  const paths = (path) => path.nodes[0].position === position && path.nodes[0].name !== "length";
  const words = `all that flows from ${place(position)}`;
  const other = data.changes[position];
  const side = data.sides[position];
  const value = data.by_token[slot(position)];
  const isSeen = slot(position) <= slot(data.position) || data.reads.includes(position);
  const isSource = isSeen && (!data.ends || other !== undefined || value);
  const reason = isSeen ? "is the same in both runs" : "comes after the position that is read";
  return {
    words,
    paths,
    stops: (stop) => !stop.name && stop.position === position,
    nodes: (member) => member === `input@${position}`,
    body: [
      isSource
        ? patternSum(value, words, `${data.source}@${position} > ...`)
        : element("h2", {}, word(`${place(position)} ${reason}, so no path starts at it`)),
      other && isOwn(position) && line("The contrast has ", word(other), " here."),
      other === null && line("The contrast has no token here."),
      !isOwn(position) && line("Only the contrast has this token."),
      side && line(`It is a token ${side}, and is run after the prompt to read what follows it.`),
      position === 0 && !data.ends && quiet(FIRST_POSITION),
      position <= data.position && tokenActions(position),
      ...(isSource ? drawnAmong(paths, value) : []),
    ],
  };
}

const wholeUnit = (step) => step.name.split(":")[0];

// A step is a unit, perhaps with a port and a position: L8H6, or L8H6:V@14.
function unitPanel(step) {
  const [, name, position] = step.match(/^([^:@]+)[^@]*(?:@(c?\d+))?$/);
  const isStep = (node) => (position ? `${node.name}@${node.position}` : wholeUnit(node)) === step;
  const through = (value, what) =>
    value !== undefined && patternSum(value, `all paths through ${what}`, `... > ${what} > ...`);
  return {
    words: `paths through ${step}`,
    paths: (path) => path.nodes.some(isStep),
    stops: (stop) => stop.name && isStep(stop),
    nodes: (member) =>
      position ? member === `${name}@${position}` : member.startsWith(`${name}@`),
    body: [
      through(shown.steps[step], step),
      through(data.through[name], name),
      ...aboutUnit(
        name.replace("weights > ", ""),
        data.line.find((each) => String(each) === position),
      ),
    ],
  };
}

function aboutUnit(name, position) {
  const head = data.heads[name];
  const direct = data.writers[name];
  const to = position ?? head?.look ?? data.position;
  const over = data.reads.length > 1 ? " over all the positions read" : "";
  return [
    direct !== undefined &&
      data.reads.includes(position ?? data.position) &&
      element(
        "p",
        { class: "sentence" },
        `Straight to the target, with no later head or MLP, ${name} adds ${signed(direct)}${over}.`,
      ),
    isOwn(position ?? 0) && ablation(position === undefined ? name : `${name}@${position}`),
    head && !data.ends && whyItLooks(name, to),
    head && drawAttention(head, to),
    !head && /^L\d+H\d+$/.test(name) && quiet(NO_PATTERN),
  ];
}

function whyItLooks(name, to) {
  const head = data.heads[name];
  const holder = answerBox("why");
  if (head.why[to]) fill(holder, tables(head.why[to]));
  else if (data.live) answer(holder, "why", { head: name, to });
  else if (!chosen.answers.why)
    fill(
      holder,
      quiet(
        "A saved page says why a head looks there only for those on the graph. For this one, use live mode or pathsum attention.",
      ),
    );
  return holder;
}
