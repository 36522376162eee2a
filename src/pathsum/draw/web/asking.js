// Requests to the server that made this page, and the parts of the side panel that make them.

// The request that is out in each slot. A new one takes its place, and the server drops the old.
const requests = new Map();

// Gives the reply, which may be a `problem`, or null if the request was abandoned.
function ask(action, fields, slot = action) {
  const body = JSON.stringify(fields);
  if (requests.get(slot)?.body === body) return requests.get(slot).reply;
  abandon(slot);
  const controller = new AbortController();
  const reply = post(action, body, controller.signal).then((found) => {
    if (controller.signal.aborted) return null;
    requests.delete(slot);
    return found;
  });
  requests.set(slot, { body, controller, reply });
  return reply;
}

async function post(action, body, signal) {
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(`/${action}${location.search}`, {
      method: "POST",
      headers,
      body,
      signal,
    });
    return await response.json();
  } catch (error) {
    const failed = error instanceof SyntaxError;
    return {
      problem: failed
        ? "The server failed, and its terminal says why. Change the question, or start it again."
        : "The server has stopped. Start pathsum view --serve again, and open its new address. Save page still keeps what is on screen.",
    };
  }
}

function abandon(...slots) {
  for (const slot of slots) {
    requests.get(slot)?.controller.abort();
    requests.delete(slot);
  }
}

const working = (...more) => element("p", { class: "working" }, "Working… ", ...more);

function problem(text) {
  // What follows the first line may be a table, or a caret under a pattern.
  const [first, ...more] = text.split("\n");
  return element(
    "div",
    { class: "problem" },
    warning(first),
    more.length > 0 && element("pre", {}, word(more.join("\n"))),
  );
}

function drawAnswer(holder, reply) {
  if (reply.problem) return fill(holder, problem(reply.problem));
  return fill(holder, ...(reply.notes ?? []).map(warning), tables(reply.html));
}

function answerBox(action) {
  const reply = chosen.answers[action];
  return reply ? drawAnswer(element("div"), reply) : element("div");
}

async function answer(holder, action, details) {
  const { answers } = chosen;
  fill(holder, working());
  const reply = await ask(action, { ...data.live, ...details });
  if (reply) {
    answers[action] = reply;
    drawAnswer(holder, reply);
  } else if (!requests.has(action)) fill(holder);
}

function ablation(site) {
  const result = answerBox("ablate");
  if (!data.live) return result;
  const text = data.test.replace("{}", site);
  const run = button(`${text} in the real model`, () => answer(result, "ablate", { site }));
  const explain = button("Explain this experiment", () => {
    const { contrast, blank } = data.live;
    amend({ contrast, blank, edit: site });
  });
  return element("div", {}, element("div", { class: "bar" }, run, explain), result);
}

function tokenActions(position) {
  const result = answerBox("swap");
  if (!data.live) return result;
  const blank = button(blanked().includes(position) ? "Put it back" : "Blank it", () =>
    toggleBlank(position),
  );
  const token = element("input", { name: "token", size: 8, required: "" });
  const onsubmit = (event) => {
    event.preventDefault();
    answer(result, "swap", { position, token: token.value });
  };
  // A swap compares the frozen run with the real one, and a contrast has no frozen run.
  const swap = data.ends
    ? []
    : [element("label", {}, "Swap it for", token), element("button", {}, "Swap")];
  return element("div", {}, element("form", { class: "bar", onsubmit }, blank, ...swap), result);
}

// Members come largest first, so those on show keep their places, and stay open if they were.
async function grow(family) {
  const own = family.rows.filter((member) => !isRest(member));
  const fields = { ...data.live, pattern: family.name, shown: own.length };
  byId("tree").setAttribute("aria-busy", true);
  const reply = await ask("open", fields, `open ${family.name}`);
  byId("tree").removeAttribute("aria-busy");
  if (!reply) return;
  family.problem = reply.problem;
  if (!reply.problem) {
    family.rows = [...own, ...reply.rows.slice(own.length)];
    family.open = family.rows.length > 0;
    family.single = !family.open;
    // A rest that was chosen is now a smaller one.
    if (chosen?.kind === "family" && !findFamily(chosen.key)) showChoice("family", family.name);
  }
  drawTree();
}
