import assert from 'node:assert/strict';
import { request } from 'node:http';
import { connect } from 'node:net';
import { test } from 'node:test';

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
import { DEADLINE_MS, Server, appEvent, listening } from './support/server.js';

const open = useBrowser();

const API_KEY = 'admin-key-for-browser-tests';
const READ_KEY = 'read-key-for-browser-tests';

/** A blank page on an origin of its own, standing for a user's web app. */
async function webApp(t) {
  const { url } = await listening(t, (_, response) => {
    response
      .writeHead(200, { 'content-type': 'text/html' })
      .end('<!doctype html><title>App</title>');
  });
  return url;
}

function postFrom(page, server, event) {
  const post = ([url, key, body]) => {
    const headers = { authorization: `Bearer ${key}`, 'content-type': 'application/json' };
    return fetch(`${url}/events?wait=true`, { method: 'POST', headers, body }).then(
      async (response) => (await response.json()).seq,
      () => 'blocked',
    );
  };
  return page.evaluate(post, [server.url, API_KEY, JSON.stringify(event)]);
}

function firstActionFrom(page, server) {
  const listen = ([url, key, deadline]) =>
    new Promise((resolve) => {
      const socket = new WebSocket(`${url.replace('http', 'ws')}/ws?after=0`, [
        'throughline',
        `key.${key}`,
      ]);
      socket.onmessage = (message) => {
        const { type, data } = JSON.parse(message.data);
        if (type === 'event') resolve(data.raw.payload.action);
      };
      socket.onerror = () => resolve('blocked');
      setTimeout(resolve, deadline, 'silent');
    });
  return page.evaluate(listen, [server.url, API_KEY, DEADLINE_MS]);
}

test('the key is asked for, checked, and kept in the tab and out of URLs', async (t) => {
  const server = await Server.for(t, { env: { API_KEY } });
  const page = await open(t, server.url);
  const urls = [];
  page.on('request', (request) => urls.push(request.url()));
  page.on('websocket', (socket) => urls.push(socket.url()));

  await enterKey(page, 'not-the-key-of-this-server');
  await hasText(page, '#key-error', 'Not accepted: this key is not known.');
  await enterKey(page, API_KEY);
  await page.locator('#no-events').waitFor();
  assert.match(await page.locator('#example').textContent(), /Authorization: Bearer \$API_KEY/);

  await page.reload();
  await isLive(page);
  await server.post(appEvent('hello'));
  await hasRows(page, [1]);
  const stored = await page.evaluate(() => [sessionStorage, localStorage].map(Object.values));
  assert.deepEqual(stored, [[API_KEY], []]);
  assert.ok(urls.some((url) => url.startsWith('ws:')));
  assert.deepEqual(
    [...urls, page.url()].filter((url) => url.includes(API_KEY)),
    [],
  );

  await page.getByRole('button', { name: 'Change the key' }).click();
  await page.getByRole('button', { name: 'Forget the key' }).click();
  await hasText(page, '#connection-label', 'Key needed');
  await hasRows(page, []);
});

test('a key without the admin scope is told why it sees no dead letters', async (t) => {
  const config = '[keys.viewer]\nkey_env = "READ_KEY"\nscopes = ["read"]';
  const server = await Server.for(t, { config, env: { API_KEY, READ_KEY } });
  const page = await open(t, server.url);
  await enterKey(page, READ_KEY);
  await isLive(page);
  await page.locator('#letters-tab').click();
  await page.getByText('Dead letters need the admin scope').waitFor();

  await page.getByRole('button', { name: 'Use another key' }).click();
  await enterKey(page, API_KEY);
  await page.locator('#letters-none').waitFor();
  assert.equal(await page.locator('#letters-denied').isVisible(), false);
});

test('a web app on a listed origin can post and listen, and one on another cannot', async (t) => {
  const [listed, unlisted] = [await webApp(t), await webApp(t)];
  const config = `[http]\nallowed_origins = ["${listed}"]`;
  const server = await Server.for(t, { config, env: { API_KEY } });

  const friend = await open(t, listed);
  assert.equal(await postFrom(friend, server, appEvent('listed')), 1);
  assert.equal(await firstActionFrom(friend, server), 'listed');

  const stranger = await open(t, unlisted);
  assert.equal(await postFrom(stranger, server, appEvent('unlisted')), 'blocked');
  assert.equal(await firstActionFrom(stranger, server), 'blocked');
  assert.equal((await server.post(appEvent('next'))).seq, 2);
});

test("a customer's page follows and sends its own events, until its key is revoked", async (t) => {
  const origin = await webApp(t);
  const config = `[http]\nallowed_origins = ["${origin}"]`;
  const server = await Server.for(t, { config, env: { API_KEY } });
  const { id, key } = await server.makeKey({
    name: 'customer-42',
    scopes: ['read', 'ingest'],
    filter: { subject: 'cus_42' },
    expiresIn: '1h',
  });
  await server.post([
    { type: 'invoice.paid', subject: 'cus_7' },
    { type: 'invoice.sent', subject: 'cus_42' },
  ]);

  const page = await open(t, origin);
  const follow = ([url, key]) => {
    window.seen = [];
    window.feed = new EventSource(`${url}/sse?after=0&key=${key}`);
    window.feed.onmessage = (message) => {
      const { type, data } = JSON.parse(message.data);
      window.seen.push(type === 'event' ? data.raw.type : type);
    };
  };
  const beacon = ([url, key, event]) =>
    navigator.sendBeacon(`${url}/events?key=${key}`, JSON.stringify(event));
  const seen = () => page.evaluate(() => window.seen);
  await page.evaluate(follow, [server.url, key]);
  await page.evaluate(beacon, [server.url, key, { type: 'forged', subject: 'cus_7' }]);
  await page.evaluate(beacon, [server.url, key, { type: 'page.viewed', subject: 'cus_42' }]);
  await eventually(seen, ['hello', 'invoice.sent', 'page.viewed']);

  await server.delete(`/keys/${id}`);
  await eventually(() => page.evaluate(() => window.feed.readyState === EventSource.CLOSED), true);
  assert.equal((await server.post({ type: 'later', subject: 'cus_42' })).seq, 4);
  assert.deepEqual(await seen(), ['hello', 'invoice.sent', 'page.viewed']);
});

