// Live mode. The address holds the question and the pattern, and the page follows the address:
// the forms only write to it. So reloading, Back and Forward need nothing of their own.

let first; // the question that the server started with, which fills in what an address lacks
let turn = 0; // counts visits to an address, so that only the latest one draws
let lastPattern = "";
const retyped = new Set(); // the fields that have been typed in since the last question was asked
let progress = null; // "working", or what kept the address from being answered
let refused = null; // the field that was at fault

const keys = () => Object.keys(first);
const questionOf = (read) => Object.fromEntries(keys().map((key) => [key, read(key)]));
const field = (key) => byId("question").elements[key];
const typed = () => questionOf((key) => field(key).value);
// A text box turns every line break into \n.
const same = (a, b) =>
  keys().every((key) => a[key].replace(/\r\n?/g, "\n") === b[key].replace(/\r\n?/g, "\n"));
const patternField = () => byId("pattern").elements.pattern;

function addressed() {
  const given = new URLSearchParams(location.hash.slice(1));
  return [questionOf((key) => given.get(key) ?? first[key]), given.get("pattern") ?? ""];
}

// After the #, which is never sent, so a long prompt is no trouble to the server.
const hashOf = (question, pattern) => `#${new URLSearchParams({ ...question, pattern })}`;

function go(question, pattern = patternField().value.trim()) {
  if (hashOf(question, pattern) !== location.hash)
    history.pushState(null, "", hashOf(question, pattern));
  follow();
}

function fillForms() {
  const [question, pattern] = addressed();
  for (const key of keys()) field(key).value = question[key];
  patternField().value = pattern;
}

async function follow() {
  const [question, pattern] = addressed();
  const own = ++turn;
  retyped.clear();
  if (data && same(question, data.live)) abandon("explain");
  else {
    abandon(...[...requests.keys()].filter((slot) => slot !== "explain"));
    fill(byId("pattern-status"));
    setProgress("working");
    const reply = await ask("explain", question);
    if (own !== turn) return;
    if (!reply || reply.problem)
      return setProgress(reply?.problem ?? "Stopped. Press Explain to ask again.", reply?.field);
    abandon(...requests.keys());
    drawAll(reply);
  }
  setProgress(null);
  await followPattern(pattern, own);
}

async function followPattern(pattern, own) {
  const status = fill(byId("pattern-status"));
  if (pattern && pattern !== lastPattern) showTab("paths");
  lastPattern = pattern;
  if (pattern && pattern !== shown.matching) {
    fill(status, working(button("Stop", () => abandon("sum"))));
    const reply = await ask("sum", { ...data.live, pattern });
    if (own !== turn) return;
    fill(status, reply?.problem && problem(reply.problem));
    if (reply && !reply.problem) drawShown(reply);
  } else {
    abandon("sum");
    if (!pattern && shown !== data) drawShown(data);
  }
  markStale();
}

function setProgress(text, atFault = null) {
  [progress, refused] = [text, atFault];
  for (const key of keys()) field(key).setAttribute("aria-invalid", key === refused);
  markStale();
}

// Results are dimmed whenever a form says something other than what they answer.
function markStale() {
  const stale = !data || !same(typed(), data.live);
  document.body.classList.toggle("stale", stale);
  const differs = shown && patternField().value.trim() !== (shown.matching ?? "");
  byId("paths").classList.toggle("stale", Boolean(differs));
  const isWorking = progress === "working";
  const advice = progress ? "" : " Press Enter to explain the new one.";
  const notice = element(
    "div",
    { class: "notice" },
    isWorking && working(button("Stop", () => abandon("explain"))),
    stale && data && line(`These results are for the earlier question.${advice}`),
  );
  fill(byId("status"), progress && !isWorking && problem(progress), notice.firstChild && notice);
  for (const box of byId("question").querySelectorAll("textarea")) {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight + 2}px`;
  }
}

const blanked = () => (data.live.blank ? Object.keys(data.changes).map(Number) : []);

// A click is about the tokens on screen. It keeps whatever else has been typed, but no refused blank.
function amend(changes) {
  const blank = refused === "blank" && !retyped.has("blank") ? data.live.blank : typed().blank;
  goTo({ ...typed(), ...replyTo(data.live), clicked: data.live.clicked, blank, ...changes });
}

function toggleBlank(position) {
  // Clicks may come faster than answers, so they add to any positions that are being asked for.
  const [asked] = addressed();
  const isListed = asked.prompt === data.live.prompt && /^(\d+(, \d+)*)?$/.test(asked.blank);
  const pending = asked.blank
    .match(/\d+/g)
    ?.map(Number)
    .filter((each) => data.line.includes(each));
  const positions = new Set(progress === "working" && isListed ? pending : blanked());
  if (!positions.delete(position)) positions.add(position);
  const blank = [...positions].sort((a, b) => a - b).join(", ");
  const { metric, edit } = typed();
  amend({ contrast: "", blank, metric: metric === "kl" && !blank && !edit ? "" : metric });
}

function drawReply() {
  byId("replying").hidden = !data.reply;
  if (!data.reply) return;
  const { opening, tokens, finished, explained } = data.reply;
  // Tokens that spell one character together are shown as one, which stands for the first of them.
  const shownTokens = tokens.flatMap((text, n) => {
    if (!text) return [];
    const number = tokens.slice(0, n).findLastIndex(Boolean) + 1;
    const asked = { clicked: `${number}`, target: "", versus: "" };
    const onclick = () => data.live && amend(asked);
    const attributes = {
      id: `reply ${n}`,
      role: "button",
      "aria-pressed": number === explained,
      onclick,
    };
    return [element("span", attributes, text.replaceAll("\n", "↵\n"))];
  });
  const hint = data.live ? " Click a token to explain it." : "";
  fill(byId("reply-hint"), `The reply, always taking the likeliest token (measured).${hint}`);
  fill(
    byId("reply"),
    opening && element("span", { class: "quiet" }, opening),
    ...rove(shownTokens),
    !finished && element("span", { class: "quiet" }, " …"),
  );
}

const replyTo = ({ prompt, system, opening }) => ({ prompt, system, opening });

// A clicked token belongs to one reply. Blanked positions and an opening belong to one prompt,
// unless they were just typed.
function forgetWhatIsOutdated({ target }) {
  retyped.add(target.name);
  if (!(target.name in replyTo({}))) return;
  field("clicked").value = "";
  if (!retyped.has("blank") && /^[-\d., ]+$/.test(field("blank").value)) field("blank").value = "";
  if (target.name === "prompt" && !retyped.has("opening")) field("opening").value = "";
}

function goTo(question) {
  for (const key of keys()) field(key).value = question[key];
  go(question);
}

function goLive(expansion) {
  first = expansion.live;
  for (const id of ["question", "pattern", "blanking", "keep"]) byId(id).hidden = false;
  const [question, pattern] = [byId("question"), byId("pattern")];
  for (const each of question.querySelectorAll(".chat")) each.hidden = !expansion.reply;
  question.addEventListener("input", forgetWhatIsOutdated);
  question.oninput = pattern.oninput = markStale;
  question.onchange = ({ target }) => target.matches("select") && question.requestSubmit();
  question.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (!event.target.matches("textarea")) return;
    event.preventDefault();
    question.requestSubmit();
  };
  question.onsubmit = pattern.onsubmit = (event) => {
    event.preventDefault();
    if (question.reportValidity()) go(typed());
  };
  const visit = () => {
    fillForms();
    follow();
  };
  addEventListener("popstate", visit);
  history.replaceState(null, "", hashOf(...addressed()));
  if (same(addressed()[0], first)) drawAll(expansion);
  visit();
}
