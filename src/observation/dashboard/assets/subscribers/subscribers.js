// The list of subscribers, with one of them open beside it.

/** @import { Address } from '../data/address.js' */
/** @import { Api } from '../data/api.js' */
/** @import { Panel } from '../widgets/panel.js' */
/** @import { SubscriberView } from './subscriber-actions.js' */
import { hashOf } from '../data/address.js';
import { byId, el, onClick } from '../widgets/dom.js';
import { timeOf } from '../widgets/event-row.js';
import { count } from '../widgets/format.js';
import { createSubscriber } from './subscriber-actions.js';
import { SubscriberPanel, lastErrorOf, stateBadge } from './subscriber-panel.js';
import { Table } from '../widgets/table.js';

export class SubscribersScreen {
  #parts;
  /** @type {Table<SubscriberView>} */
  #table;
  /** @type {SubscriberPanel | null} */
  #open = null;

  /** @param {{api: Api, address: Address, panel: Panel}} parts */
  constructor(parts) {
    this.#parts = parts;
    this.#table = new Table(parts.api, byId('subscribers-view'), {
      name: 'Subscribers',
      path: 'subscribers',
      cursor: 'after',
      key: ({ name }) => name,
      columns: {
        Name: ({ name }) => [el('a', { href: hashOf('subscribers', name) }, name)],
        Handler: ({ handler }) => [handler ?? ''],
        State: (subscriber) => [stateBadge(subscriber)],
        Backlog: ({ backlog }) => [count(backlog)],
        'Last error': lastErrorOf,
        'Next attempt': ({ nextAttemptAt }) => (nextAttemptAt ? [timeOf(nextAttemptAt)] : []),
      },
      empty: [
        'No subscribers',
        'A subscriber gets each event that it selects, by webhook or by pulling.',
      ],
    });
    onClick(byId('subscriber-new'), () => this.#table.act(() => createSubscriber(parts.api)));
  }

  show() {
    const { api, address, panel } = this.#parts;
    this.#table.load();
    this.#open?.stop();
    const name = address.item;
    if (name === null) return panel.hide();
    this.#open = new SubscriberPanel(api, name, (told) => {
      address.closeItem();
      this.#table.outcome.say(told);
    });
    panel.show([el('span', { class: 'detail-type' }, name)], this.#open.nodes);
  }

  hide() {
    this.#table.clear();
    this.#open?.stop();
  }
}