test('a restricted key gets a working page with its own events and nothing else', async (t) => {
  const server = await Server.for(t, { config: '[streams.shop]', env: { API_KEY } });
  const settings = { name: 'k', scopes: ['read'], streams: ['shop'], filter: { subject: 'mine' } };
  const { key } = await server.makeKey(settings);
  const about = (subject) => ({ type: 'order', subject, payload: { total: 5 } });
  await server.postTo('shop', [about('mine'), about('theirs')]);
  const page = await open(t, server.url);
  await enterKey(page, key);
  await page.waitForURL(/stream=shop/);
  await isLive(page);
  await server.postTo('shop', [about('theirs'), about('mine')]);
  await hasRows(page, [4, 1]);
  await matches(page, '#histogram-total', /^2 events/);
  assert.equal(await page.title(), 'Throughline');
  assert.deepEqual(await page.locator('.tabs a:visible').allTextContents(), ['Events', 'Latest']);
  assert.equal(await page.locator('.pipeline').isVisible(), false);
  await page.getByRole('link', { name: 'Latest' }).click();
  await hasText(page, '#latest-view td a', 'mine');
});

test('a check that is cancelled changes nothing, and one that fails says why', async (t) => {
  const config = '[keys.viewer]\nkey_env = "READ_KEY"\nscopes = ["read"]';
  const server = await Server.for(t, { config, env: { API_KEY, READ_KEY } });
  const page = await open(t, server.url);
  await enterKey(page, API_KEY);
  await isLive(page);
  const held = new Promise((resolve) => page.route('**/streams', resolve, { times: 1 }));
  await press(page, 'Change the key');
  await enterKey(page, READ_KEY);
  const check = await held;
  await press(page, 'Cancel');
  await check.continue();

  await server.stop();
  await hasText(page, '#connection-label', 'Reconnecting');
  assert.deepEqual(await page.evaluate(() => Object.values(sessionStorage)), [API_KEY]);
  await press(page, 'Change the key');
  await enterKey(page, READ_KEY);
  await hasText(page, '#key-error', 'It could not be checked: the server did not answer.');
});

test('a refused key leaves nothing on the page, and is tried until it works again', async (t) => {
  const config = '[keys.oncall]\nkey_env = "READ_KEY"\nscopes = ["admin"]';
  const server = await Server.for(t, { config, env: { API_KEY, READ_KEY } });
  await server.post([appEvent('confidential'), { source: 'confidential' }]);
  const page = await open(t, server.url);
  await enterKey(page, READ_KEY);
  await hasRows(page, [1]);
  await page.locator('#letters-tab').click();
  await hasCount(page, '.letter', 1);

  await server.stop();
  await server.start();
  await hasText(page, '#key-error', 'Not accepted: this key is not known.');
  assert.equal(await page.title(), 'Key needed · Throughline');
  assert.doesNotMatch(await page.content(), /confidential/);
  await server.stop();
  await server.start({ config });
  await hasCount(page, '.letter', 1);
  assert.equal(await page.locator('#key-dialog').isVisible(), false);
});

test('every screen works behind a proxy with a path prefix', async (t) => {
  const server = await Server.for(t, { config: '[streams.logs]' });
  const outside = [];
  const inner = (url) =>
    url.startsWith('/ops/') ? url.slice('/ops'.length) : outside.push(url) && '/outside';
  const proxy = await listening(t, ({ url, method, headers }, response) => {
    const passed = request(server.url + inner(url), { method, headers }, (answer) =>
      answer.pipe(response.writeHead(answer.statusCode, answer.headers)),
    );
    passed.on('error', () => response.destroy()).end();
  });
  proxy.server.on('upgrade', ({ url, headers }, socket) => {
    const upstream = connect(server.port, '127.0.0.1').on('error', () => socket.destroy());
    const lines = Object.entries(headers).map(([name, value]) => `${name}: ${value}\r\n`);
    upstream.write(`GET ${inner(url)} HTTP/1.1\r\n${lines.join('')}\r\n`);
    socket
      .on('error', () => upstream.destroy())
      .pipe(upstream)
      .pipe(socket);
  });
  const page = await open(t, `${proxy.url}/ops/`);
  await page.getByLabel('Stream').selectOption('logs');
  await page.waitForURL(`${proxy.url}/ops/?stream=logs#live`);
  await server.postTo('logs', appEvent('a', { subject: 'ann' }));
  await hasRows(page, [1]);
  const screens = {
    Latest: 'ann',
    Subscribers: 'No subscribers',
    Alerts: 'No alerts',
    'Dead letters': 'No dead letters',
    Keys: 'No keys',
  };
  for (const [name, text] of Object.entries(screens)) {
    await page.locator('.tabs').getByRole('link', { name }).click();
    await page.locator('.view:visible').getByText(text, { exact: true }).waitFor();
  }
  assert.deepEqual(outside, []);
});
