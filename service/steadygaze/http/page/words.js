// An answer in plain words: what happened, which label to believe, and what to do.

export const OUTCOMES = {
  flagged: "Flagged",
  unsure: "Unsure",
  passed: "Not flagged",
  unchecked: "Label only",
  failed: "Failed",
  busy: "Waiting",
};
export const REASONS = { pixels: "fine detail", attention: "the model's reaction", conflict: "a near copy's other label" };

export function percent(share) {
  return `${Number((100 * share).toFixed(share < 0.1 ? 1 : 0))}%`;
}

export function outcomeOf({ label, flag, unsure }) {
  if (flag?.flagged || label === null) return "flagged";
  if (!flag) return "unchecked";
  return unsure ? "unsure" : "passed";
}

function whichLabel({ label, flag, defence, views }) {
  if (label === null) return "This service withholds the label of such a picture.";
  if (flag.reasons.includes("conflict")) return "A nearly identical picture got another label, so do not rely on this one.";
  if (defence === "adversarial_training") return "The label comes from a hardened model, and is probably right.";
  const fooled = views.raw.label === label ? "" : ` As sent, the picture made the model say “${views.raw.label}”.`;
  return `The label is the one for a smoothed copy, which undoes most tampering, so it is the better guess.${fooled}`;
}

export function adviceFor(answer) {
  const doubt = "Two labels are close, or the picture shows none of the model's classes.";
  return {
    flagged: () => [
      "This picture may have been tampered with.",
      `${whichLabel(answer)}${answer.unsure ? " The model is also unsure of it." : ""} Have a person check it before acting on it.`,
    ],
    unsure: () => ["The model is unsure.", `${doubt} That is no sign of tampering, but do not rely on the label.`],
    passed: () => ["No sign of tampering.", "That is no proof: an attacker who knows this check can get past it."],
    unchecked: () => ["This service gives only labels.", "It does not say whether the picture passed its check for tampering."],
  }[outcomeOf(answer)]();
}

export function notesOn({ parts, seen, probing }) {
  const others = new Set(parts?.map((part) => part.label)).size > 1 ? " Their labels differ, and this one has the most support." : "";
  return [
    parts && `The model looked at ${parts.length} parts of this upload.${others}`,
    seen < 0.4 && `It saw only ${percent(seen)} of the upload.`,
    probing?.frozen && "Many near copies of this picture were sent, so the scores and maps are those of an earlier one.",
  ].filter(Boolean).join(" ");
}

export function measuresOf({ flagged, reasons, p_value, shift, attenuation }) {
  const share = p_value < 1e-4 ? "Hardly any" : p_value < 0.1 ? `About 1 in ${Math.round(1 / p_value).toLocaleString("en")}` : `About ${percent(p_value)} of`;
  return [
    flagged && `Flagged for ${reasons.map((reason) => REASONS[reason]).join(" and ")}.`,
    `${share} clean pictures look this unusual (p = ${p_value.toPrecision(2)}).`,
    `Attention shift ${shift.toFixed(2)}, attenuation ${attenuation.toFixed(2)}.`,
  ].filter(Boolean).join(" ");
}
