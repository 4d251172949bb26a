// One subscriber: its settings and progress, what can be done to it, and its delivery log.

/** @import { Api } from '../data/api.js' */
/** @import { SubscriberView } from './subscriber-actions.js' */
import { badge, button, el, factList, muted, setChildren } from '../widgets/dom.js';
import { timeOf } from '../widgets/event-row.js';
import { describeFilter } from '../data/filter.js';
import { count, duration, reason } from '../widgets/format.js';
import { subscriberState } from '../data/health.js';
import { Poll } from '../data/poll.js';
import { ORDERS, SubscriberActions } from './subscriber-actions.js';
import { Table } from '../widgets/table.js';

/**
 * @typedef {{seq: number, at: string, outcome: 'delivered' | 'failed', status: number | null,
 *   durationMs: number, error: string | null}} Delivery
 */

const READ_EVERY_MS = 1_000;

/** @param {SubscriberView} subscriber */
export function stateBadge(subscriber) {
  const { tone, state } = subscriberState(subscriber);
  return badge(tone, state);
}

/** @param {SubscriberView} subscriber */
export function lastErrorOf({ lastError, lastErrorAt, failing }) {
  if (lastError === null) return [];
  const text = el(
    'span',
    { class: 'toned', 'data-tone': failing ? 'critical' : 'unknown' },
    lastError,
  );
  return lastErrorAt === null ? [text] : [text, timeOf(lastErrorAt)];
}

/** @param {SubscriberView} subscriber */
function facts(subscriber) {
  const { handler, filter, bindings, ordered, backlog, cursor, nextAttemptAt, readOnly } =
    subscriber;
  return factList([
    ['State', [stateBadge(subscriber)]],
    [
      'Handler',
      [handler ?? 'unknown', ...(readOnly ? [muted('set in the configuration file')] : [])],
    ],
    ['Filter', filter ? [describeFilter(filter)] : []],
    ['Bindings', bindings ? [bindings.join(', ')] : []],
    ['Order', [ORDERS[`${ordered}`]]],
    ['Backlog', [count(backlog)]],
    ['Cursor', cursor === null ? [] : [String(cursor)]],
    ['Last error', lastErrorOf(subscriber)],
    ['Next attempt', nextAttemptAt ? [timeOf(nextAttemptAt)] : []],
  ]);
}

export class SubscriberPanel {
  #facts = el('dl', { class: 'facts' });
  #buttons = el('div', { class: 'actions' });
  #log = el('section', { class: 'deliveries', hidden: '' });
  #actions;
  #ondelete;
  #poll;
  /** @type {Table<Delivery>} */
  #deliveries;

  nodes = [this.#facts, this.#buttons, this.#log];

  /**
   * @param {Api} api
   * @param {string} name
   * @param {(told: string) => void} ondelete
   */
  constructor(api, name, ondelete) {
    const actions = (this.#actions = new SubscriberActions(api, name));
    this.#ondelete = ondelete;
    const options = { '': 'All attempts', failed: 'Failed', delivered: 'Delivered' };
    const outcome = el(
      'select',
      { class: 'button', 'aria-label': 'Outcome' },
      ...Object.entries(options).map(([value, label]) => el('option', { value }, label)),
    );
    this.#log.append(
      el('div', { class: 'toolbar' }, el('h3', { class: 'spacer' }, 'Delivery log'), outcome),
    );
    this.#deliveries = new Table(api, this.#log, {
      name: 'Deliveries',
      path: `${actions.path}/deliveries`,
      query: () => new URLSearchParams(outcome.value ? { outcome: outcome.value } : {}),
      cursor: 'before',
      key: ({ seq, at, outcome }) => `${seq} ${at} ${outcome}`,
      columns: {
        Seq: ({ seq }) => [String(seq)],
        Time: ({ at, durationMs }) => [timeOf(at), muted(`took ${duration(durationMs)}`)],
        Outcome: ({ outcome, status, error }) => [
          badge(outcome === 'failed' ? 'critical' : 'ok', outcome),
          muted(error ?? String(status ?? '')),
        ],
        Action: ({ seq, outcome }) => [
          outcome === 'failed'
            ? this.#button('Skip', () => actions.skip(seq))
            : this.#button('Resend', () => actions.resend(seq)),
        ],
      },
      empty: ['No attempts', 'The latest are listed here.'],
    });
    outcome.addEventListener('change', () => {
      this.#deliveries.clear();
      this.#deliveries.load();
    });
    this.#poll = new Poll({
      everyMs: READ_EVERY_MS,
      read: (signal) => actions.read(signal),
      draw: (subscriber) => this.#draw(subscriber),
      fail: (error) => {
        setChildren(this.#facts, [...factList([['Not read', [`${reason(error)}.`]]]).children]);
        this.#buttons.replaceChildren();
      },
    });
    this.#poll.start();
  }

  stop() {
    this.#poll.stop();
    this.#deliveries.clear();
  }

  /** @param {SubscriberView} subscriber */
  #draw(subscriber) {
    const [{ readOnly, orphaned, enabled, handler }, actions] = [subscriber, this.#actions];
    const hasQueue = handler === 'log' || handler === 'audit';
    if (this.#log.hidden && !hasQueue) {
      this.#log.hidden = false;
      this.#deliveries.load();
    }
    const changing = [
      this.#button('Edit', () => actions.edit()),
      this.#button(enabled ? 'Disable' : 'Enable', () => actions.setEnabled(!enabled)),
    ];
    const steppingIn = [
      this.#button('Resend…', () => actions.resend()),
      this.#button('Skip…', () => actions.skip()),
      this.#button('Seek…', () => actions.seek()),
    ];
    const deleting = this.#button('Delete', async () => {
      const told = await actions.delete();
      if (told) this.#ondelete(told);
      return told;
    });
    setChildren(this.#facts, [...facts(subscriber).children]);
    setChildren(this.#buttons, [
      ...(readOnly || orphaned ? [] : changing),
      ...(hasQueue || orphaned ? [] : steppingIn),
      ...(readOnly ? [] : [deleting]),
    ]);
  }

  /**
   * @param {string} label
   * @param {() => Promise<string>} action
   */
  #button(label, action) {
    const act = async () => {
      await this.#deliveries.act(action);
      if (this.#facts.isConnected) this.#poll.start();
    };
    return button({ class: 'button small' }, act, label);
  }
}
