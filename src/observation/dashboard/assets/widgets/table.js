// A listing of the server's, kept up to date a page at a time.

/** @import { Api } from '../data/api.js' */
/** @import { Child } from './dom.js' */
import { refusedWith } from '../data/api.js';
import { KeyedChildren, button, byId, el, icon, setChildren, setText } from './dom.js';
import { reason } from './format.js';
import { pageItems } from '../data/json-text.js';
import { Outcome } from './outcome.js';
import { Pages } from './pages.js';
import { Poll } from '../data/poll.js';

const PAGE_ITEMS = 50;
const READ_EVERY_MS = 2_000;

/**
 * @template T
 * @typedef {object} TableSpec
 * @property {string} name
 * @property {string} path
 * @property {() => URLSearchParams} [query]
 * @property {'after' | 'before'} cursor The parameter that takes a page's `next`.
 * @property {(item: T) => string} key
 * @property {Record<string, (item: T, text: string) => Child[]>} columns By title.
 * @property {[title: string, hint: string]} empty
 */

/** @template T */
export class Table {
  outcome;

  #spec;
  #pages;
  #poll;
  #body = el('tbody');
  #rows = new KeyedChildren(this.#body);
  #scroller = el('div', { class: 'scroller', tabindex: 0 });
  #empty = el('div', { class: 'empty', hidden: '' });
  #error = el('span', { role: 'alert', 'data-tone': 'critical' });

  /**
   * @param {Api} api
   * @param {HTMLElement} parent
   * @param {TableSpec<T>} spec
   */
  constructor(api, parent, spec) {
    this.#spec = spec;
    const titles = Object.keys(spec.columns).map((title) => el('th', { scope: 'col' }, title));
    const head = el('thead', {}, el('tr', {}, ...titles));
    this.#scroller.append(el('table', { 'aria-label': spec.name }, head, this.#body));
    const pageButton = (/** @type {string} */ label) =>
      el('button', { type: 'button', class: 'button quiet small' }, label);
    const [told, back, forward] = [
      el('span', { role: 'status' }),
      pageButton('Previous'),
      pageButton('Next'),
    ];
    parent.append(
      el('div', { class: 'list' }, this.#scroller, this.#empty),
      el(
        'div',
        { class: 'foot' },
        told,
        this.#error,
        el('span', { class: 'spacer' }),
        back,
        forward,
      ),
    );
    this.outcome = new Outcome(told);
    this.#pages = new Pages(back, forward, () => {
      this.#scroller.scrollTop = 0;
      this.outcome.clear();
      this.load();
    });
    this.#poll = new Poll({
      everyMs: READ_EVERY_MS,
      read: (signal) => api.request('GET', spec.path, { query: this.#query(), signal }),
      draw: (page) => this.#draw(page),
      fail: (error) => this.#fail(error),
    });
  }

  load() {
    this.#poll.start();
  }

  /** Stops reading, and forgets what it has shown. */
  clear() {
    this.#poll.stop();
    this.#pages.reset();
    this.outcome.clear();
    this.#rows.clear();
    this.#empty.hidden = true;
    setText(this.#error, '');
  }

  /**
   * Runs an action, and then shows what it has changed.
   * @param {() => Promise<string>} action
   */
  async act(action) {
    await this.outcome.run(action);
    if (this.#scroller.checkVisibility()) this.load();
  }

  #query() {
    const query = this.#spec.query?.() ?? new URLSearchParams();
    query.set('limit', String(PAGE_ITEMS));
    if (this.#pages.cursor !== undefined) query.set(this.#spec.cursor, this.#pages.cursor);
    return query;
  }

  /** @param {string} page */
  #draw(page) {
    /** @type {{data: T[], next: string | null}} */
    const { data, next } = JSON.parse(page);
    if (data.length === 0 && next === null && this.#pages.cursor !== undefined) {
      this.#pages.reset();
      return this.load();
    }
    const [texts, { key, columns, empty }] = [pageItems(page), this.#spec];
    const cells = new Map(
      data.map((item, index) => [
        key(item),
        Object.entries(columns).map(([title, cell]) =>
          el('td', { 'data-title': title }, el('div', {}, ...cell(item, texts[index] ?? ''))),
        ),
      ]),
    );
    const rows = this.#rows.show([...cells.keys()], () => el('tr'));
    for (const [index, row] of [...cells.values()].entries())
      setChildren(rows[index] ?? el('tr'), row);
    this.#pages.show(next);
    this.#scroller.classList.remove('stale');
    setText(this.#error, '');
    setChildren(this.#empty, [el('h2', {}, empty[0]), el('p', {}, empty[1])]);
    this.#empty.hidden = data.length > 0 || next !== null;
  }

  /** @param {unknown} error */
  #fail(error) {
    const isDenied = refusedWith(error, 401, 403);
    this.#scroller.classList.add('stale');
    this.#empty.hidden = !isDenied;
    setText(this.#error, isDenied ? '' : `Not read: ${reason(error)}.`);
    if (!isDenied) return;
    this.#rows.clear();
    setChildren(this.#empty, [
      icon('key'),
      el('h2', {}, `${this.#spec.name} are not shown`),
      el('p', {}, `The server says: ${reason(error)}.`),
      button({ class: 'button' }, () => byId('key-button').click(), 'Use another key'),
    ]);
  }
}
