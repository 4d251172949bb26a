// The filter lives in the page's URL, under the names that the server's API gives it.

const FIELDS = /** @type {const} */ ([
  'type',
  'source',
  'subject',
  'tag',
  'classification',
  'since',
  'until',
]);

/** @typedef {typeof FIELDS[number]} Field */

/** @param {string} field */
export function isTime(field) {
  return field === 'since' || field === 'until';
}

/** Emits `change` whenever its conditions change. */
export class Filter extends EventTarget {
  #query = Filter.#fromUrl();

  constructor() {
    super();
    addEventListener('popstate', () => this.#adoptUrl());
  }

  static #fromUrl() {
    const given = new URLSearchParams(location.search);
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

  /**
   * @param {Field} field
   * @param {string} value
   */
  has(field, value) {
    return this.#query.has(field, value);
  }

  /**
   * @param {Field} field
   * @param {string} value
   */
  add(field, value) {
    if (this.has(field, value)) return;
    const { query } = this;
    if (isTime(field)) query.set(field, value);
    else query.append(field, value);
    this.#go(query);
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
    const url = new URL(location.href);
    url.search = query.toString();
    history.pushState(null, '', url);
    this.#adoptUrl();
  }

  #adoptUrl() {
    const query = Filter.#fromUrl();
    if (query.toString() === this.#query.toString()) return;
    this.#query = query;
    this.dispatchEvent(new Event('change'));
  }
}
