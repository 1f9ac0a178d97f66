// Draws one answer. All text goes in through textContent, so a file's or a class's name is never markup.

const VIEWS = { raw: "As sent", smoothed: "Smoothed", squeezed: "Squeezed" };
const PURIFIED_VIEWS = { raw: "As sent", purified: "Purified" };
const REASONS = { pixels: "fine detail", attention: "the model's reaction", conflict: "a near copy's other answer" };

export function copyOf(template) {
  return document.getElementById(template).content.cloneNode(true);
}

function percent(share) {
  return `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
}

function fill(parent, texts) {
  for (const [selector, text] of Object.entries(texts)) parent.querySelector(selector).textContent = text;
}

function stack(parent, picture, map) {
  parent.querySelector(".photo").src = picture;
  parent.querySelector(".map").src = map;
}

function whatMoved({ label, flag, views }) {
  const attention = label ? `The sentinel's attention on “${label}”` : "The sentinel's attention";
  const differs = views && views.raw.label !== label ? ` On the picture as sent, it answers “${views.raw.label}”.` : "";
  if (flag.kind === "none") return `The sentinel reacts to smoothing and squeezing as it may on a clean picture.${differs}`;
  if (flag.kind === "other") return `The picture looks like an attack, though not by a change of attention.${differs}`;
  if (flag.kind === "attention_shift") return `${attention} moves when the picture is smoothed.${differs}`;
  const lost = flag.attenuation >= 0.005 ? ` is ${percent(flag.attenuation)} weaker than on a smoothed copy, but` : "";
  return `${attention}${lost} stays in about the same place.${differs || " Its scores or the picture's grain are unusual."}`;
}

function howUnusual({ p_value, calibration }) {
  const clean = calibration === "photo" ? "clean photos" : "clean images of the model's own size";
  if (p_value < 1e-4) return `Hardly any ${clean} look this unusual (p = ${p_value.toPrecision(2)}).`;
  const share = p_value < 0.1 ? `About 1 in ${Math.round(1 / p_value).toLocaleString("en")}` : `About ${percent(p_value)} of`;
  return `${share} ${clean} look at least this unusual (p = ${p_value.toPrecision(2)}).`;
}

function drawFlag(box, answer) {
  const { flagged, reasons } = answer.flag;
  box.classList.toggle("raised", flagged);
  fill(box, {
    strong: flagged ? `Flagged by ${reasons.map((reason) => REASONS[reason]).join(" and ")}` : "Not flagged",
    ".moved": whatMoved(answer),
    ".unusual": howUnusual(answer.flag),
    ".caveat": flagged
      ? "This does not prove an attack: noise and unfamiliar pictures raise the flag too."
      : "This does not prove that the picture is clean: an attacker who knows the flag can stay under it.",
  });
}

function drawBar({ label, confidence }) {
  const bar = copyOf("bar");
  fill(bar, { ".class": label, ".share": percent(confidence) });
  bar.querySelector(".fill").style.width = `${100 * confidence}%`;
  return bar;
}

function drawView(view, title, { label, confidence }, layers) {
  const figure = copyOf("view");
  stack(figure, layers.picture, layers[view] ?? layers.squeezed);
  figure.querySelector(".map").alt = `The sentinel's heatmap: ${title}`;
  fill(figure, { ".faint": title, ".class": label, ".share": percent(confidence) });
  return figure;
}

// The operator can cut an answer down to its label, or to its flag. Some models have no heatmaps.
export function drawAnswer(answer, card) {
  const parts = copyOf("answer");
  const part = (selector) => parts.querySelector(selector);
  part(".label").textContent = answer.label ?? "The label is withheld";
  if (answer.flag) drawFlag(part(".flag"), answer);
  else part(".flag").remove();
  if (answer.top) part(".top").append(...answer.top.map(drawBar));
  else part(".top").remove();
  if (!answer.heatmap) {
    for (const selector of [".picture", ".sentinel"]) part(selector).remove();
    return parts;
  }
  const { layers } = answer.heatmap;
  stack(part(".picture"), layers.picture, layers.answer);
  const views = Object.entries(answer.views.purified ? PURIFIED_VIEWS : VIEWS);
  part(".views").append(...views.map(([view, title]) => drawView(view, title, answer.views[view], layers)));
  const slider = part(".opacity");
  slider.oninput = () => card.style.setProperty("--opacity", slider.value / 100);
  slider.oninput();
  return parts;
}
