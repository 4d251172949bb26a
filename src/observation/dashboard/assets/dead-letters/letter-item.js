import { badge, button, el, factList, icon, muted } from '../widgets/dom.js';
import { timeOf } from '../widgets/event-row.js';
import { counted } from '../widgets/format.js';
import { member } from '../data/json-text.js';
import { jsonView } from '../widgets/json-view.js';

/**
 * @typedef {object} Letter The body is left out: it is only ever read from the letter's text.
 * @property {string} id
 * @property {string} queue
 * @property {string} reason
 * @property {string} error
 * @property {number} attempts
 * @property {string} parkedAt
 */

const MAX_FACT_CHARS = 80;

/** @type {Record<string, string>} */
export const ADVICE = {
  invalid:
    'Declare its type or fix its schema, then replay it. If the sender was wrong, discard it.',
  id_conflict:
    'Its id is stored with other content. A replay parks it again; send it with a new id.',
  retries_exhausted: 'Every attempt failed. Replay it once the cause is fixed.',
  skipped: 'Its subscriber was told to go on without it. A replay sends it after all.',
  rejected: 'A worker asked for it to be parked. Replay it once the cause is fixed.',
  damaged: 'It met damaged data in the store. Replay it once the store is restored.',
  defect: 'Handling it panicked. Replay it after an upgrade, and report the error.',
};

/** @param {Letter} letter */
function advice({ queue, reason }) {
  if (reason !== 'invalid' || !queue.startsWith('subscriber.')) return ADVICE[reason] ?? '';
  return 'Its subscriber cannot send it as it is. Fix the subscriber’s body expression, then replay it.';
}

/**
 * What tells its event from others, as far as the body has it.
 * @param {string} body
 */
function identity(body) {
  return ['seq', 'source', 'id'].flatMap((name) => {
    const json = body.startsWith('{') ? member(body, name) : undefined;
    const value = json?.startsWith('"') ? JSON.parse(json) : json;
    return value
      ? [el('span', { class: 'mono' }, muted(`${name} `), value.slice(0, MAX_FACT_CHARS))]
      : [];
  });
}

/**
 * @param {string} text A letter as the server sent it.
 * @param {Record<'replay' | 'discard', (letter: Letter, item: HTMLElement) => void>} actions
 */
export function letterItem(text, { replay, discard }) {
  /** @type {Letter} */
  const { id, queue, reason, error, attempts, parkedAt } = JSON.parse(text);
  const [letter, body] = [
    { id, queue, reason, error, attempts, parkedAt },
    member(text, 'body') ?? 'null',
  ];
  const about = el(
    'span',
    { class: 'letter-about' },
    badge(reason === 'invalid' || reason === 'id_conflict' ? 'warning' : 'critical', reason),
    el('span', { class: 'mono' }, queue),
    ...identity(body),
    muted(counted(attempts, 'attempt')),
    timeOf(parkedAt),
  );
  const summary = el(
    'summary',
    {},
    icon('chevron'),
    about,
    el('span', { class: 'letter-error' }, error),
  );
  const details = el('details', {}, summary);
  const fill = () => {
    const parts = [
      el('p', { class: 'muted' }, advice(letter)),
      factList([['Letter id', [id]]]),
      jsonView('Body', body),
    ];
    details.append(el('div', { class: 'letter-body' }, ...parts));
  };
  details.addEventListener('toggle', fill, { once: true });
  const buttons = el(
    'div',
    { class: 'letter-actions' },
    button({ class: 'button small' }, () => replay(letter, item), icon('replay'), 'Replay'),
    button({ class: 'button quiet small' }, () => discard(letter, item), 'Discard'),
  );
  const item = el('li', { class: 'letter' }, details, buttons);
  return item;
}
