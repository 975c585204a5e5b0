// Follows the address, and keeps its view loaded and drawn.

/** @import { Shown } from "./frame.js" */
/** @import { Params, View } from "./types.js" */
import { Failure, UNANSWERED, UNAUTHENTICATED, UNKNOWN } from "./api.js";
import { render } from "./dom.js";
import { focusTitle, frame } from "./frame.js";
import { forgetRates } from "./rates.js";
import { current } from "./route.js";
import browse from "./views/browse.js";
import connections from "./views/connections.js";
import consumers from "./views/consumers.js";
import deadLetters from "./views/dead-letters.js";
import forwarding from "./views/forwarding.js";
import joins from "./views/joins.js";
import letter from "./views/letter.js";
import letters from "./views/letters.js";
import overview from "./views/overview.js";
import queues from "./views/queues.js";
import receivers from "./views/receivers.js";
import trigger from "./views/trigger.js";
import triggers from "./views/triggers.js";

const POLL_MS = 2000;
const MAX_POLL_MS = 30_000;
/** A view that is slow to load rests this many times as long, to spare a busy server. */
const REST = 4;

/** @type {Map<string, View<any>>} */
const VIEWS = new Map(
  Object.entries({
    browse,
    connections,
    consumers,
    "dead-letters": deadLetters,
    forwarding,
    joins,
    letter,
    letters,
    overview,
    queues,
    receivers,
    trigger,
    triggers,
  }),
);

/** @type {Shown} */
let shown = located();
let timer = 0;
/** Tells the latest load from those that it has overtaken. */
let loads = 0;

/** @returns {Shown} */
function located() {
  const { name, params } = current();
  const view = VIEWS.get(name);
  return view ? { name, view, params } : { name: "overview", view: overview, params };
}

function draw() {
  document.title = `${shown.view.title(shown.params)} · triggerd`;
  render(document.getElementById("page") ?? document.body, frame(shown));
}

async function load() {
  clearTimeout(timer);
  const [number, start] = [++loads, performance.now()];
  try {
    const data = await shown.view.load(shown.params);
    if (number !== loads) return;
    shown.loaded = { data, params: shown.params, time: new Date() };
    shown.failure = undefined;
  } catch (error) {
    if (number !== loads) return;
    if (!(error instanceof Failure)) reportError(error);
    shown.failure =
      error instanceof Failure ? error : new Failure({ code: UNKNOWN, message: String(error) });
    // What was last known is of use during an outage, but not beside a refusal.
    if (shown.failure.code !== UNANSWERED) shown.loaded = undefined;
  }
  draw();
  const { view, failure } = shown;
  if (failure?.code === UNANSWERED) timer = setTimeout(poll, POLL_MS);
  else if (!view.still && failure?.code !== UNAUTHENTICATED) {
    const rest = Math.min(MAX_POLL_MS, REST * (performance.now() - start));
    timer = setTimeout(poll, Math.max(POLL_MS, rest));
  }
}

function poll() {
  if (document.hidden) timer = setTimeout(poll, POLL_MS);
  else load();
}

/** @param {Params} params */
function question(params) {
  return JSON.stringify(shown.view.asks?.map((name) => params[name]));
}

/** Selected text holds still, which is wrong once the user has asked for something else. */
function endSelection() {
  if (!document.activeElement?.matches("input")) getSelection()?.removeAllRanges();
}

function navigate() {
  const next = located();
  const [title, asked] = [shown.view.title(shown.params), question(shown.params)];
  const moved = next.name !== shown.name || next.view.title(next.params) !== title;
  const changed = next.name !== shown.name || question(next.params) !== asked;
  // Within a view, the old answer stays until the new one comes, so that focus has a place.
  shown = moved && changed ? next : { ...shown, params: next.params };
  if (shown.loaded && question(shown.loaded.params) === question(next.params)) {
    shown.loaded.params = next.params;
  }
  endSelection();
  draw();
  if (moved) focusTitle();
  if (changed) load();
}

function start() {
  forgetRates();
  shown = located();
  draw();
  load();
}

addEventListener("hashchange", navigate);
addEventListener("refresh", endSelection);
addEventListener("refresh", load);
addEventListener("token", start);
start();
