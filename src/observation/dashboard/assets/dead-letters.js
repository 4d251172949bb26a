// One page of dead letters at a time, and the controls to replay or discard them.

/** @import { Api } from './api.js' */
/** @import { Letter } from './letter-item.js' */
/** @import { Stats } from './samples.js' */
import { refusedWith } from './api.js';
import { confirmed } from './dialogs.js';
import { KeyedChildren, byId, el, find, setText } from './dom.js';
import { compact, counted, reason } from './format.js';
import { pageItems } from './json-text.js';
import { ADVICE, letterItem } from './letter-item.js';

const PAGE_LETTERS = 50;
/** A replayed letter that fails again comes back without a change in the count. */
const RELOADS_AFTER_ACTION = 2;

export class DeadLetters {
  #api;
  #list = byId('letters');
  #children = new KeyedChildren(this.#list);
  #reason = find('letter-reason', HTMLSelectElement);
  #queue = find('letter-queue', HTMLSelectElement);
  /** @type {string[]} The cursors of the pages that led here. */
  #trail = [];
  /** @type {string | null} */
  #next = null;
  /** @type {number | null} */
  #countWhenRead = null;
  #reloadsOwed = 0;
  #latestRead = 0;
  #reading = false;
  #denied = false;
  #busy = false;

  /** @param {Api} api */
  constructor(api) {
    this.#api = api;
    this.#reason.append(...Object.keys(ADVICE).map((name) => el('option', {}, name)));
    this.#offerQueues(['events.work']);
    const turnTo = (/** @type {string[]} */ trail) => {
      this.#trail = trail;
      this.#list.scrollTop = 0;
      this.load();
    };
    for (const choice of [this.#reason, this.#queue]) {
      choice.addEventListener('change', () => turnTo([]));
    }
    byId('letters-newer').addEventListener('click', () => turnTo(this.#trail.slice(0, -1)));
    byId('letters-older').addEventListener('click', () => {
      if (this.#next && !this.#reading) turnTo([...this.#trail, this.#next]);
    });
    byId('letters-refresh').addEventListener('click', () => this.load());
    byId('replay-all').addEventListener('click', () => this.#replayAll());
  }

  /** @param {Stats | null} stats */
  update(stats) {
    const count = stats?.failedCount ?? null;
    setText(byId('letters-count'), count ? compact(count) : '');
    this.#offerQueues(Object.keys(stats?.subscribers ?? {}).map((name) => `subscriber.${name}`));
    const watched = !document.hidden && !byId('letters-view').hidden;
    if (count === null || !watched || this.#reading || this.#denied) return;

    // Letters must not move under a pointer that is about to press one of their buttons.
    const inUse = this.#list.querySelector(':hover, :focus-visible') !== null;
    if (this.#reloadsOwed === 0 && (count === this.#countWhenRead || inUse)) return;
    this.#reloadsOwed = Math.max(0, this.#reloadsOwed - 1);
    this.#countWhenRead = count;
    this.load();
  }

  async load() {
    const read = ++this.#latestRead;
    const query = this.#choice();
    find('replay-all', HTMLButtonElement).disabled = true;
    query.set('limit', String(PAGE_LETTERS));
    const before = this.#trail.at(-1);
    if (before) query.set('before', before);

    this.#reading = true;
    const outcome = await this.#api.request('GET', 'dead-letters', { query }).then(
      (page) => ({ page, error: null }),
      (/** @type {unknown} */ error) => ({ page: '{"data":[],"next":null}', error }),
    );
    if (read === this.#latestRead) this.#draw(outcome.page, outcome.error);
  }

  /**
   * @param {string} page
   * @param {unknown} error
   */
  #draw(page, error) {
    /** @type {{data: Letter[], next: string | null}} */
    const { data, next } = JSON.parse(page);
    this.#reading = false;
    this.#next = next;
    this.#denied = refusedWith(error, 401, 403);
    if (error) this.#countWhenRead = null;
    this.#offerQueues(data.map((letter) => letter.queue));

    const texts = pageItems(page);
    const byLetter = new Map(data.map(({ id }, index) => [id, texts[index] ?? '']));
    const actions = {
      replay: (/** @type {Letter} */ letter) => this.#replay(letter),
      discard: (/** @type {Letter} */ letter) => this.#discard(letter),
    };
    this.#children.show([...byLetter.keys()], (id) => letterItem(byLetter.get(id) ?? '', actions));

    const chosen = this.#choice().size > 0;
    const title = chosen || this.#trail.length > 0 ? 'No dead letters here' : 'No dead letters';
    byId('letters-denied').hidden = !this.#denied;
    byId('letters-none').hidden = data.length > 0 || Boolean(error);
    setText(byId('letters-none-title'), title);
    setText(byId('letters-error'), error && !this.#denied ? `Not read: ${reason(error)}.` : '');
    byId('replay-hint').hidden = chosen || data.length === 0;
    find('replay-all', HTMLButtonElement).disabled = !chosen || data.length === 0;
    find('letters-newer', HTMLButtonElement).disabled = this.#trail.length === 0;
    find('letters-older', HTMLButtonElement).disabled = next === null;
  }

  #choice() {
    const pairs = Object.entries({ reason: this.#reason.value, queue: this.#queue.value });
    return new URLSearchParams(pairs.filter(([, value]) => value));
  }

  /** @param {string[]} queues */
  #offerQueues(queues) {
    const offered = new Set(Array.from(this.#queue.options, (option) => option.value));
    const missing = [...new Set(queues)].filter((queue) => !offered.has(queue));
    this.#queue.append(...missing.map((value) => el('option', { value }, value)));
  }

  /** @param {Letter} letter */
  #replay({ id, queue }) {
    return this.#act(async () => {
      await this.#api.request('POST', `dead-letters/${id}/replay`);
      return `Sent 1 letter back to ${queue}.`;
    });
  }

  /** @param {Letter} letter */
  async #discard({ id }) {
    const detail = 'This is the only copy that Throughline keeps. It cannot be brought back.';
    if (!(await confirmed({ title: 'Discard this letter?', detail, action: 'Discard' }))) return;
    await this.#act(async () => {
      await this.#api.request('DELETE', `dead-letters/${id}`);
      return 'Discarded 1 letter.';
    });
  }

  async #replayAll() {
    const query = this.#choice();
    const which = Array.from(query, ([name, value]) => `the ${name} ${value}`).join(' and ');
    const detail = `Every letter with ${which} goes back to its queue, from every page.`;
    if (!(await confirmed({ title: 'Replay all of these?', detail, action: 'Replay' }))) return;
    await this.#act(async () => {
      const answer = await this.#api.request('POST', 'dead-letters/replay', { query });
      return `Sent ${counted(JSON.parse(answer).replayed, 'letter')} back.`;
    });
  }

  /** @param {() => Promise<string>} action Resolves to the message for the user. */
  async #act(action) {
    if (this.#busy) return;
    this.#busy = true;
    const outcome = byId('letters-outcome');
    setText(outcome, 'Working…');
    const told = await action().then(
      (text) => ({ text, tone: 'ok' }),
      (error) => ({ text: `Failed: ${reason(error)}.`, tone: 'critical' }),
    );
    setText(outcome, told.text);
    outcome.dataset.tone = told.tone;
    this.#reloadsOwed = RELOADS_AFTER_ACTION;
    await this.load();
    this.#busy = false;
    if (document.activeElement === document.body) this.#list.focus();
  }
}
