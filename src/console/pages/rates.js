// Rates, from the differences between a trigger's counters. They exist only in this page.

/** @import { Trigger } from "./types.js" */
/** @typedef {{ time: number, succeeded: number, failed: number }} Sample */

const WINDOW_MS = 120_000;
/** Over less, one message would look like a burst. */
const LEAST_MS = 900;
/** No trigger has this name. */
export const ALL = "";

/** @type {Map<string, { totals: Sample, rates: Sample[] }>} */
const histories = new Map();

/** @param {string} name */
export function ratesOf(name) {
  return histories.get(name)?.rates ?? [];
}

export function forgetRates() {
  histories.clear();
}

/** @param {Trigger} trigger */
export function recordOne({ name, status: { counters = {} } }, time = Date.now()) {
  const [succeeded = 0, ...failures] = [
    counters.succeeded,
    counters.transient_errors,
    counters.fatal_errors,
    counters.unknown_results,
  ].map((value) => Number(value ?? 0));
  const totals = { time, succeeded, failed: failures.reduce((sum, value) => sum + value) };
  const before = histories.get(name)?.totals ?? totals;
  const elapsed = time - before.time;
  if (before !== totals && elapsed < LEAST_MS) return;
  // Counters start again with the server.
  const continues = totals.succeeded >= before.succeeded && totals.failed >= before.failed;
  if (!continues || !elapsed || elapsed > WINDOW_MS) return extend(name, totals);
  return extend(name, totals, {
    time,
    succeeded: ((totals.succeeded - before.succeeded) * 1000) / elapsed,
    failed: ((totals.failed - before.failed) * 1000) / elapsed,
  });
}

/** @param {Trigger[]} triggers All that there are. */
export function recordAll(triggers) {
  const sum = { time: Date.now(), succeeded: 0, failed: 0 };
  const rates = triggers.flatMap((trigger) => recordOne(trigger, sum.time) ?? []);
  for (const { succeeded, failed } of rates) {
    sum.succeeded += succeeded;
    sum.failed += failed;
  }
  if (rates.length) extend(ALL, sum, sum);
  for (const [name, { totals }] of histories) {
    if (sum.time - totals.time > WINDOW_MS) histories.delete(name);
  }
  return triggers;
}

/** @param {string} name @param {Sample} totals @param {Sample} [rate] */
function extend(name, totals, rate) {
  const kept = ratesOf(name).filter(({ time }) => totals.time - time <= WINDOW_MS);
  histories.set(name, { totals, rates: kept.concat(rate ?? []) });
  return rate;
}
