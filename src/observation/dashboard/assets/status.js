// What the page says about its own connection, and about entries that it will never get.

/** @import { FeedState } from './feed.js' */
/** @import { Gap } from './rows.js' */
import { byId, setText } from './dom.js';
import { counted } from './format.js';
import { describeGap } from './rows.js';

/** @type {Record<FeedState, [tone: string, label: string, notice: string]>} */
const STATES = {
  connecting: ['unknown', 'Connecting', ''],
  live: ['ok', 'Live', ''],
  reconnecting: [
    'warning',
    'Reconnecting',
    'No connection. The feed will resume where it stopped.',
  ],
  locked: ['warning', 'Key needed', 'This server needs a key with the read scope.'],
  refused: ['critical', 'Filter refused', 'The server refuses this filter:'],
};

export class Status {
  #gaps = 0;

  constructor() {
    byId('gap-dismiss').addEventListener('click', () => {
      this.#gaps = 0;
      byId('gap-notice').hidden = true;
    });
  }

  /**
   * @param {FeedState} state
   * @param {string} [detail]
   */
  connection(state, detail = '') {
    const [tone, label, notice] = STATES[state];
    byId('connection').dataset.tone = byId('notice').dataset.tone = tone;
    setText(byId('connection-label'), label);
    setText(byId('notice-text'), state === 'locked' ? notice : `${notice} ${detail}`.trim());
    byId('notice').hidden = notice === '';
  }

  /**
   * A busy feed scrolls a gap's row out of view at once, so this notice stays until dismissed.
   * @param {Gap} gap
   */
  gap(gap) {
    const earlier = this.#gaps++;
    const more = earlier > 0 ? ` Before it: ${counted(earlier, 'other gap')}.` : '';
    setText(byId('gap-text'), describeGap(gap) + more);
    byId('gap-notice').hidden = false;
  }
}
