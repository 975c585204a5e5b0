// Numbers, sizes, times and enums, in words.

const WHOLE = new Intl.NumberFormat("en");
const ROUNDED = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

/** @param {string | number} value */
export function count(value) {
  return WHOLE.format(BigInt(value));
}

/** @param {string | number} value @param {string} noun */
export function counted(value, noun) {
  return `${count(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;
}

/** @param {number | undefined} perSecond */
export function rate(perSecond) {
  return perSecond === undefined ? "–" : `${ROUNDED.format(perSecond)}/s`;
}

/** @param {string | number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Number(bytes) || 1) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${Number((Number(bytes) / 1024 ** power).toFixed(1))} ${unit}`;
}

/** @param {number} seconds */
export function span(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172_800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86_400)} days`;
}

/** @param {string} time */
export function fromNow(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  return seconds > 0 ? `in ${span(seconds)}` : `${span(-seconds)} ago`;
}

/** `JOIN_EXPIRED` as `join expired`. @param {string} value @param {string} [prefix] */
export function words(value, prefix = "") {
  return String(value).replace(prefix, "").replaceAll("_", " ").toLowerCase();
}
