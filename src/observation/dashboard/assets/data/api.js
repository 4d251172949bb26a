// The HTTP side of the server. URLs are relative to the page, so a proxy may add a path prefix.

const KEY_ITEM = 'throughline.key';
const TIMEOUT_MS = 30_000;
/** The routes that belong to the node, and not to one of its streams. */
const NODE_ROUTE = /^(keys|streams)(\/|$)/;

/**
 * @typedef {object} RequestOptions
 * @property {URLSearchParams} [query]
 * @property {unknown} [body]
 * @property {string | null} [key]
 * @property {AbortSignal} [signal]
 */

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} detail
   */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/**
 * @param {unknown} error
 * @param {number[]} statuses
 */
export function refusedWith(error, ...statuses) {
  return error instanceof Refusal && statuses.includes(error.status);
}

export class Api {
  #storage;
  #prefix;

  /**
   * @param {Storage} storage Where the key is kept.
   * @param {string | null} stream
   */
  constructor(storage, stream) {
    this.#storage = storage;
    this.#prefix = stream === null ? '' : `streams/${encodeURIComponent(stream)}/`;
  }

  get key() {
    return this.#storage.getItem(KEY_ITEM);
  }

  set key(key) {
    if (key === null) this.#storage.removeItem(KEY_ITEM);
    else this.#storage.setItem(KEY_ITEM, key);
  }

  /**
   * @param {string} path
   * @param {URLSearchParams} [query]
   */
  url(path, query) {
    const url = new URL(NODE_ROUTE.test(path) ? path : this.#prefix + path, document.baseURI);
    url.search = query?.toString() ?? '';
    return url;
  }

  /**
   * Returns the body's text, since parsing it would round its numbers.
   * @param {string} method
   * @param {string} path
   * @param {RequestOptions} [options]
   */
  async request(method, path, { query, body, key = this.key, signal } = {}) {
    // Only reads time out: a replay of many letters can take a long time.
    const timeout = method === 'GET' ? [AbortSignal.timeout(TIMEOUT_MS)] : [];
    const response = await fetch(this.url(path, query), {
      method,
      headers: key === null ? {} : { authorization: `Bearer ${key}` },
      body: JSON.stringify(body),
      cache: 'no-store',
      signal: AbortSignal.any([...timeout, ...(signal ? [signal] : [])]),
    }).catch((cause) => {
      throw new Error('the server did not answer', { cause });
    });
    if (response.ok) return response.text();
    /** @type {{detail?: string, errors?: {pointer: string, detail: string}[]} | null} */
    const problem = await response.json().catch(() => null);
    const errors = problem?.errors?.map(
      ({ pointer, detail }) => `${pointer.slice(1) || 'it'} ${detail}`,
    );
    const detail = errors?.join('; ') || problem?.detail;
    throw new Refusal(response.status, detail ?? `the server answered ${response.status}`);
  }

  /**
   * For an answer that holds no payload.
   * @param {string} method
   * @param {string} path
   * @param {RequestOptions} [options]
   */
  async json(method, path, options) {
    return JSON.parse(await this.request(method, path, options));
  }

  /** @param {URLSearchParams} query */
  socket(query) {
    const url = this.url('ws', query);
    url.protocol = url.protocol.replace('http', 'ws');
    return new WebSocket(url, this.key === null ? [] : ['throughline', `key.${this.key}`]);
  }
}
