// The main job of each screen.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import {
  enterKey,
  eventually,
  hasCount,
  hasRows,
  hasText,
  isLive,
  matches,
  press,
  useBrowser,
} from './support/browser.js';
import { Server, appEvent, appEvents, receiver } from './support/server.js';

const API_KEY = 'admin-key-for-browser-tests';

function reading(sensorId, value, minute) {
  const timestamp = new Date(Date.UTC(2026, 0, 31, 9, minute)).toISOString();
  return {
    type: 'sensor',
    timestamp,
    payload: { sensorId, metric: 'temperature', value, unit: 'C' },
  };
}

async function search(page, field, text) {
  await page.getByLabel('Filter by', { exact: true }).selectOption(field);
  await page.getByLabel('Filter value').fill(text);
  await page.keyboard.press('Enter');
}

async function searching(t, open) {
  const server = await Server.for(t);
  const order = (note, total) => ({ type: 'order', payload: { note, total } });
  await server.post([order('card declined', 5), order('paid', 500), order('Declined again', 500)]);
  const page = await open(t, server.url);
  await hasRows(page, [3, 2, 1]);
  await search(page, 'q', 'declined');
  await hasRows(page, [3, 1]);
  await matches(page, '#histogram-total', /^2 events/);
  await search(page, 'where', 'total > 100');
  await matches(page, '#notice', /refuses this filter.*begin with event/s);
  await search(page, 'where', 'event.payload.total > 100');
  await hasRows(page, [3]);
  await server.post([order('declined', 1), order('declined', 101)]);
  await hasRows(page, [5, 3]);

  await page.locator('#seq-3').click();
  await hasText(page, '#detail-title', 'order #3 normal');
  await page.reload();
  await hasText(page, '#detail-title', 'order #3 normal');
}

async function subscribing(t, open) {
  const [server, hook] = [await Server.for(t), await receiver(t)];
  await server.post(appEvents(3));
  hook.status = 503;
  const page = await open(t, `${server.url}/#subscribers`);
  await press(page, 'New subscriber');
  await page.getByLabel('Name').fill('audit');
  await page.getByLabel('URL').fill(hook.url);
  await press(page, 'Create');
  await matches(page, '.passing [role=alert]', /of this name already/);
  await page.getByLabel('Name').fill('billing');
  await page.getByLabel('Start after seq').fill('0');
  await press(page, 'Create');
  await matches(page, '.passing pre', /^whsec_/);
  await press(page, 'Done');
  await matches(
    page,
    '#subscribers-view tr:has-text("billing")',
    /failing3.*503.*\d\d:\d\d.*\d\d:\d\d/,
  );

  await page.locator('td').getByRole('link', { name: 'billing' }).click();
  await page.locator('.deliveries').getByRole('button', { name: 'Skip' }).first().click();
  await matches(page, '.passing', /without 1 fact/);
  await page.locator('.passing').getByRole('button', { name: 'Skip' }).click();
  await matches(page, '.deliveries [role=status]', /Fact 1 is a dead letter/);
  hook.status = 204;
  await eventually(() => hook.taken, [2, 3]);
  await matches(page, '#detail .facts', /healthy/);
  return { server, hook, page };
}

describe('in Firefox', () => {
  const open = useBrowser('FIREFOX');
  test('events are searched, followed and opened', (t) => searching(t, open));
  test('a subscriber is made and helped past a fact', (t) => subscribing(t, open));
});

