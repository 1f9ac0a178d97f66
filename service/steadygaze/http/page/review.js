// The review page. Judged uploads stay in the list until it is loaded again, so that a slip can be put right.

import { afterTyping, byId, copyOf, enlargeable, fill } from "./dom.js";
import { ask } from "./service.js";
import { measuresOf, percent } from "./words.js";

const VERDICTS = { h: "harmless", a: "attack", u: "unreviewed" };
const STEPS = { ArrowRight: 1, ArrowLeft: -1, j: 1, k: -1 };
let entries = [];
let open = null;
// The card is inert until it shows the open entry's pictures, so that nothing is judged unseen.
const card = byId("open");

function say(text, problem = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("problem", problem);
}

const reporting = (act) => (...given) => act(...given).catch((error) => say(error.message, true));

function drawFigure([caption, source]) {
  const figure = copyOf("figure");
  Object.assign(figure.querySelector("img"), { src: source, alt: caption });
  fill(figure, { figcaption: caption });
  enlargeable(figure.querySelector(".stack"));
  return figure;
}

function drawEvidence(entry, { answer, pictures }) {
  const { raw, purified, squeezed } = answer.views;
  const said = ({ label, confidence }) => `${label}, ${percent(confidence)}`;
  const figures = [
    [answer.parts ? `The most suspicious of ${answer.parts.length} parts` : "The picture", pictures.picture],
    ["Its fine detail, magnified", pictures.residual],
    ["The label's heatmap", pictures.answer],
    [`Undefended, as sent: ${said(raw)}`, pictures.raw],
    [`Undefended, smoothed: ${said(purified ?? squeezed)}`, pictures.purified],
  ];
  const source = [
    `${entry.model} ${entry.model_version}`,
    entry.key && `caller ${entry.key}`,
    new Date(entry.time).toLocaleString(),
    entry.times > 1 && `sent ${entry.times} times`,
    `request ${entry.request_id}, file ${entry.place}`,
    `SHA-256 ${entry.sha256.slice(0, 16)}…`,
  ];
  fill(card, { ".label": said(answer), ".measures": measuresOf(answer.flag), ".source": source.filter(Boolean).join(" · ") });
  card.querySelector(".figures").replaceChildren(...figures.filter(([, picture]) => picture).map(drawFigure));
}

async function show(entry) {
  [open, card.inert] = [entry, true];
  for (const one of entries) {
    one.tile.ariaPressed = one === entry;
    one.tile.dataset.verdict = one.verdict;
    fill(one.tile, { ".badge": one.verdict === "unreviewed" ? `p = ${one.p_value.toExponential(0)}` : one.verdict });
  }
  card.hidden ||= !entry;
  if (!entry) return;
  const top = entry.tile.offsetTop - byId("list").offsetTop;
  byId("list").scrollTo({ top: top - entry.tile.offsetHeight });
  const evidence = await ask(`v1/review/${entry.id}`);
  if (open !== entry) return;
  drawEvidence(entry, evidence);
  card.inert = card.hidden = false;
}

function drawSearch(group) {
  const box = copyOf("search");
  fill(box, { p: group.length > 1 && `${group.length} near copies${group[0].key && ` from ${group[0].key}`}` });
  for (const entry of group) {
    entry.tile = box.querySelector(".tiles").appendChild(copyOf("tile"));
    entry.tile.querySelector("img").src = entry.thumbnail;
    fill(entry.tile, { ".class": entry.label });
    entry.tile.onclick = reporting(() => show(entry).then(() => card.scrollIntoView({ block: "nearest" })));
  }
  return box;
}

function offer(name, values) {
  const select = byId("filters").querySelector(`[name=${name}]`);
  const before = select.value;
  select.replaceChildren(new Option("Any", ""), ...values.filter(Boolean).map((one) => new Option(one, one, false, one === before)));
}

async function load() {
  const filters = [...new FormData(byId("filters"))].filter(([, value]) => value);
  const found = await ask(`v1/review?${new URLSearchParams([...filters, ["limit", 200]])}`);
  ({ entries } = found);
  offer("model", found.models);
  offer("key", found.keys);
  byId("list").replaceChildren(...[...Map.groupBy(entries, (entry) => entry.search).values()].map(drawSearch));
  const count = found.total > entries.length ? `The first ${entries.length} of ${found.total}` : `All ${found.total}`;
  say(found.total ? `${count}, the most suspicious first. The arrow keys move between them.` : "No flagged upload matches.");
  await show(entries[0]);
}

async function act(letter) {
  const entry = open;
  if (!entry || card.inert) return;
  const next = entries[entries.indexOf(entry) + 1];
  card.inert = true;
  try {
    const body = JSON.stringify({ verdict: VERDICTS[letter] });
    const change = letter === "d" ? { method: "DELETE" } : { method: "PATCH", body, headers: { "Content-Type": "application/json" } };
    await ask(`v1/review/${entry.id}`, change);
  } finally {
    if (open === entry) card.inert = false;
  }
  entry.verdict = VERDICTS[letter];
  if (letter === "d") {
    entries.splice(entries.indexOf(entry), 1);
    entry.tile.remove();
  }
  await (next ? show(next) : load());
}

byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").onchange = reporting(async ({ target }) => {
  if (target === byId("key")) return;
  target.blur();
  await load();
});
afterTyping(byId("key"), reporting(() => load().then(() => byId("key").blur())));
for (const button of document.querySelectorAll("[data-key]")) {
  button.onclick = reporting(async ({ detail }) => detail > 1 || act(button.dataset.key));
}
addEventListener("keydown", reporting(async (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey || byId("large").open) return;
  const letter = event.key.toLowerCase();
  if (event.key in STEPS) await show(entries[entries.indexOf(open) + STEPS[event.key]] ?? open);
  else if (!event.repeat && (letter in VERDICTS || letter === "d")) await act(letter);
}));
reporting(load)();
