// Follows the log over a WebSocket, and picks up where it stopped after any interruption.

/** @import { Api } from './api.js' */
/** @import { Gap, Row } from './rows.js' */
/** @import { Stats } from './samples.js' */
import { refusedWith } from './api.js';
import { reason } from '../widgets/format.js';
import { member } from './json-text.js';

/**
 * @typedef {'connecting' | 'live' | 'reconnecting' | 'locked' | 'refused' | 'missing'} FeedState
 *
 * @typedef {object} Listener
 * @property {(state: FeedState, detail?: string) => void} state
 * @property {(log: string, head: number) => void} start Rows follow from the seq after `head`.
 * @property {(isRestricted: boolean) => void} access A restricted key gets no stats.
 * @property {(row: Row, log: string) => void} row
 * @property {(gap: Gap, log: string) => void} gap
 * @property {(stats: Stats) => void} stats
 */

const FIRST_DELAY_MS = 250;
const MAX_DELAY_MS = 5_000;
/** Stats frames never stop, so silence means a dead connection that nobody has closed. */
const SILENCE_MS = 15_000;
/** Without them a silence says nothing, so after this long the connection is replaced to be sure. */
const RESTRICTED_SILENCE_MS = 60_000;
const WATCH_EVERY_MS = 5_000;
/** One failure can be a server that was just starting. */
const FAILURES_BEFORE_HINT = 3;

// Under load most entries are evicted unseen, so they are not parsed until they are drawn.
const EVENT_PREFIX = '{"type":"event","data":';
const SEQ = /^\{"seq":(\d+),/;

export class Feed {
  #api;
  #listener;
  #filter = new URLSearchParams();
  /** @type {{log: string, after: number} | null} */
  #cursor = null;
  #greetedBy = '';
  #expectsStats = true;
  #failures = 0;
  #attempt = new AbortController();

  /**
   * @param {Api} api
   * @param {Listener} listener
   */
  constructor(api, listener) {
    this.#api = api;
    this.#listener = listener;
  }

  /**
   * Starts again at the head of the log.
   * @param {URLSearchParams} filter
   */
  follow(filter) {
    this.#filter = filter;
    this.#cursor = null;
    this.#failures = 0;
    this.#listener.state('connecting');
    this.#connect();
  }

  #connect() {
    this.#attempt.abort();
    const { signal } = (this.#attempt = new AbortController());
    const query = new URLSearchParams(this.#filter);
    for (const [name, value] of Object.entries(this.#cursor ?? {})) query.set(name, String(value));
    const socket = this.#api.socket(query);

    let silentMs = 0;
    this.#expectsStats = true;
    const watchdog = setInterval(() => {
      silentMs += WATCH_EVERY_MS;
      if (this.#expectsStats && silentMs >= SILENCE_MS) this.#recover();
      else if (silentMs >= RESTRICTED_SILENCE_MS) this.#connect();
    }, WATCH_EVERY_MS);
    const receive = (/** @type {MessageEvent<string>} */ { data }) => {
      silentMs = 0;
      this.#receive(data);
    };
    socket.addEventListener('message', receive, { signal });
    socket.addEventListener('close', () => this.#recover(), { signal });
    signal.addEventListener('abort', () => {
      clearInterval(watchdog);
      socket.close();
    });
  }

  /** @param {string} text */
  #receive(text) {
    const entry = text.startsWith(EVENT_PREFIX) ? text.slice(EVENT_PREFIX.length, -1) : '';
    const seq = SEQ.exec(entry)?.[1];
    if (seq) return this.#deliver({ seq: Number(seq), text: entry });

    const { type, data } = JSON.parse(text);
    if (type === 'event') this.#deliver({ seq: data.seq, text: member(text, 'data') ?? '' });
    else if (type === 'stats') this.#listener.stats(data);
    else if (type === 'hello') this.#greet(data);
    else if (type === 'gap') {
      this.#cursor = { log: this.#greetedBy, after: data.to };
      this.#listener.gap(data, this.#greetedBy);
    }
  }

  /** @param {Row} row */
  #deliver(row) {
    this.#cursor = { log: this.#greetedBy, after: row.seq };
    this.#listener.row(row, this.#greetedBy);
  }

  /**
   * A cursor keeps its own log's id until a frame moves it: a seq means nothing in another log.
   * @param {{log: string, head: number, restricted?: boolean}} hello
   */
  #greet({ log, head, restricted = false }) {
    this.#expectsStats = !restricted;
    this.#listener.access(restricted);
    this.#greetedBy = log;
    this.#failures = 0;
    if (this.#cursor === null) {
      this.#cursor = { log, after: head };
      this.#listener.start(log, head);
    }
    this.#listener.state('live');
  }

  async #recover() {
    this.#attempt.abort();
    const { signal } = (this.#attempt = new AbortController());
    if (this.#cursor && this.#failures === 0) this.#listener.state('reconnecting');
    const error = await this.#diagnose();
    if (signal.aborted) return;
    if (refusedWith(error, 400)) return this.#listener.state('refused', reason(error));

    const delay = Math.min(FIRST_DELAY_MS * 2 ** this.#failures++, MAX_DELAY_MS);
    const hint = 'HTTP works and the WebSocket does not: a proxy must pass on Upgrade and Host.';
    if (refusedWith(error, 401, 403, 404)) {
      // The key or the stream may come back, and what was read before is no longer shown.
      this.#cursor = null;
      this.#listener.state(refusedWith(error, 404) ? 'missing' : 'locked', reason(error));
    } else if (refusedWith(error, 503))
      this.#listener.state('reconnecting', `The server says: ${reason(error)}.`);
    else
      this.#listener.state(
        'reconnecting',
        !error && this.#failures >= FAILURES_BEFORE_HINT ? hint : '',
      );
    setTimeout(() => signal.aborted || this.#connect(), delay * (0.5 + Math.random() / 2));
  }

  /**
   * A browser hides why an upgrade failed. An empty history request runs the same checks.
   * @returns {Promise<unknown>} The error, or null.
   */
  #diagnose() {
    const query = new URLSearchParams([...this.#filter, ['before', '1']]);
    return this.#api.request('GET', 'events', { query }).then(
      () => null,
      (error) => error,
    );
  }
}
