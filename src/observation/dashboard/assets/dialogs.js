/** @import { Api } from './api.js' */
import { byId, find, setText } from './dom.js';
import { reason } from './format.js';

/** The characters that are valid in both a header and a WebSocket subprotocol. */
const TOKEN = /^[\w!#$%&'*+.^`|~-]+$/;

/**
 * @param {{title: string, detail: string, action: string}} question
 * @returns {Promise<boolean>}
 */
export function confirmed({ title, detail, action }) {
  const dialog = find('confirm', HTMLDialogElement);
  setText(byId('confirm-title'), title);
  setText(byId('confirm-detail'), detail);
  setText(byId('confirm-yes'), action);
  byId('confirm-yes').onclick = () => dialog.close('yes');
  byId('confirm-no').onclick = () => dialog.close();
  dialog.returnValue = '';
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === 'yes');
  });
}

/** Asks for a key, and stores it only once the server has accepted it. */
export class KeyPrompt {
  #api;
  #onchange;
  #dialog = find('key-dialog', HTMLDialogElement);
  #input = find('key-input', HTMLInputElement);

  /**
   * @param {Api} api
   * @param {() => void} onchange
   */
  constructor(api, onchange) {
    this.#api = api;
    this.#onchange = onchange;
    byId('key-form').addEventListener('submit', (event) => {
      event.preventDefault();
      this.#try(this.#input.value.trim());
    });
    byId('key-cancel').addEventListener('click', () => this.#dialog.close());
    byId('key-forget').addEventListener('click', () => this.#use(null));
    byId('key-button').addEventListener('click', () => this.open());
    this.#dialog.addEventListener('close', () => (this.#input.value = ''));
    byId('key-button').hidden = api.key === null;
  }

  /** @param {string} [refusal] Why the server refused the current key. */
  open(refusal) {
    const hasKey = this.#api.key !== null;
    this.#complain(hasKey ? refusal : undefined);
    byId('key-forget').hidden = !hasKey;
    byId('key-button').hidden = false;
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  /** @param {string} key */
  async #try(key) {
    if (!TOKEN.test(key)) return this.#complain('a key has URL-safe characters only');
    try {
      await this.#api.request('GET', 'stats', { key });
    } catch (error) {
      return this.#complain(reason(error));
    }
    this.#use(key);
  }

  /** @param {string | null} key */
  #use(key) {
    this.#api.key = key;
    this.#dialog.close();
    this.#onchange();
  }

  /** @param {string} [why] */
  #complain(why) {
    setText(byId('key-error'), why ? `Not accepted: ${why}.` : '');
    this.#input.ariaInvalid = String(Boolean(why));
  }
}
