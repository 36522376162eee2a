// Small builders. Text always enters as text, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, attributes = {}, ...children) {
  const made = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) made.addEventListener(key.slice(2), value);
    else made.setAttribute(key, value);
  }
  return fill(made, ...children);
}

// A child that is false or missing is left out, so that one can follow a condition and &&.
function fill(holder, ...children) {
  holder.replaceChildren(...children.filter((child) => child || child === 0));
  return holder;
}

const MOST_DIGITS = 6;
let digits = 3;

// Only rounding error reads as zero. `in_digits` in marks.py has the same rule.
function signed(value) {
  const size = Math.abs(value);
  const inLastDigits = size * 10 ** digits;
  if (inLastDigits < 0.01) return `+${(0).toFixed(Math.min(digits, MOST_DIGITS))}`;
  let text = size.toFixed(Math.min(digits, MOST_DIGITS));
  if (inLastDigits < 0.5) text = size.toExponential(0);
  else if (digits > MOST_DIGITS) text = size.toExponential(2);
  return `${value < 0 ? "-" : "+"}${text}`.replaceAll("-", "−");
}

const sign = (value) => (value < 0 ? "down" : "up");
const total = (items) => items.reduce((sum, item) => sum + item.value, 0);
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const bare = (token) => token.replace(/^"(.*)"$/, "$1").replaceAll('\\"', '"');
// A position is a number, or a name such as "c4" for a token that only the contrast has.
const slot = (position) => data.line.indexOf(position);
const isOwn = (position) => typeof position === "number";
const place = (position) => `${position}:${data.words[slot(position)]}`;

const number = (value) => element("span", { class: `value ${sign(value)}` }, signed(value));

const line = (...children) => element("p", {}, ...children);
const quiet = (...children) => element("p", { class: "quiet" }, ...children);
const warning = (text) => element("p", { class: "warning" }, word(text));
const button = (text, onclick) => element("button", { type: "button", onclick }, text);
const link = (onclick, ...children) =>
  element("button", { type: "button", class: "plain link", onclick }, ...children);

const restLine = (value, words) =>
  element("p", { class: "rest" }, number(value), element("span", { class: "quiet" }, words));

// The first few items, and one line for the others, which opens.
function firstFew(items, entry, most) {
  if (items.length <= most + 1) return items.map(entry);
  const others = items.slice(most);
  const summary = element("summary", {}, restLine(total(others), `${others.length} more ▾`));
  return [
    ...items.slice(0, most).map(entry),
    element("details", {}, summary, ...others.map(entry)),
  ];
}

// Text that may hold tokens. One in quotes keeps its spaces and stays on a line, and one that runs
// from right to left does not reorder its neighbours.
function word(text) {
  const pieces = text.split(/("(?:\\.|[^"\\]){1,24}")/);
  const kept = pieces.map((piece, n) =>
    n % 2 ? element("span", { class: "token" }, piece) : piece,
  );
  return element("bdo", { dir: "ltr" }, ...kept);
}

function shade(value, largest, most = 100) {
  const share = Math.round(most * Math.sqrt(Math.abs(value) / (largest || 1)));
  return `background: color-mix(in srgb, var(--${sign(value)}) ${share}%, var(--band))`;
}

// Tables come from pathsum itself, which has escaped every cell.
function tables(html) {
  const holder = element("div", { class: "tables" });
  holder.innerHTML = html;
  return holder;
}

// The items are one stop for Tab. Arrow keys move among them, and Enter or Space chooses.
function rove(items, columns = 1) {
  const moves = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: columns, ArrowUp: -columns };
  let [stop] = items;
  for (const [index, item] of items.entries()) {
    item.setAttribute("tabindex", index ? -1 : 0);
    item.addEventListener("focus", () => {
      stop.setAttribute("tabindex", -1);
      item.setAttribute("tabindex", 0);
      stop = item;
    });
    item.addEventListener("keydown", (event) => {
      if (event.defaultPrevented) return;
      const next = items[index + moves[event.key]];
      if (next) next.focus();
      else if (event.key === "Enter" || event.key === " ") {
        item.dispatchEvent(new MouseEvent("click", { shiftKey: event.shiftKey }));
      } else return;
      event.preventDefault();
    });
  }
  return items;
}

// An element, or the one with its id that has been drawn in its place.
const current = (item) => (item?.isConnected ? item : byId(item?.id));

// When what has the focus is drawn again it keeps it. When it goes, `fallback` says what gets it.
function keepFocus(fallback) {
  let focused = null;
  addEventListener("focusin", ({ target }) => {
    focused = target;
  });
  addEventListener("pointerdown", () => {
    focused = null;
  });
  new MutationObserver(() => {
    if (!focused || focused.isConnected || document.activeElement !== document.body) return;
    (current(focused) ?? fallback())?.focus({ preventScroll: true });
  }).observe(document.body, { childList: true, subtree: true });
}
