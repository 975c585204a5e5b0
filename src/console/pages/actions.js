// Asking before a change, making it, and telling how it went.

/** @import { Child, Params } from "./types.js" */
import { change, Failure, UNANSWERED } from "./api.js";
import { h, render } from "./dom.js";
import { refresh } from "./route.js";
import { button, form } from "./widgets.js";

const SHOWN_MS = 6000;

/** So that a double click makes one call. @type {Set<string>} */
const underWay = new Set();
let fading = 0;

/** A failure stays until it is dismissed. @param {"good" | "bad" | "off"} tone @param {string} text */
function tell(tone, text) {
  const place = document.getElementById("notice");
  if (!place) return;
  const dismiss = () => render(place, []);
  render(place, h(`div.card.${tone}`, {}, h("p", {}, text), button("Dismiss", dismiss)));
  clearTimeout(fading);
  if (tone === "good") fading = setTimeout(dismiss, SHOWN_MS);
}

/**
 * @param {string} rpc @param {object} request
 * @param {(response: any) => string} outcome Says what has happened.
 * @param {() => void} [next] Follows a success.
 */
export async function act(rpc, request, outcome, next = refresh) {
  const id = JSON.stringify([rpc, request]);
  if (underWay.has(id)) return;
  underWay.add(id);
  tell("off", "Working…");
  try {
    tell("good", outcome(await change(rpc, request)));
    next();
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    const unknown = "The server did not answer, so this may or may not have taken effect.";
    tell("bad", error.code === UNANSWERED ? unknown : `That failed: ${error.message}`);
    refresh();
  } finally {
    underWay.delete(id);
  }
}

/**
 * The values of the fields in `content`, or nothing if it is cancelled.
 * @param {string} question @param {string} verb @param {Child[]} content
 * @returns {Promise<Params | undefined>}
 */
export function ask(question, verb, ...content) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  /** @type {Params | undefined} */
  let answer;
  /** @param {Params} [values] */
  function close(values) {
    answer = values;
    dialog.close();
  }
  const cancel = button("Cancel", () => close());
  const buttons = h("div.bar.end", {}, cancel, h("button.primary", {}, verb));
  render(dialog, form(close, h("h2", {}, question), content, buttons));
  dialog.ariaLabel = question;
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(answer);
    };
  });
}
