import { button, el, icon } from './dom.js';
import { clock, counted } from './format.js';
import { member } from './json-text.js';
import { jsonView } from './json-view.js';

/**
 * @typedef {object} Letter The body is left out: it is only ever read from the letter's text.
 * @property {string} id
 * @property {string} queue
 * @property {string} reason
 * @property {string} error
 * @property {number} attempts
 * @property {string} parkedAt
 */

/** @type {Record<string, string>} */
export const ADVICE = {
  invalid:
    'Declare its type or mend its schema, then replay it. If the sender was wrong, discard it.',
  id_conflict:
    'Its id is stored with other content. A replay parks it again; send it with a new id.',
  retries_exhausted: 'Every attempt failed. Replay it once the cause is mended.',
  damaged: 'It met damaged data in the store. Replay it once the store is restored.',
  defect: 'Handling it panicked. Replay it after an upgrade, and report the error.',
};

/**
 * @param {string} text A letter as the server sent it.
 * @param {{replay: (letter: Letter) => void, discard: (letter: Letter) => void}} actions
 */
export function letterItem(text, { replay, discard }) {
  /** @type {Letter} */
  const { id, queue, reason, error, attempts, parkedAt } = JSON.parse(text);
  const letter = { id, queue, reason, error, attempts, parkedAt };
  const tone = reason === 'invalid' || reason === 'id_conflict' ? 'warning' : 'critical';
  const about = el(
    'span',
    { class: 'letter-about' },
    el('span', { class: 'badge', 'data-tone': tone }, reason),
    el('span', { class: 'mono' }, queue),
    el('span', { class: 'muted' }, counted(attempts, 'attempt')),
    el('time', { class: 'muted', datetime: parkedAt, title: parkedAt }, clock(parkedAt)),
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
    const advice = el('p', { class: 'muted' }, ADVICE[reason] ?? '');
    details.append(
      el('div', { class: 'letter-body' }, advice, jsonView('Body', member(text, 'body') ?? 'null')),
    );
  };
  details.addEventListener('toggle', fill, { once: true });
  const buttons = el(
    'div',
    { class: 'letter-actions' },
    button({ class: 'button small' }, () => replay(letter), icon('replay'), 'Replay'),
    button({ class: 'button quiet small' }, () => discard(letter), 'Discard'),
  );
  return el('li', { class: 'letter' }, details, buttons);
}
