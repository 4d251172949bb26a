// What a busy feed costs the page. It speaks the DevTools protocol itself, because Playwright
// copies every WebSocket frame out of the browser and never lets a tab be hidden.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as pause } from 'node:timers/promises';

import { eventually, executable } from './support/browser.js';
import { Server, appEvents } from './support/server.js';

const EVENTS_PER_SECOND = 10_000;
const BATCH = 500;
const PHASE_MS = 10_000;
const FLAGS = [
  '--headless',
  '--disable-gpu',
  '--disable-quic',
  '--no-first-run',
  '--disable-background-networking',
  '--disable-component-update',
  '--disable-sync',
  '--remote-debugging-pipe',
  '--window-size=1440,1040',
  ...(process.getuid?.() === 0 ? ['--no-sandbox'] : []),
];

async function launch(scope) {
  const profile = await mkdtemp(join(tmpdir(), 'throughline-measure-'));
  const stdio = ['ignore', 'ignore', 'ignore', 'pipe', 'pipe'];
  const child = spawn(executable(), [...FLAGS, `--user-data-dir=${profile}`], { stdio });
  scope.after(async () => {
    if (child.kill()) await once(child, 'close');
    await rm(profile, { recursive: true, maxRetries: 5 });
  });
  let [lastId, unread] = [0, ''];
  child.stdio[4].on('data', (chunk) => {
    const messages = (unread + chunk).split('\0');
    unread = messages.pop();
    for (const { id, result } of messages.map((text) => JSON.parse(text)))
      child.emit(`answer ${id}`, result);
  });
  return async (method, params, sessionId) => {
    child.stdio[3].write(`${JSON.stringify({ id: ++lastId, method, params, sessionId })}\0`);
    const [result] = await once(child, `answer ${lastId}`, {
      signal: AbortSignal.timeout(PHASE_MS),
    });
    return result;
  };
}

async function send(server) {
  const [body, start] = [JSON.stringify(appEvents(BATCH)), performance.now()];
  const total = (EVENTS_PER_SECOND * PHASE_MS) / 1000;
  for (let sent = BATCH; sent <= total; sent += BATCH) {
    await server.post(body);
    await pause(Math.max(0, start + (sent / total) * PHASE_MS - performance.now()));
  }
  return Math.round((total * 1000) / (performance.now() - start));
}

async function phase(server, page, evaluate) {
  const metrics = async () =>
    Object.fromEntries(
      (await page('Performance.getMetrics')).metrics.map((one) => [one.name, one.value]),
    );
  const [before, delays] = [await metrics(), []];
  let sending = true;
  const probe = async () => {
    while (sending) {
      const asked = performance.now();
      await evaluate('0');
      delays.push(performance.now() - asked);
      await pause(50);
    }
  };
  const [rate] = await Promise.all([send(server).finally(() => (sending = false)), probe()]);
  const after = await metrics();
  await page('HeapProfiler.collectGarbage');
  // The text of a frame lies outside the JavaScript heap.
  const { usedSize, backingStorageSize } = await page('Runtime.getHeapUsage');
  return {
    'events/s': rate,
    'main thread %': Math.round(
      (100 * (after.ThreadTime - before.ThreadTime)) / (after.Timestamp - before.Timestamp),
    ),
    'p99 delay ms': Math.round(delays.sort((a, b) => a - b)[Math.floor(delays.length * 0.99)]),
    'retained MB': Number(((usedSize + backingStorageSize) / 1e6).toFixed(1)),
    elements: await evaluate("document.querySelectorAll('*').length"),
  };
}

const cleanups = [];
try {
  const scope = { after: (cleanup) => cleanups.unshift(cleanup) };
  const [server, browser] = [await Server.for(scope), await launch(scope)];
  const { targetId } = await browser('Target.createTarget', { url: server.url });
  const { sessionId } = await browser('Target.attachToTarget', { targetId, flatten: true });
  const page = (method, params) => browser(method, params, sessionId);
  const evaluate = async (expression) =>
    (await page('Runtime.evaluate', { expression }))?.result.value;
  const togglePause = () => evaluate("document.getElementById('pause').click()");
  await eventually(
    () => evaluate("document.getElementById('connection-label').textContent"),
    'Live',
  );
  await page('Performance.enable');

  const live = await phase(server, page, evaluate);
  await togglePause();
  const paused = await phase(server, page, evaluate);
  await togglePause();
  await browser('Target.createTarget', { url: 'about:blank' });
  await eventually(() => evaluate('document.hidden'), true);
  console.table({ live, paused, hidden: await phase(server, page, evaluate) });
} finally {
  for (const cleanup of cleanups) await cleanup();
}
