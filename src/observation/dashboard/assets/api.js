// The HTTP side of the server. URLs are relative to the page, so a proxy may add a path prefix.

const KEY_ITEM = 'throughline.key';
const TIMEOUT_MS = 30_000;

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

  /** @param {Storage} storage Where the key is kept. */
  constructor(storage) {
    this.#storage = storage;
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
    const url = new URL(path, document.baseURI);
    url.search = query?.toString() ?? '';
    return url;
  }

  /**
   * Returns the body's text, since parsing it would round its numbers.
   * @param {string} method
   * @param {string} path
   * @param {{query?: URLSearchParams, key?: string | null}} [options]
   */
  async request(method, path, { query, key = this.key } = {}) {
    const response = await fetch(this.url(path, query), {
      method,
      headers: key === null ? {} : { authorization: `Bearer ${key}` },
      cache: 'no-store',
      // Only reads time out: a replay of many letters can take a long time.
      signal: method === 'GET' ? AbortSignal.timeout(TIMEOUT_MS) : null,
    }).catch((cause) => {
      throw new Error('the server did not answer', { cause });
    });
    if (response.ok) return response.text();
    const problem = await response.json().catch(() => null);
    throw new Refusal(response.status, problem?.detail ?? `the server answered ${response.status}`);
  }

  /** @param {URLSearchParams} query */
  socket(query) {
    const url = this.url('ws', query);
    url.protocol = url.protocol.replace('http', 'ws');
    return new WebSocket(url, this.key === null ? [] : ['throughline', `key.${this.key}`]);
  }
}
