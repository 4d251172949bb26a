import assert from 'node:assert/strict';
import { test } from 'node:test';

import {
  eventually,
  hasRows,
  hasText,
  hasTopRow,
  isLive,
  seqs,
  useBrowser,
} from './support/browser.js';
import { Server, appEvent, appEvents } from './support/server.js';

const open = useBrowser();

const FAILED_BUILD = {
  source: 'ci',
  type: 'pipeline',
  payload: { pipelineId: 'web', step: 'build', status: 'failed' },
};

test('an empty log shows a curl line whose event then appears live', async (t) => {
  const server = await Server.for(t);
  const page = await open(t, server.url);
  await page.locator('#no-events').waitFor();
  const curl = await page.locator('#example').textContent();
  assert.ok(curl.startsWith(`curl ${server.url}/events`));
  assert.doesNotMatch(curl, /Authorization/);

  await server.post(/-d '(.*)'/.exec(curl)[1]);
  await hasRows(page, [1]);
  assert.match(await page.locator('#seq-1').textContent(), /shell.*action=hello/);
  assert.equal(await page.locator('#no-events').isVisible(), false);
  await hasText(page, '#log-head', '1');
  await hasText(page, '#verdict-title', 'Keeping up');
});

test('a filter narrows history and the feed, and lives in the URL', async (t) => {
  const server = await Server.for(t);
  await server.post([appEvent('a'), FAILED_BUILD, appEvent('b', { source: 'ci' })]);
  const page = await open(t, server.url);
  await hasRows(page, [3, 2, 1]);

  await page.getByLabel('Filter by', { exact: true }).selectOption('source');
  await page.getByLabel('Filter value').fill('ci');
  await page.keyboard.press('Enter');
  await hasRows(page, [3, 2]);
  await page.getByRole('button', { name: 'critical', exact: true }).click();
  await hasRows(page, [2]);
  assert.equal(new URL(page.url()).search, '?source=ci&classification=critical');

  await server.post([appEvent('c'), FAILED_BUILD]);
  await hasRows(page, [5, 2]);
  await page.reload();
  await hasRows(page, [5, 2]);
  await page.goBack();
  await hasRows(page, [5, 3, 2]);
});

test('a time is typed in the local zone and kept in UTC', async (t) => {
  const server = await Server.for(t);
  const at = (timestamp) => appEvent('tick', { timestamp });
  await server.post([at('2026-01-31T09:00:00Z'), at('2026-01-31T10:00:00Z')]);
  const page = await open(t, server.url, { timezoneId: 'Europe/Berlin' });
  await page.getByLabel('Filter by', { exact: true }).selectOption('since');
  await page.getByLabel('Filter value').fill('2026-01-31T10:30');
  await page.getByRole('button', { name: 'Add' }).click();
  await hasRows(page, [2]);
  assert.equal(new URL(page.url()).searchParams.get('since'), '2026-01-31T09:30:00.000Z');
});

test('a filter that the server refuses is explained, and can be removed', async (t) => {
  const server = await Server.for(t);
  const page = await open(t, `${server.url}/?since=yesterday`);
  await hasText(page, '#connection-label', 'Filter refused');
  assert.match(await page.locator('#notice').textContent(), /since.*yesterday/);
  await page.getByRole('button', { name: 'Remove the filter since' }).click();
  await isLive(page);
});

test('markup in an event stays text', async (t) => {
  const markup = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>';
  const server = await Server.for(t, { config: '[types."*"]\nenabled = false' });
  const page = await open(t, server.url);
  await isLive(page);
  const payload = { action: markup, userId: markup, [markup]: 1 };
  await server.post([
    appEvent('', { source: markup, payload }),
    { source: 'test', type: markup, payload },
  ]);

  await hasText(page, '#seq-1 .source', markup);
  await page.locator('#seq-1').click();
  assert.deepEqual(
    JSON.parse(await page.getByLabel('Payload').locator('pre').textContent()),
    payload,
  );
  assert.equal(await page.locator('main :is(img[src=x], script)').count(), 0);

  await page.locator('#letters-tab').click();
  await page.locator('.letter summary').click();
  assert.equal(JSON.parse(await page.getByLabel('Body').locator('pre').textContent()).type, markup);
  assert.equal(await page.locator('main :is(img[src=x], script)').count(), 0);
  assert.equal(await page.evaluate(() => window.ran), undefined);

  const policy = (await fetch(server.url)).headers.get('content-security-policy');
  assert.match(policy, /default-src 'none'.*require-trusted-types-for 'script'/);
});

test('a payload keeps its digits and its order, live and from history', async (t) => {
  const payload =
    '{"action":"pay","big":12345678901234567890123,"exact":0.10000000000000000000010,' +
    '"2":[{},[],"}\\",:"],"1":1e2}';
  const server = await Server.for(t);
  const page = await open(t, server.url);
  const shown = async () => {
    await page.locator('#seq-1').click();
    return (await page.getByLabel('Payload').locator('pre').textContent()).replace(/\s/g, '');
  };
  await isLive(page);
  await server.post(`{"source":"test","type":"app","payload":${payload}}`);
  assert.equal(await shown(), payload);
  await page.reload();
  assert.equal(await shown(), payload);
});

test('scrolling reads all of history and comes back, with few rows drawn', async (t) => {
  // More than the page keeps, so that both ends are evicted and read again.
  const total = 2_300;
  const server = await Server.for(t);
  await server.post(appEvents(total));
  const page = await open(t, server.url);
  await hasTopRow(page, total);

  const scrollReaches = async (top, seq) => {
    let drawn = await seqs(page);
    while (!drawn.includes(seq)) {
      const [was] = drawn;
      await eventually(
        async () => {
          await page.locator('#events').evaluate((list, top) => list.scrollTo({ top }), top);
          drawn = await seqs(page);
          return Math.sign(drawn[0] - was);
        },
        Math.sign(seq - was),
      );
      assert.ok(drawn.length < 60, `${drawn.length} rows are drawn`);
      assert.deepEqual(
        drawn,
        drawn.map((_, index) => drawn[0] - index),
      );
    }
  };
  await scrollReaches(1e6, 1);
  assert.equal(await page.locator('#seq-1').getAttribute('aria-posinset'), '2000');
  await scrollReaches(0, total);
});

test('a paused list stands still, counts what arrives, and catches up', async (t) => {
  const server = await Server.for(t);
  await server.post(appEvents(2));
  const page = await open(t, server.url);
  await hasRows(page, [2, 1]);
  await page.getByRole('button', { name: 'Pause' }).click();
  await server.post(appEvents(2_500));
  await hasText(page, '#unseen', '2,500 new events');
  assert.deepEqual(await seqs(page), [2, 1]);
  await page.getByRole('button', { name: 'Resume' }).click();
  await hasTopRow(page, 2_502);
});

test('the keyboard opens an event and returns to the list', async (t) => {
  const server = await Server.for(t);
  await server.post([FAILED_BUILD, appEvent('a')]);
  const page = await open(t, server.url);
  await hasRows(page, [2, 1]);
  await page.locator('#events').focus();
  for (const key of ['ArrowDown', 'ArrowDown', 'Enter']) await page.keyboard.press(key);
  await hasText(page, '#detail-title', 'pipeline #1 critical');
  await page.keyboard.press('Escape');
  assert.equal(await page.locator('#detail').isVisible(), false);
  assert.equal(await page.locator('#events:focus').getAttribute('aria-activedescendant'), 'seq-1');
});
