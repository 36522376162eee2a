// The tree of families, the heat map of last writers, and the strip of tokens.

function drawFamily(family, open, parent) {
  const holder = element("div");
  const members = element("div", { class: "members" });
  const others = family.words === "others";
  // In live mode any family can be opened, and a family's others give up more of its members.
  const grows = data.live && !family.rows.length && (others || family.name.startsWith("..."));
  const toggle = element("button", { type: "button", class: "plain toggle" });
  const setOpen = (value) => {
    members.hidden = !value;
    toggle.textContent = value ? "▾" : "▸";
    toggle.setAttribute("aria-expanded", value);
    toggle.setAttribute("aria-label", `Open or close ${family.words}`);
  };
  const self = {
    async grow() {
      const grown = await ask("open", { pattern: family.name });
      if (!grown) return;
      const redrawn = drawFamily(grown, true, parent);
      holder.replaceWith(redrawn);
      redrawn.querySelector("button").focus();
    },
  };
  const opens = grows || family.rows.length > 0;
  setOpen(open && family.rows.length > 0);
  toggle.onclick = () => (grows ? (others ? parent : self).grow() : setOpen(members.hidden));
  const pick = { type: "button", class: "plain pick", onclick: () => chooseFamily(family) };
  members.append(...family.rows.map((member) => drawFamily(member, false, self)));
  holder.append(
    element(
      "div",
      { class: "family" },
      opens ? toggle : element("span", { class: "toggle" }),
      element("button", pick, number(family.value), word(family.words)),
    ),
    members,
  );
  return holder;
}

function drawHeat() {
  const names = Object.keys(data.writers).filter((name) => name !== "input");
  const largest = Math.max(...names.map((name) => Math.abs(data.writers[name])));
  const layerOf = (name) => Number.parseInt(name.slice(1), 10);
  const first = names.filter((name) => layerOf(name) === 0);
  const cells = names.map((name) => {
    const title = `${name}: ${signed(data.writers[name])}`;
    const style = shade(data.writers[name], largest);
    const onclick = () => chooseUnit(name);
    return element("button", { class: "plain", title, "aria-label": title, style, onclick });
  });
  rove(cells, first.length);
  const caption = (text) => element("span", {}, text);
  byId("heat").style.gridTemplateColumns = `24px repeat(${first.length}, minmax(0, 1fr))`;
  byId("heat").replaceChildren(
    caption(""),
    ...first.map((name) => caption(name.startsWith("M") ? "MLP" : name.split("H")[1])),
    ...cells.flatMap((cell, index) =>
      index % first.length ? [cell] : [caption(`L${layerOf(names[index])}`), cell],
    ),
  );
}

function drawTokens() {
  const largest = Math.max(...data.by_token.map(Math.abs));
  const tokens = data.words.map((text, position) => {
    const value = data.by_token[position] ?? 0;
    const attributes = {
      class: "plain",
      title: `${position}: ${signed(value)}`,
      style: shade(value, largest, 55),
      onclick: () => chooseToken(position),
    };
    return element("button", attributes, word(text.replace(/^"|"$/g, "")));
  });
  rove(tokens);
  byId("tokens").replaceChildren(...tokens);
}
