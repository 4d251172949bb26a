// Joins the feed and the history into one list. The live `RowWindow` always follows the feed. While
// the list is held (paused), the user sees a copy that only history can extend.

/** @import { Api } from '../data/api.js' */
/** @import { Gap, Row } from '../data/rows.js' */
import { reason } from '../widgets/format.js';
import { pageItems } from '../data/json-text.js';
import { MAX_CHARS, MAX_ROWS, PAGE_ROWS, RowWindow, gapRow } from '../data/rows.js';

export class Timeline {
  started = false;
  loading = false;
  /** @type {string | null} Why history could not be read. No more is read until it is cleared. */
  error = null;
  onchange = () => {};

  #api;
  #filter = new URLSearchParams();
  #log = '';
  #live = new RowWindow();
  /** @type {RowWindow | null} */
  #held = null;
  /** @type {Row[]} */
  #arrivals = [];
  #arrivedChars = 0;
  #generation = 0;
  /** Entries that have arrived since the list was held, less those that it has read from history. */
  #unseen = 0;
  /** The newest seq that the held list has had. */
  #heldThrough = 0;

  /** @param {Api} api */
  constructor(api) {
    this.#api = api;
  }

  get shown() {
    this.#settle();
    return this.#held ?? this.#live;
  }

  get unseen() {
    return Math.max(0, this.#unseen);
  }

  /** Whether the top of the list is somewhere in history. */
  get awayFromLive() {
    return this.#held !== null && this.#held.newer !== null;
  }

  /** @param {boolean} still */
  hold(still) {
    if (still === (this.#held !== null)) return;
    // Arrivals stay out of the copy: it is what the reader was last shown.
    this.#unseen = still ? this.#arrivals.length : 0;
    this.#heldThrough = this.#live.rows[0]?.seq ?? (this.#live.older ?? 1) - 1;
    this.#held = still ? this.#live.copy() : null;
  }

  /** @param {URLSearchParams} filter */
  reset(filter) {
    this.#filter = filter;
    this.#generation++;
    this.#live = new RowWindow();
    this.#held = null;
    this.#arrivals = [];
    this.#arrivedChars = this.#unseen = 0;
    this.started = this.loading = false;
    this.error = null;
    this.onchange();
  }

  /**
   * @param {string} log
   * @param {number} head
   */
  start(log, head) {
    this.reset(this.#filter);
    this.#log = log;
    this.#live.older = head > 0 ? head + 1 : null;
    this.started = true;
  }

  /**
   * @param {Row} row
   * @param {string} log After a restore, the rows go on under a new id, perhaps with no gap.
   */
  add(row, log) {
    this.#log = log;
    this.#arrivals.push(row);
    this.#arrivedChars += row.text.length;
    if (this.#held && !row.gap) this.#unseen++;
    // A hidden tab draws nothing, so the bound cannot wait for the next frame.
    if (this.#arrivals.length >= MAX_ROWS || this.#arrivedChars >= MAX_CHARS) this.#settle();
    this.onchange();
  }

  /**
   * @param {Gap} gap
   * @param {string} log
   */
  addGap(gap, log) {
    if (gap.reason === 'unknown_cursor') this.start(log, 0);
    if (gap.reason === 'restored') this.start(log, gap.to);
    this.add(gapRow(gap), log);
  }

  clearError() {
    this.error = null;
    this.onchange();
  }

  #settle() {
    if (this.#arrivals.length === 0) return;
    this.#live.addNewer(this.#arrivals);
    this.#arrivals = [];
    this.#arrivedChars = 0;
  }

  /**
   * Reads one page of history at an end of what is shown, if there is one.
   * @param {'older' | 'newer'} end
   */
  async extend(end) {
    const [cursor, generation] = [this.shown[end], this.#generation];
    if (cursor === null || this.loading || this.error) return;
    this.loading = true;
    const page = await this.#read(end, cursor).catch(reason);
    if (generation !== this.#generation) return;
    this.loading = false;
    this.onchange();
    if (typeof page === 'string') {
      this.error = page;
      return;
    }

    // The page only applies if that end has not moved during the request.
    const stretch = this.shown;
    if (stretch[end] !== cursor) return;
    stretch[end] = page.next;
    if (end === 'newer') {
      stretch.addNewer([...page.gaps, ...page.rows].sort((a, b) => a.seq - b.seq));
      this.#unseen -= page.rows.filter(({ seq }) => seq > this.#heldThrough).length;
      this.#heldThrough = Math.max(this.#heldThrough, page.rows.at(-1)?.seq ?? 0);
    } else if (this.#held) stretch.addOlder([...page.rows, ...page.gaps]);
    else {
      // The live `RowWindow` must keep its newest rows, so any excess is dropped from its old end.
      const rows = [...stretch.rows, ...page.rows, ...page.gaps].reverse();
      stretch.rows = [];
      stretch.addNewer(rows);
    }
  }

  /**
   * @param {'older' | 'newer'} end
   * @param {number} cursor
   */
  async #read(end, cursor) {
    const query = new URLSearchParams(this.#filter);
    query.set(end === 'older' ? 'before' : 'after', String(cursor));
    query.set('limit', String(PAGE_ROWS));
    query.set('log', this.#log);
    const text = await this.#api.request('GET', 'events', { query });
    /** @type {{data: {seq: number}[], next: number | null, gap?: Gap}} */
    const { data, next, gap } = JSON.parse(text);
    if (gap?.reason === 'unknown_cursor' || gap?.reason === 'restored') {
      throw new Error('the server has another log now');
    }
    const texts = pageItems(text);
    return {
      rows: data.map(({ seq }, index) => ({ seq, text: texts[index] ?? '' })),
      gaps: gap ? [gapRow(gap)] : [],
      next: gap?.reason === 'trimmed' && end === 'older' ? null : next,
    };
  }
}
