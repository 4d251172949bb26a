// One number of one subject over time, above its latest payload.

/** @import { Api } from '../data/api.js' */
/** @import { Series } from '../data/counts.js' */
import { countsOverTime } from '../data/counts.js';
import { el, setChildren, setText, svg } from '../widgets/dom.js';
import { duration, moment, reason } from '../widgets/format.js';
import { children, member, pageItems } from '../data/json-text.js';
import { jsonView } from '../widgets/json-view.js';
import { Poll } from '../data/poll.js';

const SIZE = 100;
const MAX_DEPTH = 3;
const MAX_PATHS = 50;
const READ_EVERY_MS = 3_000;

/**
 * @param {string} text JSON.
 * @param {string} path
 * @returns {string[]}
 */
function numberPaths(text, path, depth = 0) {
  if (/^-?\d/.test(text)) return [path];
  if (!text.startsWith('{') || depth === MAX_DEPTH) return [];
  return [...children(text)].flatMap(([name, value]) =>
    numberPaths(value, `${path}.${name}`, depth + 1),
  );
}

export class SubjectChart {
  #choice = el('select', { class: 'button', 'aria-label': 'Number to chart' });
  #band = svg('path', { class: 'chart-area', 'data-tone': 'normal' });
  #line = svg('path', { class: 'chart-line', 'data-tone': 'normal' });
  #top = el('span', { class: 'chart-top' });
  #bottom = el('span', { class: 'chart-top chart-bottom' });
  #axis = el('div', { class: 'axis' });
  #note = el('p', { class: 'muted' }, 'Reading…');
  #figure = el(
    'figure',
    { hidden: '' },
    this.#choice,
    el(
      'div',
      { class: 'plot' },
      svg(
        'svg',
        { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: 'none', 'aria-hidden': 'true' },
        svg('path', { class: 'chart-grid', d: `M0 0H${SIZE}M0 ${SIZE}H${SIZE}` }),
        this.#band,
        this.#line,
      ),
      this.#top,
      this.#bottom,
    ),
    this.#axis,
  );
  #payload = el('div');
  #poll;

  nodes = [this.#figure, this.#note, this.#payload];

  /**
   * @param {Api} api
   * @param {URLSearchParams} query The filter, with the subject.
   */
  constructor(api, query) {
    this.#poll = new Poll({
      everyMs: READ_EVERY_MS,
      read: async (signal) => {
        const [entry] = pageItems(await api.request('GET', 'latest', { query, signal }));
        const payload = member(entry ?? '', 'raw', 'payload');
        const paths = numberPaths(payload ?? '', 'payload').slice(0, MAX_PATHS);
        const value =
          this.#choice.value || (paths.find((path) => path === 'payload.value') ?? paths[0]);
        const series = value ? await countsOverTime(api, query, { value }, signal) : null;
        return { payload, paths, value, series };
      },
      draw: ({ payload, paths, value, series }) => {
        setChildren(this.#payload, payload ? [jsonView('Latest payload', payload)] : []);
        const offered = [...new Set([...paths, ...(value ? [value] : [])])];
        setChildren(
          this.#choice,
          offered.map((value) => el('option', { value }, value)),
        );
        this.#choice.value = value ?? '';
        this.#figure.hidden = !series;
        if (series) this.#plot(series);
        else
          setText(
            this.#note,
            payload ? 'Its payload has no number to chart.' : 'No event matches.',
          );
      },
      fail: (error) => setText(this.#note, `Not read: ${reason(error)}.`),
    });
    this.#choice.addEventListener('change', () => this.#poll.start());
    this.#poll.start();
  }

  stop() {
    this.#poll.stop();
  }

  /**
   * A mean would hide a spike, so each step shows its lowest and its highest value.
   * @param {Series} series
   */
  #plot({ from, to, step, rows }) {
    const known = rows.flatMap(({ at, min, max }) =>
      min == null || max == null ? [] : [{ at, min, max }],
    );
    const [low, high] = [
      Math.min(...known.map(({ min }) => min)),
      Math.max(...known.map(({ max }) => max)),
    ];
    /** @type {(at: number, value: number) => string} */
    const point = (at, value) =>
      `${(SIZE * (at + step / 2 - from)) / (to - from)} ${SIZE * (high > low ? (high - value) / (high - low) : 0.5)}`;
    const highs = known.map(({ at, max }) => point(at, max));
    const lows = known.map(({ at, min }) => point(at, min));
    // A line of no length is drawn as a dot, which is all that a single value gives.
    this.#line.setAttribute(
      'd',
      known.length > 0 ? `M${highs.join('L')}h0M${lows.join('L')}h0` : '',
    );
    this.#band.setAttribute(
      'd',
      known.length > 0 ? `M${[...highs, ...lows.toReversed()].join('L')}Z` : '',
    );
    setText(this.#top, known.length > 0 ? String(high) : '');
    setText(this.#bottom, known.length > 0 ? String(low) : '');
    setChildren(
      this.#axis,
      [from, to].map((end) => el('span', {}, moment(end))),
    );
    setText(this.#note, `The lowest and the highest value of each ${duration(step)}.`);
  }
}
