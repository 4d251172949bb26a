// What can be done to a subscriber. Each action asks first, and resolves to what the user is told.

/** @import { Api } from '../data/api.js' */
/** @import { FormField } from '../widgets/dialogs.js' */
/** @import { FilterSpec } from '../data/filter.js' */
/** @import { Subscriber } from '../data/samples.js' */
import { refusedWith } from '../data/api.js';
import { counts } from '../data/counts.js';
import { ask, confirmed, jsonOf, numberOf, showSecret, textOf } from '../widgets/dialogs.js';
import { queryOf } from '../data/filter.js';
import { counted } from '../widgets/format.js';

/**
 * @typedef {object} Settings
 * @property {'webhook' | 'pull' | 'log' | 'audit' | null} handler
 * @property {boolean} enabled
 * @property {FilterSpec | null} filter
 * @property {string[] | null} bindings
 * @property {boolean | 'subject'} ordered
 * @property {number | null} concurrency
 * @property {number | null} batch
 * @property {object | null} retry
 * @property {string | null} body
 * @property {string | null} timeout
 * @property {string | null} ack_timeout
 *
 * @typedef {Settings & Subscriber & {name: string, readOnly: boolean, orphaned: boolean,
 *   cursor: number | null, nextAttemptAt: string | null}} SubscriberView
 */

export const ORDERS = { true: 'As in the log', subject: 'Within each subject', false: 'None' };

/**
 * @param {Settings} [old]
 * @returns {FormField[]}
 */
function settingFields(old) {
  const isWebhook = (/** @type {FormData} */ values) => values.get('handler') === 'webhook';
  const kept = old?.handler === 'webhook' ? 'Never shown. Leave it empty to keep it' : undefined;
  /** @type {FormField[]} */
  const ofWebhook = [
    { name: 'url', label: 'URL', hint: kept ?? 'https://example.com/hooks', required: !kept },
    { name: 'headers', label: 'Headers, as JSON', hint: kept ?? '{"Authorization": "Bearer …"}' },
    { name: 'batch', label: 'Facts in one request', kind: 'number', value: old?.batch, hint: '1' },
    {
      name: 'body',
      label: 'Body, as CEL over fact',
      kind: 'lines',
      value: old?.body,
      hint: 'fact',
    },
    { name: 'timeout', label: 'Timeout', value: old?.timeout, hint: '15s' },
  ];
  return [
    {
      name: 'handler',
      label: 'Handler',
      value: old?.handler,
      options: { webhook: 'Webhook', pull: 'Pulling workers' },
    },
    {
      name: 'filter',
      label: 'Filter, as JSON',
      kind: 'lines',
      value: old ? old.filter && JSON.stringify(old.filter) : '{}',
      hint: '{"type": "invoice.*"}',
    },
    { name: 'ordered', label: 'Order', value: String(old?.ordered ?? true), options: ORDERS },
    {
      name: 'concurrency',
      label: 'At once',
      kind: 'number',
      value: old?.concurrency,
      shownIf: (values) => values.get('ordered') !== 'true',
    },
    ...ofWebhook.map((field) => ({ ...field, shownIf: isWebhook })),
    {
      name: 'ack_timeout',
      label: 'Time to ack',
      value: old?.ack_timeout,
      hint: '30s',
      shownIf: (values) => !isWebhook(values),
    },
  ];
}

/** @param {FormData} values */
function enteredSettings(values) {
  const ordered = textOf(values, 'ordered');
  const texts = ['handler', 'url', 'body', 'timeout', 'ack_timeout'].map((name) => [
    name,
    textOf(values, name),
  ]);
  return {
    ...Object.fromEntries(texts),
    filter: jsonOf(values, 'filter'),
    headers: jsonOf(values, 'headers'),
    ordered: ordered === 'subject' ? ordered : ordered === 'true',
    concurrency: numberOf(values, 'concurrency'),
    batch: numberOf(values, 'batch'),
  };
}

/** @param {{name: string, secret?: string} | undefined} saved */
async function tellSaved(saved) {
  if (saved?.secret) await showSecret(`The signing secret of ${saved.name}`, saved.secret);
  return saved ? `Saved ${saved.name}.` : '';
}

/** @param {Api} api */
export async function createSubscriber(api) {
  const question = {
    title: 'New subscriber',
    detail: 'It gets each event that its filter selects, at least once.',
    action: 'Create',
  };
  /** @type {FormField[]} */
  const fields = [
    { name: 'name', label: 'Name', required: true },
    ...settingFields(),
    { name: 'after', label: 'Start after seq', kind: 'number', hint: 'The head. 0 is all history' },
  ];
  const saved = await ask(question, fields, async (values) => {
    const actions = new SubscriberActions(api, textOf(values, 'name') ?? '');
    // A PUT would replace one of the same name without a word.
    const existing = await actions
      .read()
      .catch((error) => (refusedWith(error, 404) ? null : Promise.reject(error)));
    if (existing) throw new Error('there is a subscriber of this name already');
    const body = { ...enteredSettings(values), after: numberOf(values, 'after') };
    return api.json('PUT', actions.path, { body });
  });
  return tellSaved(saved);
}

