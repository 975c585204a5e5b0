// The real binary on loopback, and stand-ins for what it calls.

import assert from "node:assert/strict";
import { type ChildProcess, spawn, spawnSync } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import http from "node:http";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const BINARY = process.env.TRIGGERD ?? join(import.meta.dirname, "../../target/debug/triggerd");
/** Only a failing test waits this long. */
export const PATIENCE_MS = 60_000;
export const OPS = "ops-0123456789abcdef";

export class Server implements AsyncDisposable {
  readonly #dir = mkdtempSync(join(tmpdir(), "triggerd-console-"));
  // A loopback host of its own, so that nothing takes its ports while it restarts.
  #grpc = `127.${randomInt(1, 255)}.${randomInt(256)}.${randomInt(1, 255)}:0`;
  #http = this.#grpc;
  #child?: ChildProcess;

  static async start(config: object): Promise<Server> {
    const server = new Server();
    writeFileSync(join(server.#dir, "config.yaml"), JSON.stringify(config));
    await server.boot();
    return server;
  }

  get url(): string {
    return `http://${this.#http}`;
  }

  async boot(): Promise<void> {
    const flags = ["--config", "config.yaml", "--listen", this.#grpc, "--http-listen", this.#http];
    const child = spawn(BINARY, ["serve", ...flags], { cwd: this.#dir });
    this.#child = child;
    let log = "";
    for await (const line of createInterface(child.stderr)) {
      log += `${line}\n`;
      const address = /127[.\d]+:\d+/.exec(line)?.[0] ?? "";
      if (line.includes("serving HTTP")) this.#http = address;
      if (!line.includes("serving gRPC")) continue;
      this.#grpc = address;
      setImmediate(() => child.stderr.resume());
      return;
    }
    assert.fail(`the server did not start: ${log}`);
  }

  async kill(): Promise<void> {
    if (this.#child?.kill("SIGKILL")) await once(this.#child, "exit");
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.kill();
    rmSync(this.#dir, { recursive: true });
  }

  async call(rpc: string, request: object): Promise<any> {
    const headers = { "content-type": "application/json", authorization: `Bearer ${OPS}` };
    const options = { method: "POST", headers, body: JSON.stringify(request) };
    const response = await fetch(`${this.url}/triggerd.v1.${rpc}`, options);
    const text = await response.text();
    assert.ok(response.ok, text);
    return JSON.parse(text);
  }

  async send(destination: string, messages: Message[], connection?: string): Promise<void> {
    const encoded = messages.map((m) => ({ ...m, body: Buffer.from(m.body ?? "").toBase64() }));
    await this.call("ProducerService/Send", { connection, destination, messages: encoded });
  }

  /** For a body that is too large for the bridge. Returns its id. */
  upload(destination: string, input: string): string {
    const env = { TRIGGERD_SERVER: this.#grpc, TRIGGERD_TOKEN: OPS, XDG_STATE_HOME: this.#dir };
    const done = spawnSync(BINARY, ["send", destination], { input, env, encoding: "utf8" });
    assert.equal(done.status, 0, done.stderr);
    return done.stdout.trim();
  }

  async depth(destination: string): Promise<number> {
    const list = await this.call("DestinationService/ListDestinations", { page_size: 1000 });
    return Number(list.destinations.find((d: any) => d.name === destination)?.depth ?? 0);
  }

  async awaitDepth(destination: string, depth: number): Promise<void> {
    await eventually(async () => assert.equal(await this.depth(destination), depth));
  }

  async state(name: string): Promise<string> {
    const { status } = await this.call("TriggerService/GetTrigger", { name });
    return status.state.replace("TRIGGER_STATE_", "");
  }
}

export interface Message {
  id?: string;
  type?: string;
  body?: string | Uint8Array;
  properties?: Record<string, object>;
}

/** A web server of the test's own. It speaks no gRPC, so it is also a far side that is away. */
export async function site(answer: http.RequestListener) {
  const server = http.createServer(answer).listen(0, "127.0.0.1");
  await once(server, "listening");
  return {
    address: `127.0.0.1:${(server.address() as AddressInfo).port}`,
    [Symbol.dispose]: () => void server.close().closeAllConnections(),
  };
}

/** Repeats `attempt` until it does not throw. */
export async function eventually(attempt: () => Promise<unknown>): Promise<unknown> {
  const deadline = Date.now() + PATIENCE_MS;
  for (; ; await sleep(100)) {
    try {
      return await attempt();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}

export function trigger(sources: string[], service: string, settings: object = {}): object {
  const from = sources.map((destination) => ({ destination }));
  return { sources: from, rules: [{ service }], ...settings };
}

export function many(count: number, message: (n: number) => Message = () => ({})): Message[] {
  return Array.from({ length: count }, (_, n) => message(n));
}