describe('in Chromium', () => {
  const open = useBrowser();
  test('events are searched, followed and opened', (t) => searching(t, open));

  test('a subscriber is made, helped, changed, moved and deleted', async (t) => {
    const { server, hook, page } = await subscribing(t, open);
    const told = (pattern) => matches(page, '.deliveries [role=status]', pattern);
    await press(page, 'Resend…');
    await page.getByLabel('Seq', { exact: true }).fill('2');
    await page.keyboard.press('Enter');
    await eventually(() => hook.taken, [2, 3, 2]);

    const retry = { max_retries: 7, initial_delay: '2s' };
    await server.put('/subscribers/billing', { handler: 'webhook', filter: {}, retry });
    await press(page, 'Edit');
    await page.getByLabel('Filter, as JSON').fill('{"type": "*app"}');
    await press(page, 'Save');
    await matches(page, '.passing [role=alert]', /filter\/type/);
    await page.getByLabel('Filter, as JSON').fill('{"type": "app"}');
    await press(page, 'Save');
    await told(/Saved/);
    await press(page, 'Disable');
    await matches(page, '#detail .facts', /disabled/);
    const saved = await server.get('/subscribers/billing');
    assert.deepEqual([saved.filter, saved.retry, saved.enabled], [{ type: 'app' }, retry, false]);

    await server.post([{ type: 'other' }, ...appEvents(2)]);
    await press(page, 'Seek…');
    await page.getByLabel('Go on after seq').fill('5');
    await press(page, 'Continue');
    await matches(page, '[role=alertdialog]', /1 fact of seqs 4 to 5 will never be sent/);
    await press(page, 'Move');
    await told(/after seq 5/);
    await press(page, 'Delete');
    await matches(page, '[role=alertdialog]', /not get the 1 fact that/);
    await press(page, 'Cancel');
    await press(page, 'Enable');
    await eventually(() => hook.taken, [2, 3, 2, 6]);
    await press(page, 'Delete');
    await page.getByRole('alertdialog').getByRole('button', { name: 'Delete' }).click();
    await hasText(page, '#subscribers-view [role=status]', 'Deleted billing.');
    await hasCount(page, 'td a:text("billing")', 0);
  });

  test('dragging across the histogram picks a time range', async (t) => {
    const server = await Server.for(t);
    await server.post([0, 20, 30, 59].map((minute) => reading('a', 1, minute)));
    const page = await open(t, server.url);
    await hasText(page, '#histogram-total', '4 events, 60 s a bar');
    const { x, y, width } = await page.locator('#histogram svg').boundingBox();
    await page.mouse.move(x + width * 0.76, y + 10);
    await page.mouse.down();
    await page.mouse.move(x + width * 0.26, y + 10);
    await page.mouse.up();
    await hasRows(page, [3, 2]);
    assert.deepEqual(Object.fromEntries(new URL(page.url()).searchParams), {
      since: '2026-01-31T09:15:00.000Z',
      until: '2026-01-31T09:46:00.000Z',
    });
  });

  test('each subject has its latest value, and a chart', async (t) => {
    const server = await Server.for(t);
    await server.post([reading('a/1 %', 20, 5), reading('a/1 %', 12.5, 1), reading('b', 7, 2)]);
    const page = await open(t, `${server.url}/#latest`);
    await matches(page, '#latest-view tbody', /a\/1 %.*value=20 .*b.*value=7/);
    await page.getByRole('link', { name: 'a/1 %' }).click();
    await eventually(() => page.locator('#detail .chart-top').allTextContents(), ['20', '12.5']);
    await server.post(reading('a/1 %', 31, 6));
    await matches(page, '#latest-view tbody', /value=31/);
    await page.reload();
    await matches(page, '#detail .chart-top', /^31 12.5$/);
  });

  test('alerts show what is firing, and lead to their events', async (t) => {
    const config =
      '[alerts.spike]\nby = "source"\nabove = 1\nwindow = "1h"\n[alerts.calm]\nsilent_for = "1h"';
    const server = await Server.for(t, { config });
    const page = await open(t, `${server.url}/#alerts`);
    await matches(page, '#alerts-view tbody', /calmquiet.*spikequietMore than 1 in 1h, by source/);
    await server.post([appEvent('a', { source: 'api' }), appEvent('b', { source: 'api' })]);
    await matches(page, '#alerts-view tbody', /calmquiet.*spikefiring.*api$/);
    await page.getByRole('link', { name: 'spike' }).click();
    await hasRows(page, [3]);
  });

  test('the verdict names a failing subscriber among more than the frame lists', async (t) => {
    const [server, hook] = [await Server.for(t), await receiver(t)];
    hook.status = 503;
    for (let index = 0; index < 60; index++) {
      await server.put(`/subscribers/a${index}`, { handler: 'pull', filter: { type: 'none' } });
    }
    const failing = { handler: 'webhook', url: hook.url, filter: {} };
    await server.put('/subscribers/z', failing);
    await server.post(appEvents(1));
    const page = await open(t, server.url);
    await hasText(page, '#verdict-title', '1 subscriber failing');
    await hasText(page, '#verdict-detail', 'z');
    await server.put('/subscribers/z', { ...failing, enabled: false });
    await hasText(page, '#verdict-title', 'Keeping up');
    await hasText(page, '#subscribers-note', '52 of 63 are shown: 62 healthy, 1 disabled.');
  });

  test('a key is made, shown once, and revoked', async (t) => {
    const server = await Server.for(t, { env: { API_KEY } });
    const page = await open(t, `${server.url}/#keys`);
    await enterKey(page, API_KEY);
    await press(page, 'New key');
    await page.getByLabel('Name').fill('viewer');
    await page.getByRole('checkbox', { name: 'read' }).check();
    await page.getByLabel('Only these events').fill('{"subject": "cus_42"}');
    await press(page, 'Create');
    const key = await page.locator('.passing pre').textContent();
    await press(page, 'Done');
    await matches(page, '#keys-view tbody', /viewer.*readsubject cus_42/);
    assert.ok(!(await page.content()).includes(key));
    const status = async () =>
      (await fetch(`${server.url}/events`, { headers: { authorization: `Bearer ${key}` } })).status;
    assert.equal(await status(), 200);

    await press(page, 'Revoke');
    await matches(page, '[role=alertdialog]', /Revoke viewer\?1 key/);
    await press(page, 'Revoke');
    await eventually(status, 401);
  });

  test('each stream has its own page', async (t) => {
    const server = await Server.for(t, { config: '[streams.logs]' });
    await server.post(appEvents(1));
    await server.postTo('logs', appEvents(2));
    const page = await open(t, server.url);
    await hasRows(page, [1]);
    await page.getByLabel('Stream').selectOption('logs');
    await page.waitForURL(/stream=logs/);
    await isLive(page);
    await search(page, 'type', 'app');
    await hasRows(page, [2, 1]);
    await hasText(page, '#log-head', '2');
    await page.goto(`${server.url}/?stream=gone`);
    await hasText(page, '#connection-label', 'No such stream');
  });
});
