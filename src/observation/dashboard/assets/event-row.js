/** @import { Entry, Row } from './rows.js' */
import { el, icon } from './dom.js';
import { clock } from './format.js';
import { children, member } from './json-text.js';
import { describeGap } from './rows.js';

const MAX_MEMBERS = 6;
const MAX_CELL_CHARS = 160;

/** @param {string} text */
function clipped(text) {
  return text.length > MAX_CELL_CHARS ? `${text.slice(0, MAX_CELL_CHARS)}…` : text;
}

/**
 * The payload's first members, without the one that the subject's column already shows.
 * @param {string} text The entry.
 * @param {string | null} subject
 */
function summary(text, subject) {
  const parts = [];
  for (const [name, json] of children(member(text, 'raw', 'payload') ?? '')) {
    const value = json.startsWith('"') ? JSON.parse(json) : json;
    if (value === subject) continue;
    const label = el('span', { class: 'name' }, `${clipped(name)}=`);
    if (name === 'body') parts.unshift(el('span', {}, `${clipped(value)} `));
    else parts.push(el('span', {}, label, `${clipped(value)} `));
    if (parts.length === MAX_MEMBERS) break;
  }
  return parts;
}

/** @param {Row} row */
export function eventRow({ seq, text, gap }) {
  if (gap) {
    const attributes = { class: 'row gap', role: 'option', id: `gap-${gap.from}-${gap.to}` };
    return el('div', attributes, icon('alert'), el('span', {}, describeGap(gap)));
  }
  /** @type {Entry} */
  const { raw, processed } = JSON.parse(text);
  const { classification, subject } = processed;
  return el(
    'div',
    {
      class: 'row',
      role: 'option',
      id: `seq-${seq}`,
      'data-seq': seq,
      'data-tone': classification,
    },
    el('span', { class: 'seq' }, String(seq)),
    el('span', { class: 'time' }, clock(raw.timestamp)),
    el('span', { class: 'level' }, el('span', { class: 'badge' }, classification)),
    el('span', { class: 'type' }, clipped(raw.type)),
    el('span', { class: 'source' }, clipped(raw.source)),
    el('span', { class: 'subject' }, clipped(subject ?? '')),
    el('span', { class: 'summary' }, ...summary(text, subject)),
  );
}
