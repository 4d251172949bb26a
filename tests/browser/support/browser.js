import assert from 'node:assert/strict';
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { after, before } from 'node:test';
import { setTimeout as pause } from 'node:timers/promises';

import { chromium } from 'playwright-core';

import { DEADLINE_MS } from './server.js';

const POLL_MS = 25;

export function executable() {
  const onPath = (process.env.PATH ?? '')
    .split(delimiter)
    .flatMap((folder) => [join(folder, 'chromium'), join(folder, 'chromium-browser')]);
  const found = process.env.CHROMIUM || onPath.find((path) => existsSync(path));
  assert.ok(found, 'Chromium is not on PATH: install it, or name it in CHROMIUM');
  return found;
}

/**
 * Keeps one browser for the calling file, and returns a function that opens a page in a new
 * profile. An uncaught error or a breach of the content security policy fails the page's test.
 */
export function useBrowser() {
  let browser;
  before(async () => {
    browser = await chromium.launch({
      executablePath: executable(),
      args: ['--disable-gpu', '--disable-quic'],
    });
  });
  after(() => browser?.close());

  return async (t, url, options = {}) => {
    const context = await browser.newContext({
      viewport: { width: 1440, height: 900 },
      ...options,
    });
    context.setDefaultTimeout(DEADLINE_MS);
    const faults = [];
    t.after(async () => {
      await context.close();
      assert.deepEqual(faults, []);
    });
    await context.exposeFunction('reportFault', (fault) => faults.push(fault));
    await context.addInitScript(() => {
      addEventListener('securitypolicyviolation', ({ violatedDirective, blockedURI }) =>
        window.reportFault(`${violatedDirective} blocked ${blockedURI}`),
      );
    });
    const page = await context.newPage();
    page.on('pageerror', (error) => faults.push(error.stack));
    await page.goto(url);
    return page;
  };
}

/** Waits until `read` gives what is expected, and shows the last difference at the deadline. */
export async function eventually(read, expected) {
  const deadline = Date.now() + DEADLINE_MS;
  for (;;) {
    const actual = await read();
    try {
      return assert.deepEqual(actual, expected);
    } catch (difference) {
      if (Date.now() > deadline) throw difference;
    }
    await pause(POLL_MS);
  }
}

export function hasText(page, selector, text) {
  return eventually(() => page.locator(selector).textContent(), text);
}

export function isLive(page) {
  return hasText(page, '#connection-label', 'Live');
}

/** The seq of each row that is drawn, from the top. */
export function seqs(page) {
  return page.$$eval('#events [data-seq]', (rows) => rows.map((row) => Number(row.dataset.seq)));
}

export function hasRows(page, expected) {
  return eventually(() => seqs(page), expected);
}

export function hasTopRow(page, seq) {
  return eventually(async () => (await seqs(page))[0], seq);
}
