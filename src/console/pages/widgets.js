// The small parts that views are made of.

/** @import { Child, Params } from "./types.js" */
import { h } from "./dom.js";
import { fromNow } from "./format.js";
import { address, vary } from "./route.js";

/** @param {Child} text @param {string} view @param {Params} [params] */
export function link(text, view, params) {
  return h("a", { href: address(view, params) }, text);
}

/** A link that looks like a button. @param {string} text @param {string} href */
export function buttonLink(text, href) {
  return h("a.button", { href }, text);
}

/** @param {string} text @param {() => unknown} onclick @param {string} [subject] */
export function button(text, onclick, subject) {
  const label = subject && `${text} ${subject}`;
  return h("button", { type: "button", onclick, "aria-label": label }, text);
}

/** @param {string} text @param {"good" | "warn" | "bad" | "off"} tone */
export function badge(text, tone) {
  return h(`span.badge.${tone}`, {}, text);
}

/** A second line, in a cell. @param {Child} content */
export function detail(content) {
  return Boolean(content) && h("div.detail", {}, content);
}

/** @param {string | undefined} time */
export function moment(time) {
  return time && h("time", { datetime: time, title: time }, fromNow(time));
}

/** @param {string} title @param {Child[]} content */
export function section(title, ...content) {
  return h("section", { key: title }, h("h2", {}, title), content);
}

/** @param {Child[]} content */
export function empty(...content) {
  return h("p.card.empty", {}, content);
}

/** Leaves out what is blank. @param {[string, Child][]} pairs */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  const fact = (/** @type {[string, Child]} */ [name, value]) =>
    h("div", { key: name }, h("dt", {}, name), h("dd", {}, value));
  return h("dl.card.facts", {}, given.map(fact));
}

/** @param {string} label @param {string} name @param {string} [value] @param {string} [hint] */
export function field(label, name, value, hint) {
  const props = { name, value, placeholder: hint, autocomplete: "off", spellcheck: "false" };
  return h("label", {}, label, h("input", props));
}

/**
 * Sets a parameter.
 * @param {string} label @param {[value: string, text: string][]} options
 * @param {string | undefined} value @param {(value: string) => Params} changes
 */
export function picker(label, options, value, changes) {
  const onchange = (/** @type {{ target: HTMLSelectElement }} */ { target }) =>
    vary(changes(target.value));
  const entries = options.map(([value, text]) => h("option", { key: value, value }, text));
  return h("label", {}, label, h("select", { value: value ?? "", onchange }, entries));
}

/** @param {(values: Params) => unknown} submit @param {Child[]} content */
export function form(submit, ...content) {
  /** @param {SubmitEvent & { target: HTMLFormElement }} event */
  function onsubmit(event) {
    event.preventDefault();
    const entries = new FormData(event.target).entries();
    submit(Object.fromEntries(entries.map(([name, value]) => [name, String(value).trim()])));
  }
  return h("form", { onsubmit }, content);
}

/**
 * For a list that the server pages.
 * @param {Params} params @param {string} next
 */
export function pageTurner(params, next) {
  return h(
    "div.bar.end",
    {},
    params.after && button("First page", () => vary({ after: "" })),
    next && button("Next page", () => vary({ after: next })),
  );
}
