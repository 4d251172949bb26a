// Opens the dashboard at the URL given, and prints each change of its verdict until its input ends.

import { setTimeout as pause } from 'node:timers/promises';

import { launch } from './browser.js';

const browser = await launch();
const page = await browser.newPage();
await page.goto(process.argv[2]);
process.stdin.resume();
process.stdout.on('error', () => process.stdin.destroy());

let last = '';
while (process.stdin.readable) {
  const now = await page.evaluate(() =>
    JSON.stringify({
      verdict: document.getElementById('verdict-title').textContent,
      title: document.title,
      red: Array.from(document.querySelectorAll('.stage[data-tone=critical]'), ({ id }) => id),
    }),
  );
  if (now !== last) console.log((last = now));
  await pause(50);
}
await browser.close();
