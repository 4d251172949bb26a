/** @import { Field, Filter } from '../data/filter.js' */
/** @import { Entry, Row } from '../data/rows.js' */
import { button, byId, el, find, icon, muted } from '../widgets/dom.js';
import { isSearch, isTime } from '../data/filter.js';
import { moment } from '../widgets/format.js';

const LEVELS = ['normal', 'warning', 'critical'];
const ROWS_TO_SUGGEST_FROM = 200;
const MAX_SUGGESTIONS = 30;

/** @type {Record<string, string | undefined>} */
const PLACEHOLDERS = {
  q: 'Search for words, such as 4711 or "card declined"',
  where: 'A condition, such as event.payload.total > 100',
  type: 'A type, or a prefix such as invoice.*',
};

/**
 * @param {Row} row
 * @param {string} field
 */
function valuesOf(row, field) {
  if (row.gap) return [];
  /** @type {Entry} */
  const { raw, processed } = JSON.parse(row.text);
  /** @type {Record<string, (string | null)[]>} */
  const values = {
    type: [raw.type],
    source: [raw.source],
    subject: [processed.subject],
    tag: processed.tags,
  };
  return (values[field] ?? []).filter((value) => value !== null);
}

export class FilterBar {
  #filter;
  #recentRows;
  #field = find('filter-field', HTMLSelectElement);
  #value = find('filter-value', HTMLInputElement);

  /**
   * @param {Filter} filter
   * @param {() => Row[]} recentRows
   */
  constructor(filter, recentRows) {
    this.#filter = filter;
    this.#recentRows = recentRows;
    const toggles = LEVELS.map((level) =>
      button(
        { 'data-tone': level, value: level },
        () => filter.toggle('classification', level),
        el('span', { class: 'dot' }),
        level,
      ),
    );
    byId('levels').append(...toggles);
    byId('filter-form').addEventListener('submit', (event) => {
      event.preventDefault();
      this.#submit();
    });
    this.#field.addEventListener('change', () => this.#resetInput());
    byId('filter-form').addEventListener('keydown', ({ key }) => {
      if (key === 'Escape') this.#leave();
    });
    this.#value.addEventListener('focus', () => this.#suggest());
    byId('no-match-clear').addEventListener('click', () => this.#clear());
    filter.addEventListener('change', () => this.#draw());
    this.#draw();
  }

  focus() {
    this.#value.focus();
  }

  forgetSuggestions() {
    byId('filter-suggestions').replaceChildren();
  }

  #submit() {
    const [field, value] = [/** @type {Field} */ (this.#field.value), this.#value.value.trim()];
    if (value) this.#filter.add(field, isTime(field) ? new Date(value).toISOString() : value);
    else if (isSearch(field)) this.#filter.set({ [field]: '' });
    this.#resetInput();
  }

  /** A search stays in the box, to be refined. */
  #resetInput() {
    const field = this.#field.value;
    this.#value.type = isTime(field) ? 'datetime-local' : 'text';
    this.#value.value = isSearch(field) ? (this.#filter.query.get(field) ?? '') : '';
    this.#value.placeholder = PLACEHOLDERS[field] ?? 'An exact value';
  }

  #leave() {
    /** @type {HTMLElement | null} */ (
      document.querySelector('.view:not([hidden]) .scroller')
    )?.focus();
  }

  #clear() {
    this.#filter.clear();
    this.#leave();
  }

  #suggest() {
    const rows = this.#recentRows().slice(0, ROWS_TO_SUGGEST_FROM);
    const values = [...new Set(rows.flatMap((row) => valuesOf(row, this.#field.value)))];
    const options = values.slice(0, MAX_SUGGESTIONS).sort();
    byId('filter-suggestions').replaceChildren(...options.map((value) => el('option', { value })));
  }

  #draw() {
    for (const toggle of byId('levels').querySelectorAll('button')) {
      toggle.ariaPressed = String(this.#filter.has('classification', toggle.value));
    }
    if (isSearch(this.#field.value)) this.#resetInput();
    const chips = this.#filter.conditions.flatMap(([field, value], index, all) => [
      ...(all[index - 1]?.[0] === field ? [muted('or')] : []),
      this.#chip(field, value),
    ]);
    const clear = button({ class: 'button quiet small' }, () => this.#clear(), 'Clear');
    byId('conditions').replaceChildren(...chips, clear);
    byId('conditions').hidden = chips.length === 0;
  }

  /**
   * @param {Field} field
   * @param {string} value
   */
  #chip(field, value) {
    const remove = () => {
      this.#filter.toggle(field, value);
      this.#leave();
    };
    const time = isTime(field) ? Date.parse(value) : NaN;
    return button(
      { class: 'chip', 'aria-label': `Remove the filter ${field} ${value}` },
      remove,
      muted(field === 'q' ? 'words' : field),
      el('span', {}, Number.isNaN(time) ? value : moment(time)),
      icon('close'),
    );
  }
}
