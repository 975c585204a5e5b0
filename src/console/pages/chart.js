// Rates over time, as SVG.

/** @import { Sample } from "./rates.js" */
import { h } from "./dom.js";
import { rate, span } from "./format.js";
import { ratesOf } from "./rates.js";

/** A young history is stretched to no less than this. */
const LEAST_SPAN_MS = 20_000;

/** @param {Sample[]} samples */
function plot(samples) {
  const end = samples.at(-1)?.time ?? 0;
  const width = Math.max(LEAST_SPAN_MS, end - (samples[0]?.time ?? 0));
  const top = roundUp(Math.max(1, ...samples.flatMap((s) => [s.succeeded, s.failed])));
  const x = (/** @type {number} */ time) => (100 - (100 * (end - time)) / width).toFixed(1);
  /** @param {"succeeded" | "failed"} series */
  const points = (series) =>
    samples.map((s) => `${x(s.time)},${(100 - (100 * s[series]) / top).toFixed(1)}`).join(" ");
  const first = samples[0];
  const svg = h(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    [0, 50, 100].map((y) => h("line", { x1: 0, x2: 100, y1: y, y2: y })),
    first && h("path.area", { d: `M${x(first.time)},100 ${points("succeeded")} 100,100` }),
    first && h("path.succeeded", { d: `M${points("succeeded")}` }),
    samples.some(({ failed }) => failed) && h("path.failed", { d: `M${points("failed")}` }),
  );
  return { svg, top, width };
}

/** @param {number} value */
function roundUp(value) {
  const step = 10 ** Math.floor(Math.log10(value));
  return Math.ceil(value / step) * step;
}

/** @param {string} name */
export function sparkline(name) {
  const samples = ratesOf(name);
  return h("div.spark", {}, plot(samples).svg, h("span", {}, rate(samples.at(-1)?.succeeded)));
}

/** @param {string} name */
export function chart(name) {
  const samples = ratesOf(name);
  const [{ svg, top, width }, now] = [plot(samples), samples.at(-1)];
  /** @param {"succeeded" | "failed"} series */
  const key = (series) => h(`span.${series}`, {}, h("b", {}, rate(now?.[series])), ` ${series}`);
  const labels = (/** @type {string[]} */ texts) => texts.map((text) => h("span", {}, text));
  return h(
    "figure.card.chart",
    {},
    h("figcaption", {}, key("succeeded"), key("failed")),
    h("div.scale", { "aria-hidden": "true" }, labels([rate(top), "0"])),
    svg,
    h("div.times", { "aria-hidden": "true" }, labels([`${span(width / 1000)} ago`, "now"])),
  );
}
