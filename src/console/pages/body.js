// A window on a body of any size, as text or in hexadecimal.

/** @import { Params } from "./types.js" */
import { h } from "./dom.js";
import { count, size } from "./format.js";
import { vary } from "./route.js";
import { button, empty } from "./widgets.js";

const WINDOW = 16_384;
/** With what completes a character that the window's end would cut. */
export const READ_BYTES = WINDOW + 3;

/** @param {Params} params */
export function offsetOf({ offset }) {
  return Math.max(0, parseInt(offset ?? "") || 0);
}

/** Decodes no more than is wanted. @param {string} base64 @param {number} [offset] */
export function decode(base64, offset = 0) {
  const [start, skipped] = [Math.floor(offset / 3) * 4, offset % 3];
  const part = base64.slice(start, start + Math.ceil((skipped + READ_BYTES) / 3) * 4);
  return Uint8Array.fromBase64(part).subarray(skipped, skipped + READ_BYTES);
}

/** Nothing if it is binary. @param {Uint8Array} bytes @param {number} offset */
function asText(bytes, offset) {
  /** @param {number} from */
  function boundary(from) {
    const found = [0, 1, 2].find((step) => (bytes[from + step] ?? 0) >> 6 !== 2);
    return from + (found ?? 3);
  }
  const whole = bytes.subarray(offset ? boundary(0) : 0, boundary(WINDOW));
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(whole);
    return /[\0-\x08\x0e-\x1f]/.test(text) ? undefined : text;
  } catch {
    return undefined;
  }
}

/** @param {Uint8Array} bytes @param {number} offset */
function asHex(bytes, offset) {
  const lines = [];
  for (let at = 0; at < Math.min(bytes.length, WINDOW); at += 16) {
    const row = bytes.subarray(at, at + 16);
    const digits = row.toHex().replace(/../g, "$& ").padEnd(48);
    const text = String.fromCharCode(...row).replace(/[^ -~]/g, ".");
    lines.push(`${(offset + at).toString(16).padStart(8, "0")}  ${digits} ${text}`);
  }
  return lines.join("\n");
}

/** @param {Uint8Array} bytes From the offset in `params`. @param {number} total @param {Params} params */
export function bodyWindow(bytes, total, params) {
  if (!total && !bytes.length) return empty("The body is empty.");
  const offset = offsetOf(params);
  const end = offset + Math.min(bytes.length, WINDOW);
  const text = asText(bytes, offset);
  const hex = text === undefined || Boolean(params.hex);
  const range = total > WINDOW && `Bytes ${count(offset)} to ${count(end)} of `;
  const go = (/** @type {number} */ to) => () => vary({ offset: to > 0 ? String(to) : "" });
  const flip = () => vary({ hex: hex ? "" : "1" });
  const controls = [
    text !== undefined && button(hex ? "Show as text" : "Show in hex", flip),
    offset > 0 && button("Earlier", go(offset - WINDOW)),
    end < total && [button("Later", go(end)), button("End", go(total - WINDOW))],
  ];
  const place = h("span.muted", {}, range, size(total), text === undefined && ", not text");
  const props = { tabindex: 0, role: "region", "aria-label": "Body" };
  return [
    h("div.bar", {}, place, h("div.pager", {}, controls)),
    h(`pre.card.${hex ? "hex" : "prose"}`, props, hex ? asHex(bytes, offset) : text),
  ];
}
