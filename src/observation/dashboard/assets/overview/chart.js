// A stacked area chart over time. An unknown value is a break in the line, never a zero.

/** @import { Figure } from '../widgets/format.js' */
/** @import { Measure, Sample } from '../data/samples.js' */
import { el, setText, svg } from '../widgets/dom.js';
import { UNKNOWN, duration } from '../widgets/format.js';

/** @typedef {{measure: Measure, tone: string, label?: string}} Series */

const SIZE = 100;
/** The time axis grows from this as samples arrive, so a new page is not mostly blank. */
const SHORTEST_SPAN_MS = 30_000;

/** @param {number} value */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 1.5, 2, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}

/**
 * @param {Sample} sample
 * @param {Series[]} series
 */
function sum(sample, series) {
  return series.reduce((total, { measure }) => total + (sample[measure] ?? 0), 0);
}

/**
 * @param {Sample[]} samples
 * @param {Measure} measure
 */
function knownRuns(samples, measure) {
  /** @type {Sample[][]} */
  const runs = [[]];
  for (const sample of samples) {
    if (sample[measure] == null) runs.push([]);
    else runs.at(-1)?.push(sample);
  }
  return runs.filter((run) => run.length > 1);
}

export class Chart {
  #layers;
  #format;
  #lowestTop;
  #top = el('span', { class: 'chart-top' });
  #from = el('span');
  #to = el('span');
  #cursor = svg('line', { class: 'chart-cursor', y1: 0, y2: SIZE, visibility: 'hidden' });
  /** @type {Sample[]} */
  #samples = [];
  /** @type {number | null} How far across the pointer is, from 0 to 1. */
  #pointer = null;

  /**
   * @param {HTMLElement} parent
   * @param {{series: Series[], format: (value: Figure) => string, lowestTop: number}} options
   *   The first series is at the bottom.
   */
  constructor(parent, { series, format, lowestTop }) {
    this.#format = format;
    this.#lowestTop = lowestTop;
    this.#layers = series.map((one) => ({
      ...one,
      area: svg('path', { class: 'chart-area', 'data-tone': one.tone }),
      line: svg('path', { class: 'chart-line', 'data-tone': one.tone }),
      value: el('b'),
    }));
    const legend = this.#layers.toReversed().map(({ label, tone, value }) => {
      const name = label ? [el('span', { class: 'dot', 'data-tone': tone }), `${label} `] : [];
      return el('span', {}, ...name, value);
    });
    const plot = svg(
      'svg',
      { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: 'none' },
      svg('path', {
        class: 'chart-grid',
        d: `M0 0H${SIZE}M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}`,
      }),
      ...this.#layers.toReversed().flatMap(({ area, line }) => [area, line]),
      this.#cursor,
    );
    parent.append(
      el('div', { class: 'legend' }, ...legend),
      el('div', { class: 'plot', 'aria-hidden': 'true' }, plot, this.#top),
      el('div', { class: 'axis', 'aria-hidden': 'true' }, this.#from, this.#to),
    );
    plot.addEventListener('pointermove', ({ clientX }) => {
      const { left, width } = plot.getBoundingClientRect();
      this.#pointer = (clientX - left) / width;
      this.draw(this.#samples);
    });
    plot.addEventListener('pointerleave', () => {
      this.#pointer = null;
      this.draw(this.#samples);
    });
  }

  /** @param {Sample[]} samples */
  draw(samples) {
    this.#samples = samples;
    const end = samples.at(-1)?.at ?? 0;
    const span = Math.max(SHORTEST_SPAN_MS, end - (samples[0]?.at ?? 0));
    const highest = Math.max(this.#lowestTop, ...samples.map((one) => sum(one, this.#layers)));
    const top = roundUp(highest);
    const x = (/** @type {Sample} */ { at }) => (SIZE * (1 - (end - at) / span)).toFixed(2);
    /** @type {(run: Sample[], layers: number) => string} */
    const edge = (run, layers) => {
      const under = this.#layers.slice(0, layers);
      return run
        .map((one) => `${x(one)} ${(SIZE * (1 - sum(one, under) / top)).toFixed(2)}`)
        .join('L');
    };

    const pointed = this.#pointer === null ? null : end - (1 - this.#pointer) * span;
    const read = pointed === null ? samples.at(-1) : samples.find(({ at }) => at >= pointed);
    for (const [index, { measure, area, line, value, label }] of this.#layers.entries()) {
      const runs = knownRuns(samples, measure);
      const areas = runs.map((run) => `M${edge(run, index + 1)}L${edge(run.toReversed(), index)}Z`);
      // In a stack, a line at zero would paint its colour over the line under it.
      const lined = label ? runs.filter((run) => run.some((one) => one[measure])) : runs;
      area.setAttribute('d', areas.join(''));
      line.setAttribute('d', lined.map((run) => `M${edge(run, index + 1)}`).join(''));
      setText(value, this.#format(read?.[measure]));
      value.classList.toggle(UNKNOWN, read?.[measure] == null);
    }

    const marked = pointed === null ? undefined : read;
    this.#cursor.setAttribute('visibility', marked ? 'visible' : 'hidden');
    if (marked) this.#cursor.setAttribute('transform', `translate(${x(marked)})`);
    setText(this.#top, this.#format(top));
    setText(this.#from, `${duration(span)} ago`);
    setText(this.#to, marked ? `at ${duration(end - marked.at)} ago` : 'now');
  }
}
