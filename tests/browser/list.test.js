// The list of events says what is true, and does what was meant.

import assert from 'node:assert/strict';
import { test } from 'node:test';

import {
  PHONE,
  eventually,
  hasRows,
  hasText,
  hasTopRow,
  isLive,
  matches,
  press,
  seqs,
  useBrowser,
} from './support/browser.js';
import { Server, appEvent, appEvents } from './support/server.js';

const open = useBrowser();

async function withEvents(t, events, options) {
  const server = await Server.for(t);
  await server.post(events);
  const page = await open(t, server.url, options);
  await hasTopRow(page, events.length);
  return { server, page };
}

function isInView(page, selector) {
  return page.locator(selector).evaluate((node) => {
    const { x, y, width, height } = node.getBoundingClientRect();
    return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
  });
}

function scrollTo(page, top) {
  return page.locator('#events').evaluate((list, top) => list.scrollTo({ top }), top);
}

test('a press whose release never comes does not freeze the list', async (t) => {
  const { server, page } = await withEvents(t, appEvents(1));
  await page.locator('#seq-1').hover();
  await page.mouse.down({ button: 'right' });
  await server.post(appEvent('next'));
  await hasRows(page, [2, 1]);
});

test('a held list says so in view, also on a phone', async (t) => {
  const { page } = await withEvents(t, appEvents(60), PHONE);
  await scrollTo(page, 200);
  await hasText(page, '#connection-label', 'Held');
  for (const top of [0, 600]) {
    await page.evaluate((top) => scrollTo(0, top), top);
    assert.ok(await isInView(page, '#connection-label'));
  }
  await scrollTo(page, 0);
  await isLive(page);
});

test('a row shows its reading, its body, its year and its text in the right direction', async (t) => {
  const { page } = await withEvents(
    t,
    [
      { type: 'sensor', payload: { sensorId: '90', value: 90, metric: '90', unit: 'C' } },
      { type: 'log', payload: { a: 1, b: 2, c: 3, d: 4, e: 5, f: 6, g: 7, body: 'the message' } },
      appEvent('invoice\u202efdp.exe', {
        timestamp: '2019-03-04T09:30:00Z',
        subject: 'long-'.repeat(9),
      }),
    ],
    { viewport: { width: 1280, height: 800 }, timezoneId: 'UTC' },
  );
  await hasText(page, '#seq-1 .summary', 'value=90 metric=90 unit=C ');
  await matches(page, '#seq-2 .summary', /^the message/);
  await hasText(page, '#seq-3 .time', 'Mar 4 2019 09:30');
  assert.ok(
    await page.locator('#seq-3 .time').evaluate((node) => node.scrollWidth <= node.clientWidth),
  );
  assert.equal(await page.locator('#seq-3 .subject').getAttribute('title'), 'long-'.repeat(9));
  assert.ok(await page.locator('#seq-3 .seq').isVisible());
  await page.locator('#seq-3').click();
  assert.ok(!(await page.locator('main').textContent()).includes('\u202e'));
  const payload = JSON.parse(await page.getByLabel('Payload').locator('pre').textContent());
  assert.equal(payload.action, 'invoice\u202efdp.exe');
});

test('a filter with no match says so, beside a gap and for an empty range', async (t) => {
  const server = await Server.for(t, { config: '[retention]\nmax_age = "5s"\nmin_age = "5s"' });
  await server.post(appEvents(3));
  await eventually(async () => (await server.get('/events')).gap?.to, 2);
  const page = await open(t, `${server.url}/?type=absent`);
  await page.getByText('No event matches').waitFor();
  assert.ok(await isInView(page, '.row.gap'));
  await page.goto(`${server.url}/?since=2026-02-01T00:00:00Z&until=2026-01-01T00:00:00Z`);
  await matches(page, '#no-match-why', /None ever can/);
});

test('a pause outlasts a change of filter, and its button works on an empty list', async (t) => {
  const { server, page } = await withEvents(t, appEvents(1));
  await press(page, 'Pause');
  await press(page, 'critical');
  await page.getByText('No event matches').waitFor();
  await hasText(page, '#connection-label', 'Paused');
  await server.post({ type: 'log', payload: { body: 'b', severity: 'error' } });
  await page.getByRole('button', { name: '1 new event' }).waitFor();
  assert.deepEqual(await seqs(page), []);
  await press(page, '1 new event');
  await hasRows(page, [2]);
});

test('what has been scrolled to is no longer counted as new', async (t) => {
  const { server, page } = await withEvents(t, appEvents(2_100));
  const scrollUntil = (top, seq) =>
    eventually(async () => (await scrollTo(page, top), (await seqs(page)).includes(seq)), true);
  await press(page, 'Pause');
  await scrollUntil(1e6, 1);
  await server.post(appEvents(5));
  await hasText(page, '#unseen', '5 new events');
  await scrollUntil(0, 2_105);
  await hasText(page, '#unseen', 'Back to live');
});

