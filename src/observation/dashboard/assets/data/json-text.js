// Reads valid JSON as text. JSON.parse rounds numbers to doubles, reorders members whose names are
// integers and drops repeated ones, so whatever is shown of a payload is cut from its text.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\]:,]|[^\s"{}[\]:,]+/g;

/** @param {string | undefined} token */
const opens = (token) => token === '{' || token === '[';
/** @param {string | undefined} token */
const closes = (token) => token === '}' || token === ']';

/**
 * The members of an object or the elements of an array, whose names are empty.
 * @param {string} text
 * @returns {Generator<[name: string, text: string]>}
 */
export function* children(text) {
  let [depth, start, name] = [0, 0, ''];
  for (const { 0: token, index } of text.matchAll(TOKEN)) {
    if (depth === 1 && token === ':') {
      name = JSON.parse(text.slice(start, index));
      start = index + 1;
    } else if (depth === 1 && (token === ',' || closes(token))) {
      const value = text.slice(start, index).trim();
      if (value) yield [name, value];
      start = index + 1;
    }
    if (opens(token) && depth++ === 0) start = index + 1;
    if (closes(token)) depth--;
  }
}

/**
 * @param {string} text
 * @param {string[]} path
 * @returns {string | undefined}
 */
export function member(text, ...path) {
  if (path.length === 0) return text;
  for (const [name, value] of children(text)) {
    if (name === path[0]) return member(value, ...path.slice(1));
  }
  return undefined;
}

/**
 * The text of each element of a page's `data`.
 * @param {string} page
 */
export function pageItems(page) {
  return Array.from(children(member(page, 'data') ?? '[]'), ([, text]) => text);
}

/**
 * The same tokens, with white space between them.
 * @param {string} text
 * @returns {Generator<[kind: 'name' | 'string' | 'literal' | 'mark', text: string]>}
 */
export function* indented(text) {
  const tokens = text.match(TOKEN) ?? [];
  let depth = 0;
  const newline = () => `\n${'  '.repeat(depth)}`;
  for (const [index, token] of tokens.entries()) {
    const [previous, next] = [tokens[index - 1], tokens[index + 1]];
    if (opens(token)) {
      depth++;
      yield ['mark', closes(next) ? token : token + newline()];
    } else if (closes(token)) {
      depth--;
      yield ['mark', opens(previous) ? token : newline() + token];
    } else if (token === ',') yield ['mark', token + newline()];
    else if (token === ':') yield ['mark', ': '];
    else if (next === ':') yield ['name', token];
    else yield [token.startsWith('"') ? 'string' : 'literal', token];
  }
}
