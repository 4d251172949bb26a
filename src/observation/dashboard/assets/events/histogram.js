// The filter's events over time, by classification. Dragging across it picks a time range.

/** @import { Api } from '../data/api.js' */
/** @import { Series } from '../data/counts.js' */
/** @import { Filter } from '../data/filter.js' */
import { countsOverTime } from '../data/counts.js';
import { byId, el, setText, svg } from '../widgets/dom.js';
import { counted, duration, moment, reason } from '../widgets/format.js';
import { Poll } from '../data/poll.js';

const SIZE = 1000;
/** From the bottom up. */
const LEVELS = ['critical', 'warning', 'normal'];
const BAR_SHARE = 0.85;
/** One event beside millions must still be seen. */
const LOWEST_BAR = SIZE / 40;
const READ_EVERY_MS = 3_000;

export class Histogram {
  #filter;
  #poll;
  #bars = LEVELS.map((level) => svg('path', { class: 'histogram-bars', 'data-tone': level }));
  #selection = svg('rect', { class: 'histogram-selection', height: SIZE, width: 0 });
  #plot = svg(
    'svg',
    { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: 'none', 'aria-hidden': 'true' },
    ...this.#bars,
    this.#selection,
  );
  #from = el('span');
  #total = el('span', { id: 'histogram-total' });
  #to = el('span');
  /** @type {Series | null} */
  #series = null;
  /** @type {number | null} The start of the step in which a drag has begun. */
  #anchor = null;

  /**
   * @param {Api} api
   * @param {Filter} filter
   */
  constructor(api, filter) {
    this.#filter = filter;
    byId('histogram').append(
      this.#plot,
      el('div', { class: 'axis' }, this.#from, this.#total, this.#to),
    );
    this.#poll = new Poll({
      everyMs: READ_EVERY_MS,
      read: (signal) => countsOverTime(api, filter.query, { by: 'classification' }, signal),
      // The bars must not move under a drag.
      draw: (series) => this.#anchor === null && this.#draw(series, counted(0, 'event')),
      fail: (error) => this.#draw(null, `Not counted: ${reason(error)}.`),
    });
    this.#listen();
  }

  load() {
    this.#draw(null, 'Counting…');
    this.#poll.start();
  }

  clear() {
    this.#poll.stop();
    this.#draw(null, '');
  }

  #listen() {
    const plot = this.#plot;
    plot.addEventListener('pointerdown', (event) => {
      if (event.button !== 0) return;
      plot.setPointerCapture(event.pointerId);
      this.#anchor = this.#spanAt(event)?.from ?? null;
    });
    plot.addEventListener('pointermove', (event) => this.#mark(this.#spanAt(event)));
    plot.addEventListener('pointerup', (event) => {
      const span = this.#anchor === null ? null : this.#spanAt(event);
      if (!span) return;
      this.#filter.set({
        since: new Date(span.from).toISOString(),
        until: new Date(span.to).toISOString(),
      });
    });
    for (const name of ['lostpointercapture', 'pointerleave']) {
      plot.addEventListener(name, () => {
        this.#anchor = null;
        this.#mark(null);
      });
    }
  }

  /**
   * The whole steps from where the drag began to the pointer.
   * @param {PointerEvent} event
   */
  #spanAt({ clientX }) {
    if (!this.#series) return null;
    const [{ from, to, step }, { left, width }] = [
      this.#series,
      this.#plot.getBoundingClientRect(),
    ];
    const pointed = from + ((clientX - left) / width) * (to - from);
    const start = Math.floor(Math.max(from, Math.min(pointed, to - 1)) / step) * step;
    const anchor = this.#anchor ?? start;
    return { from: Math.min(anchor, start), to: Math.max(anchor, start) + step };
  }

  /** @param {number} at */
  #x(at) {
    const { from, to } = this.#series ?? { from: 0, to: 1 };
    return (SIZE * (at - from)) / (to - from);
  }

  /** @param {{from: number, to: number} | null} span Null for the whole chart. */
  #mark(span) {
    const [left, right] = span ? [this.#x(span.from), this.#x(span.to)] : [0, 0];
    this.#selection.setAttribute('x', String(left));
    this.#selection.setAttribute('width', String(right - left));
    if (!this.#series) return;
    const { from, to } = span ?? this.#series;
    const rows = this.#series.rows.filter(({ at }) => at >= from && at < to);
    const total = counted(
      rows.reduce((sum, { count }) => sum + count, 0),
      'event',
    );
    setText(this.#from, moment(from));
    setText(this.#total, span ? total : `${total}, ${duration(this.#series.step)} a bar`);
    setText(this.#to, moment(to));
  }

  /**
   * @param {Series | null} series
   * @param {string} otherwise What to say without one.
   */
  #draw(series, otherwise) {
    this.#series = series;
    const { rows, step } = series ?? { rows: [], step: 0 };
    /** @type {Map<number, number>} */
    const totals = new Map();
    for (const { at, count } of rows) totals.set(at, (totals.get(at) ?? 0) + count);
    const highest = Math.max(...totals.values());

    /** @type {Map<number, number>} The top of what is stacked so far. */
    const tops = new Map();
    for (const [index, bars] of this.#bars.entries()) {
      const rectangles = rows
        .filter(({ key }) => key === LEVELS[index])
        .map(({ at, count }) => {
          const bottom = tops.get(at) ?? SIZE;
          const top = Math.max(0, bottom - Math.max(LOWEST_BAR, (SIZE * count) / highest));
          tops.set(at, top);
          return `M${this.#x(at)} ${bottom}V${top}H${this.#x(at + step * BAR_SHARE)}V${bottom}Z`;
        });
      bars.setAttribute('d', rectangles.join(''));
    }
    this.#mark(null);
    if (series) return;
    for (const end of [this.#from, this.#to]) setText(end, '');
    setText(this.#total, otherwise);
  }
}
