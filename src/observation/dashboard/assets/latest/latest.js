// Each subject's latest entry, and a chart of one subject.

/** @import { Address } from '../data/address.js' */
/** @import { Api } from '../data/api.js' */
/** @import { Filter } from '../data/filter.js' */
/** @import { Panel } from '../widgets/panel.js' */
/** @import { Entry } from '../data/rows.js' */
import { hashOf } from '../data/address.js';
import { badge, byId, el } from '../widgets/dom.js';
import { summary, timeOf } from '../widgets/event-row.js';
import { SubjectChart } from './subject-chart.js';
import { Table } from '../widgets/table.js';

export class LatestScreen {
  #parts;
  /** @type {Table<Entry>} */
  #table;
  /** @type {string | null} The filter that the table shows. */
  #shown = null;
  /** @type {SubjectChart | null} */
  #chart = null;

  /** @param {{api: Api, address: Address, filter: Filter, panel: Panel}} parts */
  constructor(parts) {
    this.#parts = parts;
    this.#table = new Table(parts.api, byId('latest-view'), {
      name: 'Latest values',
      path: 'latest',
      query: () => parts.filter.query,
      cursor: 'after',
      key: ({ processed }) => processed.subject ?? '',
      columns: {
        Subject: ({ processed: { subject } }) => [
          el('a', { href: hashOf('latest', subject) }, subject ?? ''),
        ],
        Time: ({ raw }) => [timeOf(raw.timestamp)],
        Class: ({ processed }) => [badge(processed.classification, processed.classification)],
        Type: ({ raw }) => [raw.type],
        Payload: ({ processed }, text) => [
          el('span', { class: 'summary' }, ...summary(text, processed.subject)),
        ],
      },
      empty: [
        'No subject to show',
        'Each subject of the events that match is listed here, with its latest event.',
      ],
    });
  }

  show() {
    const { api, address, filter, panel } = this.#parts;
    if (this.#shown !== filter.query.toString()) {
      this.#shown = filter.query.toString();
      this.#table.clear();
      this.#table.load();
    }
    this.#chart?.stop();
    const subject = address.item;
    if (subject === null) return panel.hide();
    const { query } = filter;
    query.set('subject', subject);
    this.#chart = new SubjectChart(api, query);
    panel.show([el('span', { class: 'detail-type' }, subject)], this.#chart.nodes);
  }

  hide() {
    this.#shown = null;
    this.#table.clear();
    this.#chart?.stop();
  }
}
