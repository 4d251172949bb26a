/** @import { Api } from '../data/api.js' */
/** @import { FilterSpec } from '../data/filter.js' */
import { badge, byId, el, muted } from '../widgets/dom.js';
import { describeFilter } from '../data/filter.js';
import { clock, count, counted } from '../widgets/format.js';
import { Table } from '../widgets/table.js';

/**
 * @typedef {object} Alert
 * @property {string} name
 * @property {FilterSpec} filter
 * @property {string | null} by
 * @property {number | null} above
 * @property {string | null} window
 * @property {string | null} silent_for
 * @property {(string | null)[]} firing
 * @property {number} maxKeys
 * @property {string | null} keyLimitReachedAt
 * @property {string} [error] Set if the store holds the alert damaged.
 */

const MAX_KEYS_SHOWN = 20;

/** @param {Alert} alert */
function condition({ above, window, silent_for, by, filter, error }) {
  if (error) return [muted(error)];
  const trigger = silent_for
    ? `Nothing for ${silent_for}`
    : `More than ${count(above)} in ${window}`;
  return [by ? `${trigger}, by ${by}` : trigger, muted(`of ${describeFilter(filter)}`)];
}

/** @param {Alert} alert */
function state({ firing, maxKeys, keyLimitReachedAt, error }) {
  if (error) return [badge('critical', 'damaged')];
  const now = firing.length > 0 ? badge('critical', 'firing') : badge('ok', 'quiet');
  if (keyLimitReachedAt === null) return [now];
  const full = `It ignored a new key at ${clock(keyLimitReachedAt)}, since it tracks at most ${count(maxKeys)}.`;
  return [now, el('span', { class: 'toned', 'data-tone': 'warning' }, full)];
}

/** @param {Alert} alert */
function firingKeys({ firing, by }) {
  if (by === null) return [];
  const keys = firing
    .slice(0, MAX_KEYS_SHOWN)
    .map((key) => el('span', { class: 'chip' }, key ?? muted(`no ${by}`)));
  const more = firing.length - keys.length;
  return more > 0 ? [...keys, muted(`and ${counted(more, 'other')}`)] : keys;
}

/**
 * A link to the changes of state that the alert has put into the log.
 * @param {string} name
 */
function historyLink(name) {
  const query = new URLSearchParams(
    [...new URLSearchParams(location.search)].filter(([name]) => name === 'stream'),
  );
  query.set('type', 'throughline.alert');
  query.set('where', `event.payload.name == ${JSON.stringify(name)}`);
  return el('a', { href: `?${query}#live`, title: 'Show when it has fired' }, name);
}

export class AlertsScreen {
  /** @type {Table<Alert>} */
  #table;

  /** @param {{api: Api}} parts */
  constructor({ api }) {
    this.#table = new Table(api, byId('alerts-view'), {
      name: 'Alerts',
      path: 'alerts',
      cursor: 'after',
      key: ({ name }) => name,
      columns: {
        Name: ({ name }) => [historyLink(name)],
        State: state,
        'Fires on': condition,
        Firing: firingKeys,
      },
      empty: ['No alerts', 'Make one in the configuration file, or with “throughline alerts put”.'],
    });
  }

  show() {
    this.#table.load();
  }

  hide() {
    this.#table.clear();
  }
}
