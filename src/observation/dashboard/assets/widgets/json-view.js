import { copyButton, el } from './dom.js';
import { indented } from '../data/json-text.js';

// A large payload loses its colours, then its indentation, and never any of its text.
const MAX_COLOURED_CHARS = 8_000;
const MAX_INDENTED_CHARS = 100_000;

/** @param {string} text */
function pieces(text) {
  if (text.length > MAX_INDENTED_CHARS) return [text];
  const tokens = [...indented(text)];
  if (text.length > MAX_COLOURED_CHARS) return [tokens.map(([, token]) => token).join('')];
  return tokens.map(([kind, token]) =>
    kind === 'mark' ? token : el('span', { class: `json-${kind}` }, token),
  );
}

/**
 * @param {string} title
 * @param {string} text Valid JSON.
 */
export function jsonView(title, text) {
  const code = el('pre', { class: 'json' }, ...pieces(text));
  const head = el('div', { class: 'code-head' }, el('h3', {}, title), copyButton(code));
  return el('section', { class: 'code', 'aria-label': title }, head, code);
}
