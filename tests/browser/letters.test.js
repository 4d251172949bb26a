import assert from 'node:assert/strict';
import { test } from 'node:test';

import { eventually, hasCount, hasText, matches, press, useBrowser } from './support/browser.js';
import { Server, appEvent, receiver } from './support/server.js';

const open = useBrowser();

function invalid(count, first = 0) {
  return [
    appEvent('valid'),
    ...Array.from({ length: count }, (_, n) => ({ source: `s${first + n}` })),
  ];
}

async function withLetters(t, count) {
  const server = await Server.for(t);
  await server.post(invalid(count));
  await eventually(async () => (await server.get('/stats')).failedCount, count);
  const page = await open(t, `${server.url}/?reason=invalid#dead-letters`);
  await hasCount(page, '.letter', Math.min(count, 50));
  return { server, page };
}

async function ids(server) {
  return (await server.get('/dead-letters')).data.map(({ id }) => id);
}

test('a replay from an older page says how many it sends, and that they came back', async (t) => {
  const { page } = await withLetters(t, 60);
  await press(page, 'Older');
  await hasCount(page, '.letter', 10);
  await press(page, 'Replay all');
  await matches(page, '[role=alertdialog]', /60 letters with the reason invalid/);
  // A pointer that rested on the list would hold it still while the letters come back.
  await page.mouse.move(0, 0);
  await page.getByRole('alertdialog').getByRole('button', { name: 'Replay' }).press('Enter');
  await hasText(
    page,
    '#letters-outcome',
    'Sent 60 letters back. 60 letters have been parked since.',
  );
  await hasCount(page, '.letter', 50);
  await page.getByLabel('Reason').selectOption('defect');
  await hasText(page, '#letters-outcome', '');
  await page.reload();
  await hasText(page, '#letters-none-title', 'No dead letter matches');
});

test('a letter of a failed body has its own advice, and a replay says why it leaves it', async (t) => {
  const [server, hook] = [await Server.for(t), await receiver(t)];
  await server.put('/subscribers/hook', {
    handler: 'webhook',
    url: hook.url,
    filter: { type: 'app' },
    body: 'fact.payload.absent',
  });
  const { id } = await server.post(appEvent('a'));
  const page = await open(t, `${server.url}/?queue=subscriber.hook#dead-letters`);
  await page.locator('.letter summary').click();
  await matches(
    page,
    '.letter',
    new RegExp(`seq 1source testid ${id}.*subscriber’s body expression`),
  );
  await matches(page, '#subscriber-states li:has-text("hook")', /healthy/);
  await server.delete('/subscribers/hook');
  await press(page, 'Replay all');
  await page.getByRole('alertdialog').getByRole('button', { name: 'Replay' }).click();
  await hasText(
    page,
    '#letters-outcome',
    'Sent 0 letters back, and left 1 letter whose queue no longer exists.',
  );
});

test('a double click replays one letter, and an action during another waits its turn', async (t) => {
  const { server, page } = await withLetters(t, 4);
  const [, second, third, fourth] = await ids(server);
  const replay = (source) =>
    page
      .locator('.letter', { hasText: `source ${source}` })
      .getByRole('button', { name: 'Replay' });
  await replay('s3').dblclick({ delay: 120 });
  await matches(page, '#letters-outcome', /1 letter has been parked since/);
  assert.deepEqual((await ids(server)).slice(1), [second, third, fourth]);

  const held = new Promise((resolve) => page.route('**/replay', resolve, { times: 1 }));
  await replay('s1').click();
  const first = await held;
  await replay('s0').click();
  await first.continue();
  await eventually(
    async () => (await ids(server)).filter((id) => [second, third, fourth].includes(id)),
    [second],
  );
});

test('an open letter stays where it is, and the list notices a change that keeps the count', async (t) => {
  const { server, page } = await withLetters(t, 1);
  await page.locator('.letter summary').click();
  await server.post(invalid(60, 1));
  await hasText(page, '#letters-unseen', '60 new letters');
  await matches(page, '.letter:has([open])', /source s0/);
  await press(page, '60 new letters');
  await hasCount(page, '.letter', 50);

  await page.locator('h1').click();
  await server.delete(`/dead-letters/${(await ids(server))[0]}`);
  await server.post(invalid(1, 99));
  await matches(page, '.letter:first-child', /source s99/);
});

test('discarding all takes just the letters that it has counted', async (t) => {
  const { server, page } = await withLetters(t, 3);
  await press(page, 'Discard all');
  await matches(page, '[role=alertdialog]', /3 letters with the reason invalid/);
  await server.post(invalid(1, 7));
  await eventually(async () => (await ids(server)).length, 4);
  await press(page, 'Discard');
  await hasText(page, '#letters-outcome', 'Discarded 3 letters.');
  await hasCount(page, '.letter', 1);
});
