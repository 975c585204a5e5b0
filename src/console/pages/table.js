// Tables. A long one is filtered, sorted and paged here, so that the document stays small.

/** @import { Child, Column, Params } from "./types.js" */
import { h } from "./dom.js";
import { count } from "./format.js";
import { vary } from "./route.js";
import { button, empty } from "./widgets.js";

const PAGE = 50;
const { compare } = new Intl.Collator("en", { numeric: true });

/**
 * @template Row
 * @param {Row[]} rows @param {Column<Row>[]} columns @param {(row: Row) => string} key
 * @param {Params} [params] Given if it can be sorted.
 */
export function table(rows, columns, key, params) {
  /** @param {Column<Row>} column */
  function heading({ title, kind, order }) {
    const sorted = params?.sort === title;
    const direction = sorted && (kind === "number" ? "descending" : "ascending");
    const sort = () => vary({ sort: sorted ? "" : title, page: "" });
    const text = params && order ? button(title, sort) : h("span", {}, title);
    return h(`th.${kind ?? "text"}`, { scope: "col", "aria-sort": direction }, text);
  }
  /** @param {Row} row */
  function line(row) {
    const cells = columns.map(({ title, kind, cell }) =>
      h(`td.${kind ?? "text"}`, { "data-title": title }, cell(row)),
    );
    return h("tr", { key: key(row) }, cells);
  }
  const head = h("thead", {}, h("tr", {}, columns.map(heading)));
  return h("div.card.table", {}, h("table", {}, head, h("tbody", {}, rows.map(line))));
}

/**
 * @template Row
 * @param {Row[]} rows @param {Params} params
 * @param {object} how
 * @param {Column<Row>[]} how.columns
 * @param {(row: Row) => string} how.key
 * @param {(row: Row) => unknown[]} how.searched What the filter looks in.
 * @param {Child} how.none Shown in place of no rows.
 * @param {boolean} [how.cut] The server has more.
 */
export function longTable(rows, params, { columns, key, searched, none, cut }) {
  if (!rows.length) return empty(none);
  const terms = (params.filter ?? "").toLowerCase().split(" ");
  const found = rows.filter((row) => {
    const text = searched(row).join(" ").toLowerCase();
    return terms.every((term) => text.includes(term));
  });
  const order = columns.find(({ title }) => title === params.sort)?.order;
  if (order) {
    found.sort((a, b) => {
      const [first, second] = [order(a), order(b)];
      return typeof first === "number" ? Number(second) - first : compare(first, String(second));
    });
  }
  const { shown, controls } = paged(found, params);
  return [
    h("div.bar", {}, filter(params), controls),
    cut && h("p.muted", {}, `Only the first ${count(rows.length)} are loaded.`),
    shown.length ? table(shown, columns, key, params) : empty("Nothing matches the filter."),
  ];
}

/** @param {Params} params */
function filter({ filter: value }) {
  const oninput = (/** @type {{ target: HTMLInputElement }} */ { target }) =>
    vary({ filter: target.value, page: "" });
  const props = { type: "search", value, oninput, placeholder: "Filter", "aria-label": "Filter" };
  return h("input", props);
}

/** @template Row @param {Row[]} rows @param {Params} params */
export function paged(rows, params) {
  const last = Math.max(0, Math.ceil(rows.length / PAGE) - 1);
  const page = Math.max(0, Math.min(last, parseInt(params.page ?? "") || 0));
  const shown = rows.slice(page * PAGE, (page + 1) * PAGE);
  /** Stays focusable at either end. @param {string} text @param {number} to */
  function turn(text, to) {
    const possible = to >= 0 && to <= last;
    const onclick = () => possible && vary({ page: to ? String(to) : "" });
    return h("button", { type: "button", onclick, "aria-disabled": String(!possible) }, text);
  }
  const range = `${count(page * PAGE + 1)}–${count(page * PAGE + shown.length)}`;
  const place = h("span.muted", {}, `${range} of ${count(rows.length)}`);
  const controls =
    last > 0 && h("div.pager", {}, place, turn("Previous", page - 1), turn("Next", page + 1));
  return { shown, controls };
}
