/** @import { Api } from '../data/api.js' */
import { refusedWith } from '../data/api.js';
import { byId, find, setText } from '../widgets/dom.js';
import { reason } from '../widgets/format.js';

/** The characters that are valid in both a header and a WebSocket subprotocol. */
const TOKEN = /^[\w!#$%&'*+.^`|~-]+$/;

/** Asks for a key, and stores it only once the server has accepted it. */
export class KeyPrompt {
  #api;
  #onchange;
  #dialog = find('key-dialog', HTMLDialogElement);
  #input = find('key-input', HTMLInputElement);
  #check = new AbortController();
  #isDemanded = false;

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
    byId('key-cancel').addEventListener('click', () => this.#close());
    byId('key-forget').addEventListener('click', () => this.#use(null));
    byId('key-button').addEventListener('click', () => this.open());
    this.#dialog.addEventListener('cancel', () => this.#close());
    byId('key-button').hidden = api.key === null;
  }

  open() {
    this.#complain('');
    byId('key-forget').hidden = this.#api.key === null;
    byId('key-button').hidden = false;
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  /** @param {string} refusal Why the server does not let the page read. */
  demand(refusal) {
    this.open();
    this.#isDemanded = true;
    if (this.#api.key !== null) this.#complain(`Not accepted: ${refusal}.`);
  }

  /** The page can read again, with the key that it has. */
  withdraw() {
    if (this.#isDemanded) this.#close();
  }

  /** @param {string} key */
  async #try(key) {
    if (!TOKEN.test(key))
      return this.#complain('Not accepted: a key has URL-safe characters only.');
    this.#check.abort();
    const { signal } = (this.#check = new AbortController());
    try {
      await this.#api.request('GET', 'streams', { key, signal });
      if (!signal.aborted) this.#use(key);
    } catch (error) {
      const verdict = refusedWith(error, 401, 403) ? 'Not accepted' : 'It could not be checked';
      if (!signal.aborted) this.#complain(`${verdict}: ${reason(error)}.`);
    }
  }

  /** @param {string | null} key */
  #use(key) {
    this.#api.key = key;
    this.#close();
    this.#onchange();
  }

  #close() {
    this.#check.abort();
    this.#isDemanded = false;
    this.#input.value = '';
    this.#dialog.close();
  }

  /** @param {string} text */
  #complain(text) {
    setText(byId('key-error'), text);
    this.#input.ariaInvalid = String(text !== '');
  }
}
