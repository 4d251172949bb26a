// The rows of the event list, and the bounded window of the log that holds them.

/**
 * @typedef {'normal' | 'warning' | 'critical'} Classification
 *
 * @typedef {object} Entry The payload is left out: it is only ever read from the entry's text.
 * @property {number} seq
 * @property {{id: string, timestamp: string, source: string, type: string}} raw
 * @property {{receivedAt: string, enrichedAt: string, classification: Classification,
 *   tags: string[], subject: string | null, traceparent?: string, sentBy?: string,
 *   erased?: boolean}} processed
 *
 * @typedef {'trimmed' | 'damaged' | 'unknown_cursor' | 'restored'} GapReason
 * @typedef {{from: number, to: number, reason: GapReason}} Gap
 *
 * @typedef {object} Row
 * @property {number} seq For a gap, the last seq that it covers.
 * @property {string} text The entry as the server sent it; empty for a gap.
 * @property {Gap} [gap]
 */

import { count } from '../widgets/format.js';

export const MAX_ROWS = 2_000;
export const MAX_CHARS = 8_000_000;
export const PAGE_ROWS = 50;
/** A tall screen and a page of history, so that large events cannot evict the rows in view. */
const MIN_ROWS = 100 + PAGE_ROWS;

/**
 * @param {Gap} gap
 * @returns {Row}
 */
export function gapRow(gap) {
  return { seq: gap.to, text: '', gap };
}

/** @param {Gap} gap */
export function describeGap({ from, to, reason }) {
  if (reason === 'damaged') return `Gap: entries ${count(from)} to ${count(to)} are damaged.`;
  if (reason === 'restored') return `Gap: a restored backup ends at entry ${count(to)}.`;
  return reason === 'trimmed'
    ? `Gap: retention removed entries ${count(from)} to ${count(to)}.`
    : `Gap: the server’s log does not continue from entry ${count(from)}. ` +
        'The feed starts again at its oldest entry.';
}

/**
 * How many rows may be kept, counting from the first.
 * @param {Row[]} rows
 */
function room(rows) {
  let chars = 0;
  const over = rows.findIndex((row) => (chars += row.text.length) > MAX_CHARS);
  return over < 0 ? MAX_ROWS : Math.min(MAX_ROWS, Math.max(over, MIN_ROWS));
}

/** Consecutive rows, newest first. Eviction at either end leaves a cursor to reload the rows. */
export class RowWindow {
  /** @type {Row[]} Replaced on each change, so copies can share it. */
  rows = [];
  /** @type {number | null} The `before` of the page under the last row. */
  older = null;
  /** @type {number | null} The `after` of the page above the first row. */
  newer = null;

  copy() {
    return Object.assign(new RowWindow(), this);
  }

  /** @param {Row[]} rows Oldest first. */
  addNewer(rows) {
    const all = rows.toReversed().concat(this.rows);
    const [evicted] = all.splice(room(all));
    if (evicted) this.older = evicted.seq + 1;
    this.rows = all;
  }

  /** @param {Row[]} rows Newest first. */
  addOlder(rows) {
    const all = this.rows.concat(rows).reverse();
    const [evicted] = all.splice(room(all));
    if (evicted) this.newer = (evicted.gap?.from ?? evicted.seq) - 1;
    this.rows = all.reverse();
  }
}
