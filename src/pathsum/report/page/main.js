// `data` is the whole expansion. `shown` is what the picture draws: all of it, or one pattern's paths.

let data;
let shown;

function drawAll(expansion) {
  data = shown = expansion;
  const [token, chance] = data.prediction;
  byId("title").replaceChildren(
    `${data.model} predicts `,
    word(token),
    ` with probability ${chance.toFixed(3)}`,
  );
  const capped = data.capped === null ? "" : `, and ${signed(data.capped)} after the softcap`;
  byId("sum").replaceChildren(
    word(`${data.target[0].toUpperCase()}${data.target.slice(1)}`),
    ` is ${signed(data.total)} (measured${capped}): paths ${signed(data.matched)}`,
    ` and a constant ${signed(data.constant)}, with an error of ${data.error.toExponential(0)}. `,
    element("span", { class: "quiet" }, "Attention, norm divisors and MLP gates are held fixed."),
  );
  setStatus(data.notes.join(" "));
  drawFlow(shown);
  byId("tree").replaceChildren(drawFamily(data.tree, true, null));
  drawHeat();
  drawTokens();
  showNothing();
}

drawAll(JSON.parse(byId("data").textContent));
byId("save").onclick = savePicture;
addEventListener("keydown", (event) => event.key === "Escape" && showNothing());
matchMedia("(prefers-color-scheme: dark)").onchange = () => drawFlow(shown);
if (data.live) goLive();
