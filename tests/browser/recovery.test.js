import assert from 'node:assert/strict';
import { test } from 'node:test';

import { eventually, hasCount, hasRows, hasText, isLive, useBrowser } from './support/browser.js';
import { Server, appEvent, appEvents } from './support/server.js';

const open = useBrowser();

const DEPLOY = { source: 'ci', type: 'deploy', payload: { version: '1.2.3' } };
const STRICT = { config: '[types."*"]\nenabled = false' };
const DECLARED = { config: '[types.deploy]' };

test('after a restart the feed resumes with no gap and no double', async (t) => {
  const server = await Server.for(t);
  const page = await open(t, server.url);
  await isLive(page);
  await server.post(appEvents(3));
  await hasRows(page, [3, 2, 1]);
  await hasText(page, '#log-head', '3');

  const { port } = server;
  await server.stop();
  await hasText(page, '#connection-label', 'Reconnecting');
  await hasText(page, '#log-head', 'unknown');
  assert.equal(await page.title(), 'Reconnecting · Throughline');

  // On another port the log grows where the page cannot see it.
  await server.start({ port: '0' });
  await server.post(appEvents(3));
  await server.stop();
  const sockets = [];
  page.on('websocket', (socket) => sockets.push(new URL(socket.url())));
  await server.start({ port });
  await isLive(page);
  await server.post(appEvent('after'));

  await hasRows(page, [7, 6, 5, 4, 3, 2, 1]);
  const { log } = await server.get('/events');
  assert.deepEqual(Object.fromEntries(sockets.at(-1).searchParams), { log, after: '3' });
  assert.equal(await page.locator('#gap-notice').isVisible(), false);
});

test('a server that comes back with another log is shown as a gap', async (t) => {
  const server = await Server.for(t);
  await server.post(appEvents(3));
  const page = await open(t, server.url);
  await hasRows(page, [3, 2, 1]);
  await server.stop();
  await server.start({ data: 'other' });
  await server.post(appEvent('anew'));

  await hasRows(page, [1]);
  assert.match(await page.locator('.row.gap').textContent(), /does not continue from entry 3/);
  assert.equal(await page.locator('#gap-notice').isVisible(), true);
});

test('a dead letter is replayed once its type is declared', async (t) => {
  const server = await Server.for(t, STRICT);
  await server.post([appEvent('valid'), DEPLOY]);
  const page = await open(t, `${server.url}/#dead-letters`);
  await hasCount(page, '.letter', 1);
  assert.match(await page.locator('.letter').textContent(), /invalid.*"deploy" is not declared/);

  await server.stop();
  await server.start(DECLARED);
  await page.getByRole('button', { name: 'Replay', exact: true }).click();
  await page.locator('#letters-none').waitFor();
  await page.locator('#events-tab').click();
  await hasRows(page, [2, 1]);
  assert.match(await page.locator('#seq-2').textContent(), /deploy.*version=1\.2\.3/);
});

test('one letter is discarded, and all the others of a reason are replayed', async (t) => {
  const server = await Server.for(t, STRICT);
  await server.post([appEvent('valid'), DEPLOY, DEPLOY, DEPLOY]);
  const page = await open(t, `${server.url}/#dead-letters`);
  await hasCount(page, '.letter', 3);
  await server.stop();
  await server.start(DECLARED);
  const answer = (name) => page.getByRole('alertdialog').getByRole('button', { name }).click();

  for (const choice of ['Cancel', 'Discard']) {
    await page.locator('.letter').first().getByRole('button', { name: 'Discard' }).click();
    await answer(choice);
  }
  await hasCount(page, '.letter', 2);
  await page.getByLabel('Reason').selectOption('invalid');
  await page.getByRole('button', { name: 'Replay all' }).click();
  await answer('Replay');
  await hasText(page, '#letters-outcome', 'Sent 2 letters back.');
  await hasText(page, '#log-head', '3');
  assert.deepEqual((await server.get('/dead-letters')).data, []);
});

test('history that retention has trimmed ends in a gap', async (t) => {
  const server = await Server.for(t, { config: '[retention]\nmax_age = "5s"\nmin_age = "5s"' });
  await server.post(appEvents(3));
  await eventually(async () => (await server.get('/events')).gap?.to, 2);
  const page = await open(t, server.url);
  await hasRows(page, [3]);
  await hasText(page, '.row.gap', 'Gap: retention removed entries 1 to 2.');
});
