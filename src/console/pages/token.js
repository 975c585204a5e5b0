// The form for a token, which lasts as long as the tab.

import { setToken } from "./api.js";
import { h } from "./dom.js";
import { ask } from "./actions.js";
import { form } from "./widgets.js";

const KEPT = "It is kept in this tab until you close it or sign out.";

function tokenField() {
  const props = { name: "token", type: "password", required: true, autocomplete: "off" };
  const allowed = { pattern: "[ -~]+", title: "A token has only ASCII characters." };
  return h("label", {}, "Token", h("input", { ...props, ...allowed }));
}

/** @param {string} refusal What the server said. */
export function tokenForm(refusal) {
  const content = form(
    ({ token }) => setToken(token ?? ""),
    h("h2", {}, "This server needs a token"),
    refusal && h("p.refusal", { role: "alert" }, refusal),
    tokenField(),
    h("p.muted", {}, KEPT),
    h("button.primary", {}, "Sign in"),
  );
  return h("div.card.sign-in", {}, content);
}

/** For a user whom a certificate has let in with too few rights. */
export async function askForToken() {
  const answer = await ask("Use a token", "Sign in", tokenField(), h("p.muted", {}, KEPT));
  if (answer?.token) setToken(answer.token);
}