test('a tag of an entry replaces the last, and values that widen the filter say "or"', async (t) => {
  const { page } = await withEvents(t, [appEvent('a'), appEvent('b')]);
  for (const tag of ['app', 'a']) {
    await page.locator('#seq-1').click();
    await page.getByTitle('Show only this tag').getByText(tag, { exact: true }).click();
    await matches(page, '#conditions', new RegExp(`^tag${tag}Clear$`));
    await hasRows(page, tag === 'a' ? [1] : [2, 1]);
  }
  await press(page, 'normal');
  await press(page, 'warning');
  await matches(page, '#conditions', /normalorclassificationwarning/);
});

test('an entry opens at its top, and the list keeps its place when its rows change height', async (t) => {
  const long = {
    action: 'a',
    ...Object.fromEntries(Array.from({ length: 90 }, (_, n) => [`m${n}`, n])),
  };
  const events = Array.from({ length: 600 }, () => ({ type: 'app', payload: long }));
  const { page } = await withEvents(t, events, { viewport: { width: 1024, height: 768 } });
  await eventually(
    async () => (await scrollTo(page, 400 * 30), (await seqs(page)).includes(198)),
    true,
  );
  const height = async () => (await page.locator('#seq-198').boundingBox()).height;
  const before = await height();
  await page.locator('#seq-198').click();
  assert.notEqual(await height(), before);
  assert.ok(await isInView(page, '#seq-198'));
  await page.locator('#detail').evaluate((panel) => panel.scrollTo(0, 500));
  await page.keyboard.press('ArrowDown');
  await matches(page, '#detail-title', /#197/);
  assert.equal(await page.locator('#detail').evaluate((panel) => panel.scrollTop), 0);
});

test('on a phone an entry keeps the focus, ignores a second tap, and is closed by Back', async (t) => {
  const { page } = await withEvents(t, appEvents(2), PHONE);
  await press(page, 'normal');
  await hasRows(page, [2, 1]);
  // Both taps are made within the page, so that a slow machine cannot part them.
  await page.evaluate(() => {
    const tap = (node) => node.dispatchEvent(new MouseEvent('click', { bubbles: true, detail: 1 }));
    tap(document.getElementById('seq-2'));
    tap(document.querySelector('#detail .chip'));
  });
  await matches(page, '#detail-title', /#2/);
  for (let tabs = 0; tabs < 12; tabs++) {
    await page.keyboard.press('Tab');
    assert.ok(
      await page.evaluate(() => document.activeElement.matches('body, #detail, #detail *')),
    );
  }
  await page.goBack();
  await page.locator('#detail').waitFor({ state: 'hidden' });
  assert.equal(new URL(page.url()).search, '?classification=normal');
});

test('on a phone nothing to tap is under 44 px, and no screen is too wide', async (t) => {
  const { page } = await withEvents(t, [appEvent('a', { subject: 's' })], PHONE);
  for (const screen of [
    'live',
    'live/1',
    'latest',
    'subscribers',
    'subscribers/audit',
    'alerts',
    'dead-letters',
    'keys',
  ]) {
    await page.evaluate((screen) => (location.hash = screen), screen);
    await page
      .locator(
        screen.includes('/') ? '#detail dd' : `#${screen}-view :is(td, .empty, [data-seq]):visible`,
      )
      .first()
      .waitFor();
    const small = await page.$$eval('a, button, select, input, [role=option]', (nodes) =>
      nodes
        .filter(
          (node) => node.checkVisibility() && Math.min(node.offsetWidth, node.offsetHeight) < 44,
        )
        .map((node) => node.textContent),
    );
    assert.deepEqual(
      [small, await page.evaluate(() => document.documentElement.scrollWidth)],
      [[], 390],
      screen,
    );
  }
});

test('the keyboard walks open entries, leaves the filter, and types a year of four digits', async (t) => {
  const { page } = await withEvents(t, appEvents(3), { locale: 'en-US' });
  await page.keyboard.press('/');
  for (const key of ['Escape', 'ArrowDown', 'Enter', 'ArrowDown', 'ArrowDown'])
    await page.keyboard.press(key);
  await matches(page, '#detail-title', /#1/);
  await page.getByLabel('Filter by', { exact: true }).selectOption('since');
  await page.getByLabel('Filter value').focus();
  await page.keyboard.type('013120260930A');
  assert.equal(await page.getByLabel('Filter value').inputValue(), '2026-01-31T09:30');
});
