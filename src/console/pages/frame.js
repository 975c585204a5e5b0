// What surrounds every view: the menu, the title, and word of a failure.

/** @import { Child, Params, View } from "./types.js" */
/** @import { Failure } from "./api.js" */
import { hasToken, PERMISSION_DENIED, setToken, UNANSWERED, UNAUTHENTICATED } from "./api.js";
import { h } from "./dom.js";
import { address, refresh } from "./route.js";
import { askForToken, tokenForm } from "./token.js";
import { button } from "./widgets.js";

/**
 * @typedef {object} Shown
 * @property {string} name
 * @property {View<any>} view
 * @property {Params} params
 * @property {{ data: unknown, params: Params, time: Date }} [loaded]
 * @property {Failure} [failure]
 */

const MENU = {
  overview: "Overview",
  triggers: "Triggers",
  "dead-letters": "Dead letters",
  joins: "Open joins",
  queues: "Queues",
  consumers: "Consumers",
  receivers: "Receivers",
  forwarding: "Forwarding",
  connections: "Connections",
};

export function focusTitle() {
  document.querySelector("h1")?.focus();
}

/** @param {Shown} shown */
function sidebar({ name, view }) {
  const entries = Object.entries(MENU).map(([to, text]) =>
    h("a", { href: address(to), "aria-current": to === (view.under ?? name) && "page" }, text),
  );
  return h(
    "header",
    {},
    h("button.skip", { onclick: focusTitle }, "Skip to the content"),
    h("div.brand", {}, h("img", { src: "icon.svg", alt: "" }), "triggerd"),
    h("nav", {}, entries),
    h(
      "div.account",
      {},
      hasToken() ? button("Sign out", () => setToken("")) : button("Use a token", askForToken),
    ),
  );
}

/** @param {Failure} failure @param {Shown["loaded"]} loaded */
function alert({ code, message }, loaded) {
  const old = loaded && ` What you see is from ${loaded.time.toLocaleTimeString()}.`;
  const [title, text] =
    code === UNANSWERED
      ? ["The server cannot be reached", "Trying again."]
      : [code === PERMISSION_DENIED ? "You are not allowed to see this" : "That failed", message];
  return h("div.card.alert", { role: "alert" }, h("b", {}, title), h("p", {}, text, old));
}

/** @param {Shown} shown @returns {Child} */
function content({ name, view, params, loaded, failure }) {
  if (failure?.code === UNAUTHENTICATED) {
    return tokenForm(hasToken() ? "The server did not accept that token." : "");
  }
  const drawn = loaded && view.draw(loaded.data, loaded.params);
  return [
    h("div.head", { key: `head of ${name}` }, view.head?.(params)),
    failure && alert(failure, loaded),
    loaded && h(failure ? "div.view.stale" : "div.view", { key: name }, drawn),
    !loaded && !failure && h("p.muted", {}, "Loading…"),
  ];
}

/** @param {Shown} shown */
export function frame(shown) {
  const { view, params, loaded, failure } = shown;
  const live = loaded && !failure && h("span.live", {}, "Live");
  const title = h("h1", { tabindex: -1 }, view.title(params));
  const top = h("div.top", {}, title, view.still ? button("Refresh", refresh) : live);
  return [sidebar(shown), h("main", {}, top, content(shown))];
}
