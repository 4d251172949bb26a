// Everything that is drawn from stats frames.

/** @import { Filter } from '../data/filter.js' */
/** @import { Stats, Subscriber } from '../data/samples.js' */
import { hashOf } from '../data/address.js';
import { Chart } from './chart.js';
import { KeyedChildren, button, byId, el, setText } from '../widgets/dom.js';
import { UNKNOWN, clock, count, duration, rate } from '../widgets/format.js';
import { subscriberState } from '../data/health.js';
import { drawPipeline } from './pipeline.js';
import { Samples } from '../data/samples.js';

const MAX_TYPES = 8;

/** @param {[string, Subscriber]} subscriber */
function subscriberItem([name, subscriber]) {
  const { backlog, lastError, lastErrorAt } = subscriber;
  const { tone, state } = subscriberState(subscriber);
  const item = el(
    'li',
    { 'data-tone': tone },
    el('a', { class: 'subscriber-name', href: hashOf('subscribers', name) }, name),
    el('span', { class: 'muted' }, `backlog ${count(backlog)}`),
    el('span', { class: 'badge' }, state),
  );
  if (lastError !== null) {
    const when = lastErrorAt === null ? '' : ` at ${clock(lastErrorAt)}`;
    item.append(el('p', {}, `Last error${when}: ${lastError}`));
  }
  return item;
}

/**
 * @param {Stats['subscriberStates']} states
 * @param {number} listed
 */
function subscribersNote(states, listed) {
  const present = Object.entries(states).filter(([, number]) => number > 0);
  const total = present.reduce((sum, [, number]) => sum + number, 0);
  if (total === 0) return 'None is configured.';
  if (total <= listed) return '';
  const counts = present.map(([state, number]) => `${count(number)} ${state}`);
  return `${count(listed)} of ${count(total)} are shown: ${counts.join(', ')}.`;
}

export class Overview {
  #filter;
  #samples = new Samples();
  #types = new KeyedChildren(byId('types'));
  #subscribers = new KeyedChildren(byId('subscriber-states'));
  /** @type {Stats | null} */
  #stats = null;
  #charts = [
    new Chart(byId('rate-chart'), {
      series: [
        { measure: 'critical', tone: 'critical', label: 'critical' },
        { measure: 'warning', tone: 'warning', label: 'warning' },
        { measure: 'normal', tone: 'normal', label: 'normal' },
      ],
      format: rate,
      lowestTop: 4,
    }),
    new Chart(byId('lag-chart'), {
      series: [{ measure: 'feedLag', tone: 'normal' }],
      format: duration,
      lowestTop: 20,
    }),
    new Chart(byId('outbox-chart'), {
      series: [{ measure: 'outboxLag', tone: 'normal' }],
      format: count,
      lowestTop: 10,
    }),
  ];

  /** @param {Filter} filter */
  constructor(filter) {
    this.#filter = filter;
    document.addEventListener('visibilitychange', () => this.#draw());
    this.update(null);
  }

  /**
   * Returns the verdict.
   * @param {Stats | null} stats Null while none arrive, so that stale values are not shown.
   */
  update(stats) {
    this.#stats = stats;
    this.#samples.add(stats, performance.now());
    this.#draw();
    return drawPipeline(stats, this.#samples.relayRate);
  }

  #draw() {
    if (document.hidden) return;
    for (const chart of this.#charts) chart.draw(this.#samples.all);
    this.#drawTypes(this.#stats?.eventTypeDistribution ?? null);

    const subscribers = Object.entries(this.#stats?.subscribers ?? {});
    subscribers.sort(([, a], [, b]) => Number(b.failing) - Number(a.failing));
    // Keyed by content, so that an error which stays the same can be selected and copied.
    const keys = subscribers.map(([name, { backlog, state, lastError, lastErrorAt }]) =>
      JSON.stringify([name, { backlog, state, lastError, lastErrorAt }]),
    );
    this.#subscribers.show(keys, (key) => subscriberItem(JSON.parse(key)));
    const note = this.#stats && subscribersNote(this.#stats.subscriberStates, subscribers.length);
    setText(byId('subscribers-note'), note ?? UNKNOWN);
  }

  /** @param {Record<string, number> | null} totals */
  #drawTypes(totals) {
    const ranked = Object.entries(totals ?? {}).sort(([, a], [, b]) => b - a);
    const shown = ranked.slice(0, MAX_TYPES);
    const names = shown.map(([name]) => name);
    const nodes = this.#types.show(names, (name) =>
      button(
        { class: 'type-total', title: `Filter by the type ${name}` },
        () => this.#filter.toggle('type', name),
        el('span', {}, name),
        el('span', { class: 'bar' }),
        el('b'),
      ),
    );
    for (const [index, node] of nodes.entries()) {
      const total = shown[index]?.[1] ?? 0;
      node.style.setProperty('--share', String(total / (shown[0]?.[1] || 1)));
      setText(node.lastChild ?? node, count(total));
    }
    const rest = ranked.slice(MAX_TYPES).reduce((sum, [, total]) => sum + total, 0);
    const note =
      ranked.length === 0 ? 'Nothing yet.' : rest > 0 ? `${count(rest)} of other types` : '';
    setText(byId('types-note'), totals ? note : UNKNOWN);
  }
}
