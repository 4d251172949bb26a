/** @import { Api } from '../data/api.js' */
/** @import { Filter } from '../data/filter.js' */
import { byId, copyButton, setText } from '../widgets/dom.js';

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
   * @param {Filter} filter
   */
  show(empty, filter) {
    const filtered = filter.conditions.length > 0;
    byId('no-match').hidden = !(empty && filtered);
    byId('no-events').hidden = !empty || filtered;
    if (!empty) return;
    const why = filter.hasEmptyRange
      ? 'None ever can: “since” is not before “until”.'
      : 'New events that do will show here.';
    setText(byId('no-match-why'), why);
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
