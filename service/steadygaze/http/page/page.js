// The main page's settings, and the ways in which it takes pictures.

import { afterTyping, byId } from "./dom.js";
import { dropped } from "./folders.js";
import { add, cards } from "./overview.js";
import { Unreachable, ask } from "./service.js";
import { percent } from "./words.js";

const RATES = [0.001, 0.005, 0.01, 0.02, 0.05, 0.1];
const ATTACKS = { cifar10: "cat-attacked.png", imagenet: "cat-attacked-imagenet.png" };
let models = [];
let retry;

const chosen = () => models.find((one) => one.model === byId("model").value);

function settings() {
  const [model, rate] = [chosen(), Number(byId("rate").value)];
  return { ...(model && { model: model.model }), ...(model && rate !== model.false_alarm_rate && { false_alarm_rate: rate }) };
}

function say(problem) {
  const model = chosen();
  const classes = model?.labels.length <= 12 ? model.labels.join(", ") : `${model?.labels.length.toLocaleString("en")} classes`;
  byId("status").textContent = problem ?? (model ? `${model.description} Every picture gets one of these: ${classes}.` : "");
  byId("status").classList.toggle("problem", Boolean(problem));
}

function offerRates() {
  const { false_alarm_rate: usual, calibration_images: counts } = chosen();
  const lowest = 1 / (Math.min(...Object.values(counts)) + 1);
  const rates = [...new Set([usual, ...RATES.filter((rate) => rate >= lowest)])].sort((one, other) => one - other);
  byId("rate").replaceChildren(...rates.map((rate) => new Option(percent(rate), rate, false, rate === usual)));
  say();
}

// It goes on trying while the service is down, so that the message ends with the outage.
async function loadModels() {
  clearTimeout(retry);
  try {
    const before = byId("model").value;
    ({ models } = await ask("v1/models"));
    byId("model").replaceChildren(...models.map(({ model }) => new Option(model, model, false, model === before)));
    if (byId("model").value !== before) offerRates();
    say();
    for (const card of cards) if (card.outcome === "failed") card.classify(settings());
  } catch (error) {
    say(error.message);
    if (error instanceof Unreachable) retry = setTimeout(loadModels, 2000);
  }
}

function take(files, madeFor) {
  if (!files.length) return say("That was not a file. Save the picture first, or copy the picture itself.");
  if (models.length) say();
  return add(files, settings, madeFor);
}

async function takeExample(name, madeFor) {
  const picture = await fetch(`page/${name}`).then((response) => response.ok && response.blob(), () => null);
  return picture ? take([new File([picture], name)], madeFor) : loadModels();
}

byId("settings").onsubmit = (event) => event.preventDefault();
afterTyping(byId("key"), loadModels);
byId("model").onchange = offerRates;
byId("pick").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  if (target.files.length) take(target.files);
  target.value = "";
};
byId("clean").onclick = () => takeExample("cat.jpg");
byId("attacked").onclick = () => {
  const model = chosen()?.model === "imagenet" ? "imagenet" : "cifar10";
  takeExample(ATTACKS[model], model);
};
addEventListener("paste", (event) => {
  if (event.clipboardData.files.length || event.target !== byId("key")) take(event.clipboardData.files);
});
addEventListener("dragover", (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
});
addEventListener("dragleave", () => byId("drop").classList.remove("over"));
addEventListener("drop", async (event) => {
  event.preventDefault();
  byId("drop").classList.remove("over");
  const { files, note } = await dropped(event.dataTransfer);
  take(files);
  if (note) say(note);
});
loadModels();
