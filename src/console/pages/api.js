// Calls to the server, through its JSON bridge.

/** @import { Agent, Connection, Diagnosis, Receiver, Trigger } from "./types.js" */

export const UNKNOWN = 2;
export const PERMISSION_DENIED = 7;
export const UNAUTHENTICATED = 16;
/** No gRPC code: nothing came back from the server. */
export const UNANSWERED = -1;

const TOKEN = "triggerd.token";
const PATIENCE_MS = 30_000;
/** As many as a server can have triggers. */
const MAX_LISTED = 20_000;

export class Failure extends Error {
  /** @param {{ code: number, message: string }} error */
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

export function hasToken() {
  return TOKEN in sessionStorage;
}

/** @param {string} token Empty to forget it. */
export function setToken(token) {
  if (token) sessionStorage.setItem(TOKEN, token);
  else sessionStorage.removeItem(TOKEN);
  dispatchEvent(new Event("token"));
}

/** @returns {never} */
function unanswered() {
  throw new Failure({ code: UNANSWERED, message: "the server does not answer" });
}

/** @param {string} rpc @param {object} request @param {AbortSignal | null} signal */
async function post(rpc, request, signal) {
  const headers = new Headers({ "content-type": "application/json" });
  if (hasToken()) headers.set("authorization", `Bearer ${sessionStorage.getItem(TOKEN)}`);
  const options = { method: "POST", headers, body: JSON.stringify(request), signal };
  const response = await fetch(`../triggerd.v1.${rpc}`, options).catch(unanswered);
  if (response.ok) return response;
  // A proxy that has lost the server answers in words of its own.
  const { error } = await response.json().catch(unanswered);
  throw error?.message ? new Failure(error) : unanswered();
}

/**
 * @param {string} rpc Such as `TriggerService/GetTrigger`.
 * @param {object} [request]
 * @returns {Promise<any>}
 */
export async function read(rpc, request = {}) {
  return (await post(rpc, request, AbortSignal.timeout(PATIENCE_MS))).json().catch(unanswered);
}

/**
 * Has no time limit, since a replay may take long.
 * @param {string} rpc @param {object} request @returns {Promise<any>}
 */
export async function change(rpc, request) {
  return (await post(rpc, request, null)).json().catch(unanswered);
}

/**
 * The frames of a streaming call. Leaving the loop ends the call.
 * @param {string} rpc @param {object} request @returns {AsyncGenerator<any>}
 */
export async function* frames(rpc, request) {
  const { body } = await post(rpc, request, AbortSignal.timeout(PATIENCE_MS));
  const reader = (body ?? unanswered()).pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  try {
    for (let part; !(part = await reader.read().catch(unanswered)).done;) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop() ?? "";
      for (const line of lines) {
        const { result, error } = JSON.parse(line);
        if (error) throw new Failure(error);
        yield result;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/**
 * The pages of a list, as far as a limit.
 * @param {string} rpc @param {string} field @param {object} [request]
 * @returns {Promise<{ rows: any[], cut: boolean }>}
 */
export async function list(rpc, field, request = {}) {
  const rows = [];
  let page_token = "";
  do {
    const page = await read(rpc, { ...request, page_size: 1000, page_token });
    rows.push(...page[field]);
    page_token = page.next_page_token;
  } while (page_token && rows.length < MAX_LISTED);
  return { rows, cut: Boolean(page_token) };
}

/** @param {string} [destination] @returns {Promise<Diagnosis>} */
export function diagnose(destination) {
  return read("ServerService/Diagnose", { destination });
}

/** @returns {Promise<Trigger[]>} */
export async function triggers() {
  return (await list("TriggerService/ListTriggers", "triggers")).rows;
}

/** @param {string} [link] @returns {Promise<{ rows: Receiver[], cut: boolean }>} */
export function receivers(link) {
  return list("ReceiverService/ListReceivers", "receivers", { link });
}

/** @returns {Promise<Connection[]>} */
export async function connections() {
  return (await read("DestinationService/ListConnections")).connections;
}

/** @returns {Promise<Agent[]>} */
export async function agents() {
  return (await read("AgentService/ListAgents")).agents;
}
