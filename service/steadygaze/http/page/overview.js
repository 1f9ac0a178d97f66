// All the cards: their counts, a filter, a tile for each, and the one that is open.

import { Card } from "./card.js";
import { byId } from "./dom.js";
import { OUTCOMES } from "./words.js";

const ORDER = Object.keys(OUTCOMES);
export const cards = [];
let open = null;
let filter = "";
// Until the user opens a card, the page opens the latest upload's most urgent one.
let latest = [];

const byUrgency = (some) => some.toSorted((one, other) => ORDER.indexOf(one.outcome) - ORDER.indexOf(other.outcome));
const shown = () => byUrgency(cards).filter((card) => !filter || card.outcome === filter);

function draw() {
  const count = (outcome) => cards.filter((card) => !outcome || card.outcome === outcome).length;
  if (!count(filter)) filter = "";
  for (const button of byId("counts").children) {
    const { outcome } = button.dataset;
    button.textContent = `${OUTCOMES[outcome] ?? "All"} ${count(outcome)}`;
    button.hidden = !count(outcome) && outcome !== "flagged";
    button.disabled = !count(outcome);
    button.ariaPressed = outcome === filter;
  }
  Object.assign(byId("progress"), { max: cards.length || 1, value: cards.length - count("busy"), hidden: !count("busy") });
  byId("overview").hidden = cards.length < 2;
  const visible = shown();
  open = byUrgency(latest)[0] ?? (visible.includes(open) ? open : visible[0]);
  for (const card of cards) card.tile.ariaPressed = card === open;
  const focused = document.activeElement;
  // Only the tiles that are out of place move, because the browser lays out each moved one again.
  const tiles = byId("tiles");
  for (const [place, { tile }] of visible.entries()) {
    if (tiles.children[place] !== tile) tiles.insertBefore(tile, tiles.children[place] ?? null);
  }
  while (tiles.children.length > visible.length) tiles.lastChild.remove();
  if (byId("open").firstChild !== open?.element) byId("open").replaceChildren(open?.element ?? "");
  if (focused.matches(".tile")) focused.focus({ preventScroll: true });
}

function changed(card) {
  draw();
  if (card.outcome === "busy") return;
  byId("spoken").textContent = card.tile.textContent;
  if (latest.length === 1 && card === open) card.element.scrollIntoView({ block: "nearest" });
}

function remove(card) {
  const visible = shown();
  card.cancel();
  cards.splice(cards.indexOf(card), 1);
  [open, latest] = [visible[visible.indexOf(card) + 1], []];
  draw();
  (open?.part(".remove") ?? byId("pick")).focus();
}

// `settings` gives the model and the rate that are chosen at the time.
export function add(files, settings, madeFor) {
  const added = [...files].map((file) => new Card(file, changed, madeFor));
  [latest, filter] = [added, ""];
  cards.unshift(...added);
  for (const card of added) {
    card.tile.onclick = () => {
      [open, latest] = [card, []];
      draw();
      card.element.scrollIntoView({ block: "nearest" });
    };
    // The second click of a double click would land on the next card's button.
    card.part(".remove").onclick = ({ detail }) => detail > 1 || remove(card);
    card.part(".again").onclick = ({ detail }) => {
      if (card.outcome === "failed") card.classify(settings());
      else if (detail < 2) add([card.file], settings, madeFor);
    };
    card.classify(settings());
  }
  (added.length > 1 ? byId("overview") : added[0].element).scrollIntoView({ block: "nearest" });
}

for (const outcome of ["", ...ORDER]) {
  const button = byId("counts").appendChild(document.createElement("button"));
  button.dataset.outcome = outcome;
  button.onclick = () => {
    [filter, latest] = [outcome, []];
    draw();
  };
}
