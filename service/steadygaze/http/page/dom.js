// What both pages do to the document. All text goes in through textContent, so a name is never markup.

export const byId = (id) => document.getElementById(id);

export function copyOf(template) {
  return byId(template).content.firstElementChild.cloneNode(true);
}

// An element with nothing to say is hidden.
export function fill(parent, texts) {
  for (const [selector, text] of Object.entries(texts)) {
    Object.assign(parent.querySelector(selector), { textContent: text || "", hidden: !text });
  }
}

// Soon after the last keystroke, and not on leaving the field, when a change would move what is being clicked.
export function afterTyping(input, act) {
  let timer;
  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(act, 300);
  };
}

export function enlargeable(button) {
  button.onclick = () => {
    byId("large").querySelector(".stack").replaceChildren(...[...button.children].map((image) => image.cloneNode()));
    byId("large").showModal();
  };
  byId("large").onclick = () => byId("large").close();
}
