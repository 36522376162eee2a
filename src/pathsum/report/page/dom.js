// Small builders. Text always enters as text, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, attributes = {}, ...children) {
  const [svg, name] = tag.startsWith("svg:") ? [true, tag.slice(4)] : [false, tag];
  const made = svg
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) made.addEventListener(key.slice(2), value);
    else made.setAttribute(key, value);
  }
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

const signed = (value) => `${value < -0.0005 ? "−" : "+"}${Math.abs(value).toFixed(3)}`;
const sign = (value) => (value < 0 ? "down" : "up");
const number = (value) => element("span", { class: `value ${sign(value)}` }, signed(value));
const word = (text) => element("bdo", { dir: "ltr" }, text);
const button = (label, onclick) => element("button", { type: "button", onclick }, label);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function shade(value, largest, most = 100) {
  const share = Math.round(most * Math.sqrt(Math.abs(value) / (largest || 1)));
  return `background: color-mix(in srgb, var(--${sign(value)}) ${share}%, var(--band))`;
}

// Tables come from pathsum itself, which has escaped every cell.
function tables(html) {
  const holder = element("div");
  holder.innerHTML = html;
  return holder;
}

// A group is one stop for Tab. Arrow keys move within it, and Enter or Space chooses.
function rove(items, columns = 1) {
  const moves = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: columns, ArrowUp: -columns };
  for (const [index, item] of items.entries()) {
    item.setAttribute("tabindex", index ? -1 : 0);
    item.addEventListener("keydown", (event) => {
      const next = items[index + moves[event.key]];
      if (next) {
        item.setAttribute("tabindex", -1);
        next.setAttribute("tabindex", 0);
        next.focus();
      } else if (event.key === "Enter" || event.key === " ") {
        item.dispatchEvent(new MouseEvent("click"));
      } else return;
      event.preventDefault();
    });
  }
}
