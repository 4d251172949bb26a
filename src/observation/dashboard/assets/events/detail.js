/** @import { Address } from '../data/address.js' */
/** @import { Api } from '../data/api.js' */
/** @import { Field, Filter } from '../data/filter.js' */
/** @import { Panel } from '../widgets/panel.js' */
/** @import { Entry, Row } from '../data/rows.js' */
import { badge, button, el, factList, muted } from '../widgets/dom.js';
import { duration, reason } from '../widgets/format.js';
import { member, pageItems } from '../data/json-text.js';
import { jsonView } from '../widgets/json-view.js';

/** One entry in full. */
export class Detail {
  onclose = () => {};

  #parts;
  /** @type {string | null} The open entry's seq. */
  #item = null;

  /** @param {{api: Api, address: Address, filter: Filter, panel: Panel}} parts */
  constructor(parts) {
    this.#parts = parts;
  }

  get isOpen() {
    return this.#item !== null;
  }

  focus() {
    this.#parts.panel.focus();
  }

  /** @param {Row} row */
  open({ seq, text }) {
    this.#item = String(seq);
    this.#draw(text);
    this.#parts.address.openItem(this.#item);
  }

  close() {
    if (this.isOpen) this.#parts.address.closeItem();
  }

  /** @param {string | null} item The seq in the page's address. */
  async follow(item) {
    if (item === this.#item) return;
    this.#item = item;
    if (item === null) {
      this.#parts.panel.hide();
      return this.onclose();
    }
    const found = await this.#read(item).catch((error) => new Error(reason(error)));
    if (item !== this.#item) return;
    if (typeof found === 'string') this.#draw(found);
    else this.#parts.panel.show([muted(`#${item}`)], [el('p', {}, `Not shown: ${found.message}.`)]);
  }

  /** @param {string} item */
  async #read(item) {
    const seq = Number(item);
    if (!Number.isSafeInteger(seq) || seq < 1) throw new Error('that is not a seq');
    const query = new URLSearchParams({ after: `${seq - 1}`, before: `${seq + 1}` });
    const [text] = pageItems(await this.#parts.api.request('GET', 'events', { query }));
    if (!text || JSON.parse(text).seq !== seq) throw new Error('the log has no such entry');
    return text;
  }

  /** @param {string} text */
  #draw(text) {
    /** @type {Entry} */
    const entry = JSON.parse(text);
    const { classification } = entry.processed;
    const attributes = member(text, 'raw', 'attributes');
    this.#parts.panel.show(
      [
        el('span', { class: 'detail-type' }, entry.raw.type),
        muted(` #${entry.seq} `),
        badge(classification, classification),
      ],
      [
        this.#facts(entry),
        jsonView('Payload', member(text, 'raw', 'payload') ?? 'null'),
        ...(attributes ? [jsonView('Attributes', attributes)] : []),
      ],
    );
  }

  /** @param {Entry} entry */
  #facts({ raw, processed }) {
    const { receivedAt, enrichedAt, subject, tags, traceparent, sentBy, erased } = processed;
    const took = duration(Math.max(0, Date.parse(enrichedAt) - Date.parse(receivedAt)));
    return factList([
      ['Erased', erased ? ['Its content was removed on request.'] : []],
      ['Type', [this.#narrowBy('type', raw.type)]],
      ['Source', [this.#narrowBy('source', raw.source)]],
      ['Subject', subject === null ? [] : [this.#narrowBy('subject', subject)]],
      ['Tags', tags.map((tag) => this.#narrowBy('tag', tag))],
      ['Id', [raw.id]],
      ['Time', [raw.timestamp]],
      ['Received', [receivedAt]],
      ['Enriched', [enrichedAt, muted(`+${took}`)]],
      ['Sent by', sentBy ? [sentBy] : []],
      ['Trace', traceparent ? [traceparent] : []],
    ]);
  }

  /**
   * @param {Field} field
   * @param {string} value
   */
  #narrowBy(field, value) {
    const attributes = { class: 'chip', title: `Show only this ${field}` };
    return button(
      attributes,
      () => this.#parts.filter.set({ [field]: value }),
      el('span', {}, value),
    );
  }
}
