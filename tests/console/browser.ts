// Chromium, and a tab that fails its test for anything that the console must never do.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { type Browser, chromium, type Locator, type Page } from "playwright-core";
import { PATIENCE_MS, type Server } from "./server.ts";

/** Without a space, so that it can be a destination's name. */
export const MARKUP = `"'><b/id=injected>bold</b><img/src=x/onerror=alert(1)>&amp;#?`;

export function launch(): Promise<Browser> {
  const name = process.env.CHROMIUM ?? "chromium";
  const executablePath = execFileSync("which", [name], { encoding: "utf8" }).trim();
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

export class Tab implements AsyncDisposable {
  readonly page: Page;
  readonly #url: string;
  readonly #faults: string[] = [];
  /** Chromium logs each call that fails. A test lists those that it brings about. */
  expected: string[] = [];

  constructor(page: Page, server: Server) {
    [this.page, this.#url] = [page, server.url];
    page.setDefaultTimeout(PATIENCE_MS);
    page.on("pageerror", (error) => this.#faults.push(String(error.stack)));
    page.on("dialog", (dialog) => this.#faults.push(`a dialog: ${dialog.message()}`));
    page.on("console", (message) => {
      const text = message.text();
      const isCall = message.location().url.includes("/triggerd.v1.");
      const excused = isCall && this.expected.some((part) => text.includes(part));
      if (message.type() === "error" && !excused) this.#faults.push(text);
    });
    page.on("request", (request) => {
      const own = /^\/($|console\/[\w./-]*$|triggerd\.v1\.\w+\/\w+$)/;
      const { origin, pathname, search } = new URL(request.url());
      if (origin !== server.url || !own.test(pathname + search)) this.#faults.push(request.url());
    });
  }

  static async open(browser: Browser, server: Server, token?: string): Promise<Tab> {
    const context = await browser.newContext({ viewport: { width: 1280, height: 800 } });
    const tab = new Tab(await context.newPage(), server);
    if (token) await tab.page.addInitScript((t) => (sessionStorage["triggerd.token"] = t), token);
    return tab;
  }

  async go(route: string): Promise<void> {
    await this.page.goto(`${this.#url}/console/#/${route}`);
  }

  /** Clicks the button or link of this name. */
  async press(name: string, within: Locator = this.page.locator("body")): Promise<void> {
    const named = { name, exact: true };
    await within.getByRole("button", named).or(within.getByRole("link", named)).click();
  }

  async confirm(verb: string): Promise<void> {
    await this.press(verb, this.page.getByRole("dialog"));
  }

  /** Waits for an element that shows all of `texts`. */
  async sees(selector: string, ...texts: (string | RegExp)[]): Promise<Locator> {
    const all = this.page.locator(selector);
    const found = texts.reduce((some, hasText) => some.filter({ hasText }), all).first();
    await found.waitFor().catch(async (cause) => {
      const shown = await this.page.locator("body").innerText();
      throw new Error(`no ${selector} has ${texts.join(" and ")}:\n${shown}`, { cause });
    });
    assert.equal(await this.page.locator("#injected, main img").count(), 0);
    return found;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.page.context().close();
    assert.deepEqual(this.#faults, []);
  }
}
