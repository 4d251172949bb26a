/** @import { Api } from './api.js' */
import { byId, copyButton, setText } from './dom.js';

const EXAMPLE = '{"source":"shell","type":"app","payload":{"action":"hello"}}';

/** The placeholder for a list without rows. */
export class EmptyState {
  #api;

  /** @param {Api} api */
  constructor(api) {
    this.#api = api;
    byId('example-head').append(copyButton(byId('example')));
  }

  /**
   * @param {boolean} empty
   * @param {boolean} filtered
   */
  show(empty, filtered) {
    byId('no-match').hidden = !(empty && filtered);
    byId('no-events').hidden = !empty || filtered;
    if (!empty) return;
    // The key itself stays off the screen, which may be shared.
    const authorization = this.#api.key === null ? [] : ['-H "Authorization: Bearer $API_KEY"'];
    const lines = [
      `curl ${this.#api.url('events')}`,
      ...authorization,
      "-H 'Content-Type: application/json'",
      `-d '${EXAMPLE}'`,
    ];
    setText(byId('example'), lines.join(' \\\n  '));
  }
}
