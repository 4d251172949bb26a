/** @import { Field, Filter } from './filter.js' */
/** @import { Entry, Row } from './rows.js' */
import { button, byId, el } from './dom.js';
import { duration } from './format.js';
import { member } from './json-text.js';
import { jsonView } from './json-view.js';

/** One entry in full. It is not modal, so the arrow keys can walk the list beside it. */
export class Detail {
  onclose = () => {};

  #filter;
  #panel = byId('detail');

  /** @param {Filter} filter */
  constructor(filter) {
    this.#filter = filter;
    byId('detail-close').addEventListener('click', () => this.close());
  }

  get isOpen() {
    return !this.#panel.hidden;
  }

  focus() {
    this.#panel.focus();
  }

  close() {
    if (!this.isOpen) return;
    this.#panel.hidden = true;
    byId('detail-body').replaceChildren();
    this.onclose();
  }

  /** @param {Row} row */
  show({ text }) {
    /** @type {Entry} */
    const entry = JSON.parse(text);
    const { classification } = entry.processed;
    const attributes = member(text, 'raw', 'attributes');
    byId('detail-title').replaceChildren(
      el('span', { class: 'detail-type' }, entry.raw.type),
      el('span', { class: 'muted' }, ` #${entry.seq} `),
      el('span', { class: 'badge', 'data-tone': classification }, classification),
    );
    byId('detail-body').replaceChildren(
      this.#facts(entry),
      jsonView('Payload', member(text, 'raw', 'payload') ?? 'null'),
      ...(attributes ? [jsonView('Attributes', attributes)] : []),
    );
    this.#panel.hidden = false;
  }

  /** @param {Entry} entry */
  #facts({ raw, processed }) {
    const { receivedAt, enrichedAt, subject, tags, traceparent } = processed;
    const took = duration(Math.max(0, Date.parse(enrichedAt) - Date.parse(receivedAt)));
    /** @type {[string, (Node | string)[]][]} */
    const facts = [
      ['Type', [this.#narrowBy('type', raw.type)]],
      ['Source', [this.#narrowBy('source', raw.source)]],
      ['Subject', subject === null ? [] : [this.#narrowBy('subject', subject)]],
      ['Tags', tags.map((tag) => this.#narrowBy('tag', tag))],
      ['Id', [raw.id]],
      ['Time', [raw.timestamp]],
      ['Received', [receivedAt]],
      ['Enriched', [enrichedAt, el('span', { class: 'muted' }, `+${took}`)]],
      ['Trace', traceparent ? [traceparent] : []],
    ];
    const pairs = facts
      .filter(([, values]) => values.length > 0)
      .flatMap(([name, values]) => [el('dt', {}, name), el('dd', {}, ...values)]);
    return el('dl', { class: 'facts' }, ...pairs);
  }

  /**
   * @param {Field} field
   * @param {string} value
   */
  #narrowBy(field, value) {
    const attributes = { class: 'chip', title: `Filter by this ${field}` };
    return button(attributes, () => this.#filter.add(field, value), el('span', {}, value));
  }
}
