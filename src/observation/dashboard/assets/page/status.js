// What the page says about its own connection, and about entries that it will never get.

/** @import { FeedState } from '../data/feed.js' */
/** @import { Verdict } from '../data/health.js' */
/** @import { Gap } from '../data/rows.js' */
import { byId, setText } from '../widgets/dom.js';
import { counted } from '../widgets/format.js';
import { describeGap } from '../data/rows.js';

/** @type {Record<FeedState, [tone: string, label: string, notice: string]>} */
const STATES = {
  connecting: ['unknown', 'Connecting', ''],
  live: ['ok', 'Live', ''],
  reconnecting: [
    'warning',
    'Reconnecting',
    'No connection. The feed will resume where it stopped.',
  ],
  locked: ['warning', 'Key needed', 'This server needs a key that may read this stream.'],
  refused: ['critical', 'Filter refused', 'The server refuses this filter:'],
  missing: ['critical', 'No such stream', 'The server says:'],
};

export class Status {
  #gaps = 0;
  /** @type {FeedState} */
  #state = 'connecting';
  /** @type {string | null} */
  #hold = null;
  /** @type {Verdict | null} */
  #verdict = null;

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
    const [tone, , notice] = STATES[state];
    byId('notice').dataset.tone = tone;
    setText(byId('notice-text'), state === 'locked' ? notice : `${notice} ${detail}`.trim());
    byId('notice').hidden = notice === '';
    this.#state = state;
    this.#draw();
  }

  /** @param {string | null} label Why the list does not follow the feed, while it does not. */
  hold(label) {
    this.#hold = label;
    this.#draw();
  }

  /** @param {Verdict | null} verdict Null where the key may not know it. */
  verdict(verdict) {
    this.#verdict = verdict;
    this.#draw();
  }

  #draw() {
    const [[tone, label], isLive] = [STATES[this.#state], this.#state === 'live'];
    const hold = isLive ? this.#hold : null;
    byId('connection').dataset.tone = hold ? 'warning' : tone;
    setText(byId('connection-label'), hold ?? label);
    // The title is all that shows of a tab in the background, so it is plain only when all is well.
    const trouble = isLive ? this.#verdict?.tone !== 'ok' && this.#verdict?.title : label;
    const title = trouble ? `${trouble} · Throughline` : 'Throughline';
    if (document.title !== title) document.title = title;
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
