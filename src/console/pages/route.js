// What is shown is all in the address, so that it can be bookmarked and passed on.

/** @import { Params } from "./types.js" */

/** @returns {{ name: string, params: Params }} */
export function current() {
  const [name, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const params = Object.fromEntries(new URLSearchParams(query.join("?")));
  return { name: name || "overview", params };
}

/** @param {string} name @param {Params} [params] */
export function address(name, params = {}) {
  const query = new URLSearchParams();
  for (const [key, value] of Object.entries(params)) if (value) query.set(key, value);
  return `#/${name}${query.size ? "?" : ""}${query}`;
}

/** This view's address, with other parameters. @param {Params} changes */
export function varied(changes) {
  const { name, params } = current();
  return address(name, { ...params, ...changes });
}

/** Changes parameters without a step in the history. @param {Params} changes */
export function vary(changes) {
  location.replace(varied(changes));
}

/** Has the view loaded again now. */
export function refresh() {
  dispatchEvent(new Event("refresh"));
}
