// The filter lives in the page's address, under the names that the server's API gives it.

/** @import { Address } from './address.js' */

const FIELDS = /** @type {const} */ ([
  'q',
  'where',
  'type',
  'source',
  'subject',
  'tag',
  'classification',
  'since',
  'until',
]);

/** @typedef {typeof FIELDS[number]} Field */
/** @typedef {Partial<Record<Field, string | string[]>>} FilterSpec A filter as JSON. */

/** @param {string} field */
export function isTime(field) {
  return field === 'since' || field === 'until';
}

/** @param {string} field */
export function isSearch(field) {
  return field === 'q' || field === 'where';
}

/** @param {FilterSpec} spec */
export function queryOf(spec) {
  const pairs = Object.entries(spec).flatMap(([field, values]) =>
    [values].flat().map((value) => [field, value]),
  );
  return new URLSearchParams(pairs);
}

/** @param {FilterSpec} spec */
export function describeFilter(spec) {
  const conditions = Object.entries(spec).map(
    ([field, values]) => `${field === 'q' ? 'words' : field} ${[values].flat().join(' or ')}`,
  );
  return conditions.join(', ') || 'every event';
}

/** Emits `change` whenever its conditions change. */
export class Filter extends EventTarget {
  #address;
  #query;

  /** @param {Address} address */
  constructor(address) {
    super();
    this.#address = address;
    this.#query = this.#fromAddress();
    address.addEventListener('change', () => {
      const query = this.#fromAddress();
      if (query.toString() === this.#query.toString()) return;
      this.#query = query;
      this.dispatchEvent(new Event('change'));
    });
  }

  #fromAddress() {
    const given = this.#address.params;
    const pairs = FIELDS.flatMap((field) =>
      [...new Set(given.getAll(field))].filter(Boolean).map((value) => [field, value]),
    );
    return new URLSearchParams(pairs);
  }

  get query() {
    return new URLSearchParams(this.#query);
  }

  get conditions() {
    return /** @type {[Field, string][]} */ ([...this.#query]);
  }

  /** Whether it ends before it begins, so that nothing can ever match. */
  get hasEmptyRange() {
    return Date.parse(this.#query.get('since') ?? '') >= Date.parse(this.#query.get('until') ?? '');
  }

  /**
   * @param {Field} field
   * @param {string} value
   */
  has(field, value) {
    return this.#query.has(field, value);
  }

  /**
   * Each of these fields gets this value, in place of those that it had.
   * @param {Partial<Record<Field, string>>} values
   */
  set(values) {
    const { query } = this;
    for (const [field, value] of Object.entries(values)) query.set(field, value);
    this.#go(query);
  }

  /**
   * Where the field takes several values, entries with any of them match.
   * @param {Field} field
   * @param {string} value
   */
  add(field, value) {
    if (isTime(field) || isSearch(field)) return this.set({ [field]: value });
    if (!this.has(field, value)) this.#go(new URLSearchParams([...this.#query, [field, value]]));
  }

  /**
   * @param {Field} field
   * @param {string} value
   */
  toggle(field, value) {
    if (!this.has(field, value)) return this.add(field, value);
    const { query } = this;
    query.delete(field, value);
    this.#go(query);
  }

  clear() {
    this.#go(new URLSearchParams());
  }

  /** @param {URLSearchParams} query */
  #go(query) {
    this.#address.setParams(FIELDS, query);
  }
}
