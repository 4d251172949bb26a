import assert from 'node:assert/strict';
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { after, before } from 'node:test';
import { setTimeout as pause } from 'node:timers/promises';

import { chromium, firefox } from 'playwright-core';

import { DEADLINE_MS } from './server.js';

const POLL_MS = 25;

const PROGRAMS = {
  CHROMIUM: ['chromium', 'chromium-browser'],
  FIREFOX: ['firefox-esr', 'firefox'],
};

export const PHONE = { viewport: { width: 390, height: 844 }, hasTouch: true, isMobile: true };

export function executable(name = 'CHROMIUM') {
  const onPath = (process.env.PATH ?? '')
    .split(delimiter)
    .flatMap((folder) => PROGRAMS[name].map((program) => join(folder, program)));
  const found = process.env[name] || onPath.find((path) => existsSync(path));
  assert.ok(found, `${PROGRAMS[name][0]} is not on PATH: install it, or name it in ${name}`);
  return found;
}

export function launch(name = 'CHROMIUM') {
  const executablePath = executable(name);
  return name === 'FIREFOX'
    ? firefox.launch({ executablePath, channel: 'moz-firefox' })
    : chromium.launch({ executablePath, args: ['--disable-gpu', '--disable-quic'] });
}

/**
 * Keeps one browser for the calling file, and returns a function that opens a page in a new
 * profile. An uncaught error or a breach of the content security policy fails the page's test.
 */
export function useBrowser(name) {
  let browser;
  before(async () => {
    browser = await launch(name);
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
    // Firefox also reports a refused WebSocket this way, which the page handles.
    page.on('pageerror', (error) => {
      if (!/establish a connection to the server at ws:/.test(error.message))
        faults.push(error.stack);
    });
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

export function matches(page, selector, pattern) {
  const shown = async () => (await page.locator(selector).allTextContents()).join(' ');
  return eventually(async () => (pattern.test(await shown()) ? pattern : shown()), pattern);
}

export function hasCount(page, selector, count) {
  return eventually(() => page.locator(selector).count(), count);
}

/** Clicks a button of the topmost dialog, or else of the page. */
export function press(page, name) {
  return page.getByRole('button', { name, exact: true }).last().click();
}

export async function enterKey(page, key) {
  await page.getByRole('textbox', { name: 'API key' }).fill(key);
  await press(page, 'Connect');
}
