/** @import { Field, Filter } from './filter.js' */
/** @import { Entry, Row } from './rows.js' */
import { button, byId, el, find, icon } from './dom.js';
import { isTime } from './filter.js';

const LEVELS = ['normal', 'warning', 'critical'];
const ROWS_TO_SUGGEST_FROM = 200;
const MAX_SUGGESTIONS = 30;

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
    this.#field.addEventListener('change', () => {
      this.#value.value = '';
      this.#value.type = isTime(this.#field.value) ? 'datetime-local' : 'text';
    });
    this.#value.addEventListener('focus', () => this.#suggest());
    byId('no-match-clear').addEventListener('click', () => this.#clear());
    filter.addEventListener('change', () => this.#draw());
    this.#draw();
  }

  focus() {
    this.#value.focus();
  }

  #submit() {
    const [field, value] = [/** @type {Field} */ (this.#field.value), this.#value.value.trim()];
    if (!value) return;
    this.#value.value = '';
    this.#filter.add(field, isTime(field) ? new Date(value).toISOString() : value);
  }

  #clear() {
    this.#filter.clear();
    byId('events').focus();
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
    const chips = this.#filter.conditions.map(([field, value]) => this.#chip(field, value));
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
      byId('events').focus();
    };
    const time = isTime(field) ? Date.parse(value) : NaN;
    return button(
      { class: 'chip', 'aria-label': `Remove the filter ${field} ${value}` },
      remove,
      el('span', { class: 'muted' }, field),
      el('span', {}, Number.isNaN(time) ? value : new Date(time).toLocaleString()),
      icon('close'),
    );
  }
}
