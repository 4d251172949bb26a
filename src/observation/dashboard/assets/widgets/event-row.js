/** @import { Entry, Row } from '../data/rows.js' */
import { el, icon } from './dom.js';
import { clock } from './format.js';
import { children, member } from '../data/json-text.js';
import { describeGap } from '../data/rows.js';

const MAX_MEMBERS = 6;
const MAX_CELL_CHARS = 160;
/** The members from which the built-in types take their subject. */
const SUBJECT_MEMBERS = ['pipelineId', 'sensorId', 'userId'];

/** @param {string} text */
function clipped(text) {
  return text.length > MAX_CELL_CHARS ? `${text.slice(0, MAX_CELL_CHARS)}…` : text;
}

/** @param {string} json */
function plain(json) {
  return json.startsWith('"') ? JSON.parse(json) : json;
}

/**
 * A log's body, and then the payload's first members, without the one that names the subject.
 * @param {string} text The entry.
 * @param {string | null} subject
 */
export function summary(text, subject) {
  const members = [...children(member(text, 'raw', 'payload') ?? '')];
  const body = members.find(([name]) => name === 'body');
  const others = members
    .filter(
      (one) => one !== body && !(SUBJECT_MEMBERS.includes(one[0]) && plain(one[1]) === subject),
    )
    .slice(0, MAX_MEMBERS)
    .map(([name, json]) =>
      el(
        'span',
        {},
        el('span', { class: 'name' }, `${clipped(name)}=`),
        `${clipped(plain(json))} `,
      ),
    );
  return body ? [el('span', {}, `${clipped(plain(body[1]))} `), ...others] : others;
}

/** @param {string} timestamp */
export function timeOf(timestamp) {
  return el('time', { class: 'time', datetime: timestamp, title: timestamp }, clock(timestamp));
}

/**
 * A narrow column may cut it, so its tooltip has it whole.
 * @param {string} name
 * @param {string} text
 */
function cell(name, text) {
  return el('span', { class: name, title: text }, clipped(text));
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
    cell('seq', String(seq)),
    timeOf(raw.timestamp),
    el('span', { class: 'level' }, el('span', { class: 'badge' }, classification)),
    cell('type', raw.type),
    cell('source', raw.source),
    cell('subject', subject ?? ''),
    el('span', { class: 'summary' }, ...summary(text, subject)),
  );
}