export class SubscriberActions {
  #api;
  #name;

  /**
   * @param {Api} api
   * @param {string} name
   */
  constructor(api, name) {
    this.#api = api;
    this.#name = name;
    this.path = `subscribers/${encodeURIComponent(name)}`;
  }

  /**
   * @param {AbortSignal} [signal]
   * @returns {Promise<SubscriberView>}
   */
  read(signal) {
    return this.#api.json('GET', this.path, { signal });
  }

  async edit() {
    const old = await this.read();
    const question = {
      title: `Edit ${this.#name}`,
      detail: 'It keeps its place in the log.',
      action: 'Save',
    };
    const save = async (/** @type {FormData} */ values) => {
      // Someone may have disabled or deleted it while the form was open.
      const current = await this.read();
      const entered = enteredSettings(values);
      const isSameHandler = values.get('handler') === current.handler;
      const ofOtherHandler = { rate: null, disable_after: null, park_after: null };
      const body = { ...current, ...(isSameHandler ? {} : ofOtherHandler), ...entered };
      return this.#api.json('PUT', this.path, { body });
    };
    return tellSaved(await ask(question, settingFields(old), save));
  }

  /** @param {boolean} enabled */
  async setEnabled(enabled) {
    await this.#api.request('PATCH', this.path, { body: { enabled } });
    return enabled ? `Enabled ${this.#name}.` : `Disabled ${this.#name}. It keeps its place.`;
  }

  async delete() {
    const { backlog } = await this.read();
    const owed = backlog === null ? 'whatever' : `the ${counted(backlog, 'fact')} that`;
    const detail = `Its settings and its delivery log go, and it will not get ${owed} it is still owed.`;
    if (!(await confirmed({ title: `Delete ${this.#name}?`, detail, action: 'Delete' }))) return '';
    await this.#api.request('DELETE', this.path);
    return `Deleted ${this.#name}.`;
  }

  /** @param {number} [seq] */
  resend(seq) {
    const detail = `1 fact is sent to ${this.#name} again, ahead of the others.`;
    return this.#withFact(
      { title: 'Resend a fact', detail, action: 'Resend' },
      seq,
      'will be sent again',
    );
  }

  /** @param {number} [seq] */
  skip(seq) {
    const detail = `${this.#name} goes on without 1 fact, which is kept as a dead letter.`;
    return this.#withFact(
      { title: 'Skip a fact', detail, action: 'Skip' },
      seq,
      'is a dead letter now',
    );
  }

  async seek() {
    const detail = 'It goes on after the seq that you give. You are told first what that changes.';
    /** @type {FormField} */
    const field = {
      name: 'after',
      label: 'Go on after seq',
      kind: 'number',
      required: true,
      value: (await this.read()).cursor,
    };
    const told = await ask(
      { title: `Move ${this.#name}`, detail, action: 'Continue' },
      [field],
      async (values) => {
        const after = numberOf(values, 'after') ?? 0;
        const question = {
          title: `Move ${this.#name}?`,
          detail: await this.#effectOfSeek(after),
          action: 'Move',
        };
        if (!(await confirmed(question))) return undefined;
        await this.#api.request('POST', `${this.path}/seek`, { body: { after } });
        return `It goes on after seq ${after}.`;
      },
    );
    return told ?? '';
  }

  /** @param {number} after */
  async #effectOfSeek(after) {
    const subscriber = await this.read();
    const [cursor, filter] = [subscriber.cursor ?? 0, queryOf(subscriber.filter ?? {})];
    const [low, high] = [Math.min(cursor, after), Math.max(cursor, after)];
    if (low === high) return `That is where it is. Any later fact that it has had is sent again.`;
    const [found] = await counts(this.#api, filter, { after: `${low}`, before: `${high + 1}` });
    // Counts know nothing of bindings, nor of facts that were done out of order.
    const isExact = subscriber.bindings === null && (after < cursor || subscriber.ordered === true);
    const facts = `${isExact ? '' : 'Up to '}${counted(found?.count ?? 0, 'fact')} of seqs ${low + 1} to ${high}`;
    if (after < cursor) return `${facts} will be sent, also if it has had them.`;
    return `${facts} will never be sent, nor any that it is owed from before the log's oldest entry.`;
  }

  /**
   * @param {{title: string, detail: string, action: 'Resend' | 'Skip'}} question
   * @param {number | undefined} value
   * @param {string} result
   */
  async #withFact(question, value, result) {
    /** @type {FormField} */
    const field = { name: 'seq', label: 'Seq', kind: 'number', required: true, value };
    const told = await ask(question, [field], async (values) => {
      const seq = numberOf(values, 'seq');
      await this.#api.request('POST', `${this.path}/${question.action.toLowerCase()}`, {
        body: { seq },
      });
      return `Fact ${seq} ${result}.`;
    });
    return told ?? '';
  }
}
