/** @import { Api } from '../data/api.js' */
/** @import { FormField } from '../widgets/dialogs.js' */
/** @import { FilterSpec } from '../data/filter.js' */
import { ask, confirmed, jsonOf, showSecret, textOf } from '../widgets/dialogs.js';
import { badge, button, byId, el, muted, onClick } from '../widgets/dom.js';
import { timeOf } from '../widgets/event-row.js';
import { describeFilter } from '../data/filter.js';
import { Table } from '../widgets/table.js';

/**
 * @typedef {{id: string, name: string, scopes: string[], filter?: FilterSpec, streams?: string[],
 *   subscribers?: string[], rate?: string, fromFile: boolean, expiresAt: string | null}} Key
 */

const SCOPES = ['ingest', 'read', 'records', 'consume', 'admin'];

/** @type {FormField[]} */
const FIELDS = [
  { name: 'name', label: 'Name', required: true },
  {
    name: 'scopes',
    label: 'Scopes',
    kind: 'checks',
    options: Object.fromEntries(SCOPES.map((scope) => [scope, scope])),
  },
  {
    name: 'filter',
    label: 'Only these events, as JSON',
    kind: 'lines',
    hint: '{"subject": "cus_42"}',
  },
  { name: 'streams', label: 'Only these streams', hint: 'All, or names with commas between' },
  {
    name: 'subscribers',
    label: 'Only these subscribers',
    hint: 'All, or names with commas between',
    shownIf: (values) => values.getAll('scopes').includes('consume'),
  },
  { name: 'rate', label: 'Rate', hint: 'No limit, or such as 100/s' },
  { name: 'expiresIn', label: 'Expires in', hint: 'Never, or such as 90d' },
];

/** @param {Key} key */
function limits({ filter, streams, subscribers, rate }) {
  const all = [
    filter && describeFilter(filter),
    streams && `streams ${streams.join(', ')}`,
    subscribers && `subscribers ${subscribers.join(', ')}`,
    rate && `at most ${rate}`,
  ];
  return all.flatMap((limit) => (limit ? [el('span', {}, limit)] : []));
}

export class KeysScreen {
  #api;
  /** @type {Table<Key>} */
  #table;

  /** @param {{api: Api}} parts */
  constructor({ api }) {
    this.#api = api;
    this.#table = new Table(api, byId('keys-view'), {
      name: 'Keys',
      path: 'keys',
      cursor: 'after',
      key: ({ id }) => id,
      columns: {
        Name: ({ name, id, fromFile }) => [
          el('b', {}, name),
          muted(fromFile ? 'in the configuration' : id),
        ],
        Scopes: ({ scopes }) => scopes.map((scope) => badge('unknown', scope)),
        Limits: limits,
        Expires: ({ expiresAt }) => [expiresAt ? timeOf(expiresAt) : muted('never')],
        Action: (key) =>
          key.fromFile
            ? []
            : [
                button(
                  { class: 'button small' },
                  () => this.#table.act(() => this.#revoke(key)),
                  'Revoke',
                ),
              ],
      },
      empty: [
        'No keys',
        'This node is open to its own machine. Start it with API_KEY to give out keys.',
      ],
    });
    onClick(byId('key-new'), () => this.#table.act(() => this.#create()));
  }

  show() {
    this.#table.load();
  }

  hide() {
    this.#table.clear();
  }

  async #create() {
    const question = {
      title: 'New key',
      detail: 'Give each sender and reader a key of its own.',
      action: 'Create',
    };
    const made = await ask(question, FIELDS, async (values) => {
      const names = (/** @type {string} */ field) =>
        textOf(values, field)
          ?.split(/[\s,]+/)
          .filter(Boolean);
      const body = {
        name: textOf(values, 'name'),
        scopes: values.getAll('scopes'),
        filter: jsonOf(values, 'filter'),
        streams: names('streams'),
        subscribers: names('subscribers'),
        rate: textOf(values, 'rate'),
        expiresIn: textOf(values, 'expiresIn'),
      };
      return this.#api.json('POST', 'keys', { body });
    });
    if (!made) return '';
    await showSecret(`The key ${made.name}`, made.key);
    return `Made the key ${made.name}.`;
  }

  /** @param {Key} key */
  async #revoke({ id, name }) {
    const detail = `1 key, with the id ${id}, stops working within two seconds, and its feeds are closed. It cannot be brought back.`;
    if (!(await confirmed({ title: `Revoke ${name}?`, detail, action: 'Revoke' }))) return '';
    await this.#api.request('DELETE', `keys/${encodeURIComponent(id)}`);
    return `Revoked ${name}.`;
  }
}
