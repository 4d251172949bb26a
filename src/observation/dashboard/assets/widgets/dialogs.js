// Questions, forms and secrets, each in a modal dialog that exists only while it is open.

import { button, copyButton, el, setText } from './dom.js';
import { reason } from './format.js';

/**
 * @typedef {{title: string, detail: string, action: string}} Question
 *
 * @typedef {object} FormField
 * @property {string} name
 * @property {string} label
 * @property {string | number | null} [value]
 * @property {string} [hint]
 * @property {'number' | 'lines' | 'checks'} [kind] By default one line, or one of the `options`.
 * @property {Record<string, string>} [options] Labels by value.
 * @property {boolean} [required]
 * @property {(values: FormData) => boolean} [shownIf]
 */

let dialogs = 0;

/**
 * @param {'dialog' | 'alertdialog'} role
 * @param {{title: string, detail: string}} about
 * @param {HTMLElement[]} content
 */
function openDialog(role, { title, detail }, ...content) {
  const id = `dialog-${++dialogs}`;
  const dialog = el(
    'dialog',
    { role, class: 'passing', 'aria-labelledby': id, 'aria-describedby': `${id}-detail` },
    el('h2', { id }, title),
    el('p', { id: `${id}-detail`, class: 'muted' }, detail),
    ...content,
  );
  document.body.append(dialog);
  dialog.showModal();
  const closed = new Promise((resolve) => dialog.addEventListener('close', resolve));
  return { dialog, closed: closed.then(() => dialog.remove()) };
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll('dialog'))
    if (dialog.matches('.passing')) dialog.close();
}

/** @param {Question} question */
export async function confirmed(question) {
  const answers = el(
    'div',
    { class: 'dialog-actions' },
    button({ class: 'button' }, () => dialog.close(), 'Cancel'),
    button({ class: 'button primary' }, () => dialog.close('yes'), question.action),
  );
  const { dialog, closed } = openDialog('alertdialog', question, answers);
  await closed;
  return dialog.returnValue === 'yes';
}

/**
 * @param {string} title
 * @param {string} secret
 */
export async function showSecret(title, secret) {
  const text = el('pre', {}, secret);
  const head = el('div', { class: 'code-head' }, el('h3', {}, 'Secret'), copyButton(text));
  const done = button({ class: 'button primary' }, () => dialog.close(), 'Done');
  const { dialog, closed } = openDialog(
    'dialog',
    { title, detail: 'Copy it now: it is shown only this once.' },
    el('div', { class: 'code' }, head, text),
    el('div', { class: 'dialog-actions' }, done),
  );
  await closed;
}

/** @param {FormField} field */
function control({ name, value, hint = '', kind, options, required }) {
  const choices = Object.entries(options ?? {});
  if (kind === 'checks') {
    const check = (/** @type {string} */ value) => el('input', { type: 'checkbox', name, value });
    return el(
      'div',
      { class: 'checks' },
      ...choices.map(([value, label]) => el('label', {}, check(value), label)),
    );
  }
  const attributes = { name, placeholder: hint, spellcheck: 'false', autocapitalize: 'off' };
  const node = options
    ? el('select', { name }, ...choices.map(([value, label]) => el('option', { value }, label)))
    : kind === 'lines'
      ? el('textarea', attributes)
      : el('input', kind === 'number' ? { ...attributes, type: 'number', min: 0 } : attributes);
  if (value != null) node.value = String(value);
  node.required = required ?? false;
  return node;
}

/** @param {FormField} field */
function fieldset(field) {
  if (field.kind === 'checks')
    return el('fieldset', {}, el('legend', {}, field.label), control(field));
  return el('fieldset', {}, el('label', {}, el('span', {}, field.label), control(field)));
}

/**
 * The form stays open, with what was typed, for as long as `submit` fails.
 * @template T
 * @param {Question} question
 * @param {FormField[]} fields
 * @param {(values: FormData) => Promise<T>} submit It resolves to undefined to leave the form open.
 * @returns {Promise<T | undefined>} Undefined if the user has cancelled.
 */
export async function ask(question, fields, submit) {
  const [sets, error] = [fields.map(fieldset), el('p', { role: 'alert', 'data-tone': 'critical' })];
  const answers = el(
    'fieldset',
    { class: 'dialog-actions' },
    button({ class: 'button' }, () => dialog.close(), 'Cancel'),
    el('button', { class: 'button primary' }, question.action),
  );
  const form = el('form', { autocomplete: 'off' }, ...sets, error, answers);
  const showFields = () => {
    for (const [index, set] of sets.entries()) {
      set.hidden = set.disabled = fields[index]?.shownIf?.(new FormData(form)) === false;
    }
  };
  showFields();
  form.addEventListener('change', showFields);
  const { dialog, closed } = openDialog('dialog', question, form);

  /** @type {Promise<T | undefined>} */
  let result = Promise.resolve(undefined);
  form.addEventListener('submit', async (event) => {
    event.preventDefault();
    answers.disabled = true;
    setText(error, '');
    result = submit(new FormData(form)).catch((cause) => {
      // Once the dialog is gone, only the caller can tell the user.
      if (!dialog.open) throw cause;
      setText(error, `Failed: ${reason(cause)}.`);
      dialog.scrollTop = dialog.scrollHeight;
      return undefined;
    });
    if (await result.catch(() => undefined)) dialog.close();
    answers.disabled = false;
  });
  await closed;
  return result;
}

/**
 * @param {FormData} values
 * @param {string} name
 * @returns {string | undefined} Undefined for a field that is empty or hidden.
 */
export function textOf(values, name) {
  return String(values.get(name) ?? '').trim() || undefined;
}

/**
 * @param {FormData} values
 * @param {string} name
 * @returns {unknown}
 */
export function jsonOf(values, name) {
  const text = textOf(values, name);
  try {
    return text === undefined ? undefined : JSON.parse(text);
  } catch (cause) {
    throw new Error(`${name} is not JSON: ${reason(cause)}`, { cause });
  }
}

/**
 * @param {FormData} values
 * @param {string} name
 */
export function numberOf(values, name) {
  const text = textOf(values, name);
  return text === undefined ? undefined : Number(text);
}
