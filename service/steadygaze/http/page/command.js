// The curl line that repeats a card's request.

import { fill } from "./dom.js";
import { key } from "./service.js";

function quoted(word) {
  return `'${word.replaceAll("'", "'\\''")}'`;
}

// The clipboard's own interface is missing without TLS, and copying a selection would change the name's spaces.
function copy(text, shown) {
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  // Chromium copies nothing while the selection is still in the key's field.
  getSelection().selectAllChildren(shown);
  addEventListener("copy", put);
  const copied = document.execCommand("copy");
  removeEventListener("copy", put);
  return copied;
}

export function drawCommand(box, name, settings) {
  const header = key() ? ' -H "Authorization: Bearer $STEADYGAZE_API_KEY"' : "";
  const url = new URL(`v1/classify?${new URLSearchParams(settings)}`, location);
  // To curl, a file called - alone is the standard input.
  const line = `curl${header} --data-binary ${quoted(`@./${name}`)} ${quoted(`${url}`)}`;
  const hint = `Run it in the file's folder${header && ", with the variable STEADYGAZE_API_KEY set to your key"}.`;
  fill(box, { code: line, ".hint": hint });
  box.querySelector(".copy").onclick = () => {
    const copied = copy(line, box.querySelector("code"));
    fill(box, { ".hint": `${copied ? "Copied." : "Copying failed; select the line."} ${hint}` });
  };
}
