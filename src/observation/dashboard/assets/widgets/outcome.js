import { setText } from './dom.js';
import { reason } from './format.js';

/** A success is no longer news after this long. A failure stays until the user moves on. */
export const SHOWN_MS = 30_000;

/** Runs a screen's actions in the order in which they were asked for, and says how each ended. */
export class Outcome {
  #node;
  #last = Promise.resolve(false);
  #waiting = 0;
  /** @type {string[]} Of the actions since none was running. */
  #failures = [];
  #expiry = 0;

  /** @param {HTMLElement} node */
  constructor(node) {
    this.#node = node;
  }

  /**
   * @param {() => Promise<string>} action Resolves to what the user is told: nothing if they cancel.
   * @returns {Promise<boolean>} Whether it was carried out.
   */
  run(action) {
    if (this.#waiting++ === 0) this.#failures = [];
    this.say('Working…');
    const told = this.#last.then(action).catch((error) => {
      this.#failures.push(`Failed: ${reason(error)}.`);
      return '';
    });
    this.#last = told.then((text) => {
      this.say(--this.#waiting > 0 ? 'Working…' : text);
      return text !== '';
    });
    return this.#last;
  }

  /**
   * @param {string} text
   * @param {string} [tone]
   */
  say(text, tone = 'unknown') {
    const hasFailed = this.#failures.length > 0;
    setText(this.#node, [...this.#failures, text].join(' ').trim());
    this.#node.dataset.tone = hasFailed ? 'critical' : tone;
    clearTimeout(this.#expiry);
    if (!hasFailed) this.#expiry = setTimeout(() => this.clear(), SHOWN_MS);
  }

  clear() {
    if (this.#waiting > 0) return;
    this.#failures = [];
    setText(this.#node, '');
  }
}
