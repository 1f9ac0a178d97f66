// One upload: its request, its tile in the overview, and its card. It keeps the settings that it was sent with.

import { drawAnswer } from "./answer.js";
import { drawCommand } from "./command.js";
import { copyOf, fill } from "./dom.js";
import { ask } from "./service.js";
import { OUTCOMES, outcomeOf, percent } from "./words.js";

const AT_ONCE = 3;
const SLOW_SECONDS = 5;
const waiting = [];
let running = 0;

function pump() {
  while (running < AT_ONCE && waiting.length) {
    running += 1;
    waiting.shift()().finally(() => {
      running -= 1;
      pump();
    });
  }
}

function contentOf(file) {
  return file.arrayBuffer().catch(() => {
    throw new Error("This could not be read. It is a folder, or a file that was moved or changed after you chose it.");
  });
}

export class Card {
  // `changed` hears of each new outcome. `madeFor` names the model that an example attack is aimed at.
  constructor(file, changed, madeFor) {
    Object.assign(this, { file, changed, madeFor, element: copyOf("card"), tile: copyOf("tile") });
    for (const parent of [this.element, this.tile]) fill(parent, { ".name": file.name });
    this.part(".remove").ariaLabel = `Remove ${file.name}`;
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  classify(settings) {
    const turn = (this.turn = Symbol());
    const foreign = this.madeFor && settings.model && settings.model !== this.madeFor;
    fill(this.element, { ".asked": "", ".note": foreign && `This attack was made for the ${this.madeFor} model, not for this one.` });
    drawCommand(this.part(".command"), this.file.name, settings);
    this.show("busy", "Classifying…");
    waiting.push(async () => {
      if (this.turn !== turn) return;
      const slow = setTimeout(() => this.turn === turn && this.show("busy", "The service is slow to answer. Still waiting…"), 1000 * SLOW_SECONDS);
      try {
        const route = `v1/classify?${new URLSearchParams({ ...settings, heatmap: "layers" })}`;
        const answer = await ask(route, { method: "POST", body: await contentOf(this.file) });
        if (this.turn === turn) this.answer(answer);
      } catch (error) {
        if (this.turn === turn) this.show("failed", Object.assign(copyOf("failure"), { textContent: error.message }));
      }
      clearTimeout(slow);
    });
    pump();
  }

  answer(answer) {
    const rate = answer.flag ? `, at ${percent(answer.flag.false_alarm_rate)} false alarms` : "";
    fill(this.element, { ".asked": `${answer.model}${rate}` });
    const thumbnail = this.tile.querySelector("img");
    thumbnail.onload = thumbnail.onerror = () => URL.revokeObjectURL(thumbnail.src);
    thumbnail.src = answer.heatmap?.layers.picture ?? URL.createObjectURL(this.file);
    this.show(outcomeOf(answer), drawAnswer(answer), answer.label);
  }

  show(outcome, content, label) {
    this.outcome = this.element.dataset.outcome = this.tile.dataset.outcome = outcome;
    this.part(".content").replaceChildren(content);
    this.part(".again").textContent = outcome === "failed" ? "Try again" : "Ask again";
    fill(this.tile, { ".badge": OUTCOMES[outcome], ".class": label });
    this.changed(this);
  }

  cancel() {
    this.turn = null;
  }
}
