// Calls the service, and turns each way of failing into a sentence.

import { byId } from "./dom.js";

const RETRIES = 5;
const PATIENCE_SECONDS = 90;

export class Unreachable extends Error {}

export const key = () => byId("key").value.trim();

async function send(route, options) {
  // A header holds bytes, so a key with other letters than Latin ones goes as its UTF-8.
  const bearer = key() ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key()))}` } : {};
  const signal = AbortSignal.timeout(1000 * PATIENCE_SECONDS);
  try {
    const response = await fetch(route, { ...options, headers: { ...options.headers, ...bearer }, signal });
    return [response, await response.text()];
  } catch {
    if (signal.aborted) throw new Unreachable(`The service has not answered in ${PATIENCE_SECONDS} seconds. It may be stuck.`);
    throw new Unreachable("The service did not answer. Check that it is running, and that the file is within its limits.");
  }
}

export async function ask(route, options = {}, retries = RETRIES) {
  const [response, text] = await send(route, options);
  const wait = Number(response.headers.get("Retry-After"));
  if (wait && wait <= 10 && retries) {
    await new Promise((resume) => setTimeout(resume, 1000 * wait));
    return ask(route, options, retries - 1);
  }
  const reply = response.headers.get("Content-Type")?.includes("json") && text ? JSON.parse(text) : null;
  if (response.status === 204 || (response.ok && reply)) return reply;
  if (response.status === 401) throw new Error(key() ? "The key is wrong." : "This needs a key. Enter it at the top of the page.");
  throw new Error(reply?.detail ? `${reply.detail[0].toUpperCase()}${reply.detail.slice(1)}.` : `The service answered ${response.status}.`);
}
