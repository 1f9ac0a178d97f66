// Draws one answer. The operator can cut it down to its label or its flag, and some models have no heatmaps.

import { copyOf, enlargeable, fill } from "./dom.js";
import { adviceFor, measuresOf, notesOn, percent } from "./words.js";

const VIEWS = { raw: "As sent", smoothed: "Smoothed", squeezed: "Squeezed" };
const PURIFIED_VIEWS = { raw: "As sent", purified: "Smoothed" };

function stack(parent, picture, map) {
  parent.querySelector(".photo").src = picture;
  parent.querySelector(".map").src = map;
  enlargeable(parent.querySelector(".stack"));
}

function drawBar({ label, confidence }) {
  const bar = copyOf("bar");
  fill(bar, { ".class": label, ".share": percent(confidence) });
  bar.querySelector(".fill").style.width = `${100 * confidence}%`;
  return bar;
}

function drawPart({ label, confidence, frame, flag }, place, parts) {
  const tiles = parts.filter((part) => part.frame === frame);
  const where = [frame !== null && `frame ${frame + 1}`, tiles.length > 1 && `tile ${tiles.indexOf(parts[place]) + 1}`];
  const item = document.createElement("li");
  item.textContent = `${where.filter(Boolean).join(", ")}: ${label}, ${percent(confidence)}${flag.flagged ? ", flagged" : ""}`;
  item.classList.toggle("alarm", flag.flagged);
  return item;
}

function drawView([view, title], { views, heatmap: { layers } }) {
  const figure = copyOf("view");
  stack(figure, layers.picture, layers[view] ?? layers.squeezed);
  fill(figure, { figcaption: `${title}: ${views[view].label}, ${percent(views[view].confidence)}` });
  return figure;
}

export function drawAnswer(answer) {
  const body = copyOf("answer");
  const part = (selector) => body.querySelector(selector);
  const [headline, advice] = adviceFor(answer);
  fill(body, { ".label": answer.label ?? "No label", ".headline": headline, ".action": advice, ".notes": notesOn(answer) });
  part(".top").append(...(answer.top ?? []).map(drawBar));
  part(".parts").append(...(answer.parts ?? []).map(drawPart));
  if (answer.flag) fill(body, { ".measures": measuresOf(answer.flag) });
  else part("details").remove();
  if (!answer.heatmap) {
    for (const selector of [".picture", ".sentinel"]) part(selector)?.remove();
    return body;
  }
  stack(part(".picture"), answer.heatmap.layers.picture, answer.heatmap.layers.answer);
  part(".views").append(...Object.entries(answer.views.purified ? PURIFIED_VIEWS : VIEWS).map((view) => drawView(view, answer)));
  const slider = part(".opacity");
  slider.oninput = () => body.style.setProperty("--opacity", slider.value / 100);
  return body;
}
