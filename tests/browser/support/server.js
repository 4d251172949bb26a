// The real binary, on a loopback port and in a folder of its own.

import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { createInterface } from 'node:readline';
import { json } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';

export const DEADLINE_MS = 20_000;

const BINARY = process.env.THROUGHLINE_BIN
  ? resolve(process.env.THROUGHLINE_BIN)
  : fileURLToPath(new URL('../../../target/debug/throughline', import.meta.url));

export function appEvent(action, more = {}) {
  return { source: 'test', type: 'app', payload: { action }, ...more };
}

export function appEvents(count) {
  return Array.from({ length: count }, (_, index) => appEvent(`action-${index}`));
}

function announcedAddress(child) {
  let output = '';
  child.stderr.on('data', (chunk) => (output += chunk));
  return new Promise((resolve, reject) => {
    const fail = (why) => reject(new Error(`${BINARY} ${why}\n${output}`));
    setTimeout(fail, DEADLINE_MS, 'announced no address').unref();
    child.on('error', (error) => fail(`did not start: ${error.message}`));
    child.on('close', (code) => fail(`exited with ${code}`));
    createInterface({ input: child.stdout }).on('line', (line) => {
      output = `${output}${line}\n`.slice(-4096);
      const address = /"address":"([^"]+)"/.exec(line)?.[1];
      if (address) resolve(address);
    });
  });
}

export class Server {
  url;
  #folder;
  #env;
  #child;

  /** Starts a server that ends with the test. */
  static async for(t, { config, env = {} } = {}) {
    const server = new Server();
    server.#folder = await mkdtemp(join(tmpdir(), 'throughline-browser-'));
    server.#env = env;
    t.after(async () => {
      await server.stop('SIGKILL');
      await rm(server.#folder, { recursive: true });
    });
    await server.start({ config });
    return server;
  }

  /** A later start keeps the port and the data, unless it is given others. */
  async start({ config = '', data = 'data', port = this.port } = {}) {
    const file = join(this.#folder, 'throughline.toml');
    await writeFile(file, config);
    const env = {
      ...this.#env,
      PATH: process.env.PATH,
      PORT: port,
      DATA_DIR: join(this.#folder, data),
    };
    this.#child = spawn(BINARY, ['--config', file], { env, stdio: ['ignore', 'pipe', 'pipe'] });
    this.url = `http://${await announcedAddress(this.#child)}`;
  }

  get port() {
    return this.url ? new URL(this.url).port : '0';
  }

  async stop(signal = 'SIGTERM') {
    if (!this.#child?.kill(signal)) return;
    await once(this.#child, 'exit', { signal: AbortSignal.timeout(DEADLINE_MS) });
  }

  /** Answers once the events are stored. A string is sent as it is. */
  post(events) {
    return this.#call(
      'POST',
      '/events?wait=true',
      typeof events === 'string' ? events : JSON.stringify(events),
    );
  }

  get(path) {
    return this.#call('GET', path);
  }

  makeKey(settings) {
    return this.#call('POST', '/keys', JSON.stringify(settings));
  }

  put(path, body) {
    return this.#call('PUT', path, JSON.stringify(body));
  }

  postTo(stream, events) {
    return this.#call('POST', `/streams/${stream}/events?wait=true`, JSON.stringify(events));
  }

  delete(path) {
    return this.#call('DELETE', path);
  }

  async #call(method, path, body) {
    const key = this.#env.API_KEY;
    const headers = {
      'content-type': 'application/json',
      ...(key && { authorization: `Bearer ${key}` }),
    };
    const signal = AbortSignal.timeout(DEADLINE_MS);
    const response = await fetch(this.url + path, { method, headers, body, signal });
    const text = await response.text();
    assert.ok(response.ok, `${method} ${path}: ${response.status} ${text}`);
    return text ? JSON.parse(text) : undefined;
  }
}

/** Serves `handle` on a loopback port until the test ends. */
export async function listening(t, handle) {
  const server = createServer(handle);
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.after(() => server.close().closeAllConnections());
  return { server, url: `http://127.0.0.1:${server.address().port}` };
}

/** A webhook receiver. It answers with its `status`, and keeps the seqs that it has taken. */
export async function receiver(t) {
  const hook = { status: 204, taken: [] };
  const { url } = await listening(t, async (request, response) => {
    const fact = await json(request);
    if (hook.status < 300) hook.taken.push(fact.seq);
    response.writeHead(hook.status).end();
  });
  return Object.assign(hook, { url });
}
