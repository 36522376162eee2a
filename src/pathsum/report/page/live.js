// Live mode: questions for the server that made this page.

let waiting = 0;

function setStatus(text, failed = false) {
  byId("status").textContent = text;
  byId("status").className = failed ? "failed" : "quiet";
}

// The answer, or null if there is none or the prompt has changed since.
async function ask(action, details = {}, question = data.live) {
  const asked = data.live;
  waiting += 1;
  setStatus("Working…");
  try {
    const response = await fetch(`/${action}${location.search}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ ...question, ...details }),
    });
    const reply = await response.json();
    if (reply.problem) throw new Error(reply.problem);
    if (waiting === 1) setStatus("");
    return action === "explain" || asked === data.live ? reply : null;
  } catch (error) {
    setStatus(error instanceof TypeError ? "The server has stopped." : error.message, true);
    return null;
  } finally {
    waiting -= 1;
  }
}

async function answer(holder, action, details) {
  const reply = await ask(action, details);
  if (reply) holder.replaceChildren(tables(reply.html));
}

function ablationButton(site) {
  const result = element("div");
  const run = button(`Zero ${site} in the real model`, () => answer(result, "ablate", { site }));
  return element("div", {}, run, result);
}

function swapForm(position) {
  const result = element("div");
  const token = element("input", { name: "token", size: 10, required: "" });
  const onsubmit = (event) => {
    event.preventDefault();
    answer(result, "swap", { position, token: token.value });
  };
  const fields = [element("label", {}, "Swap it for", token), element("button", {}, "Swap")];
  return element("div", {}, element("form", { onsubmit }, ...fields), result);
}

function goLive() {
  const [question, pattern] = [byId("question"), byId("pattern")];
  question.hidden = pattern.hidden = false;
  for (const [key, value] of Object.entries(data.live)) question.elements[key].value = value;
  question.onsubmit = async (event) => {
    event.preventDefault();
    const reply = await ask("explain", {}, Object.fromEntries(new FormData(question)));
    if (reply) drawAll(reply);
  };
  pattern.onsubmit = async (event) => {
    event.preventDefault();
    const text = pattern.elements.pattern.value.trim();
    const reply = text ? await ask("sum", { pattern: text }) : data;
    if (!reply) return;
    shown = reply;
    drawFlow(shown);
    if (text) show([number(reply.matched), "this family"], text, null, tables(reply.html));
    else showNothing();
  };
}
