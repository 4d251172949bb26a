// One page of dead letters at a time.

/** @import { Address } from '../data/address.js' */
/** @import { Api } from '../data/api.js' */
/** @import { Letter } from './letter-item.js' */
/** @import { Stats } from '../data/samples.js' */
import { refusedWith } from '../data/api.js';
import { KeyedChildren, byId, el, find, onClick, setText } from '../widgets/dom.js';
import { compact, counted, reason } from '../widgets/format.js';
import { pageItems } from '../data/json-text.js';
import { LetterActions, countLetters, justAfter } from './letter-actions.js';
import { ADVICE, letterItem } from './letter-item.js';
import { Pages } from '../widgets/pages.js';
import { Poll } from '../data/poll.js';

const PAGE_LETTERS = 50;
const READ_EVERY_MS = 1_500;
/** After a click no letter moves for this long, so that a second click cannot hit another. */
const STILL_MS = 800;

export class DeadLetters {
  #api;
  #address;
  #actions;
  #pages;
  #poll;
  #list = byId('letters');
  #children = new KeyedChildren(this.#list);
  #choices = {
    reason: find('letter-reason', HTMLSelectElement),
    queue: find('letter-queue', HTMLSelectElement),
  };
  /** @type {string | undefined} The id of the first letter that is shown. */
  #top;
  #stillUntil = 0;

  /** @param {{api: Api, address: Address}} parts */
  constructor({ api, address }) {
    this.#api = api;
    this.#address = address;
    this.#actions = new LetterActions(api);
    const [newer, older] = [
      find('letters-newer', HTMLButtonElement),
      find('letters-older', HTMLButtonElement),
    ];
    this.#pages = new Pages(newer, older, () => this.#showPage());
    this.#poll = new Poll({
      everyMs: READ_EVERY_MS,
      read: (signal) => this.#read(signal),
      draw: ({ page, unseen }) => performance.now() >= this.#stillUntil && this.#draw(page, unseen),
      fail: (error) => this.#fail(error),
    });
    this.#offer('reason', Object.keys(ADVICE));
    this.#offer('queue', ['events.work']);
    for (const [name, choice] of Object.entries(this.#choices)) {
      choice.addEventListener('change', () =>
        address.setParams(
          [name],
          new URLSearchParams(choice.value ? { [name]: choice.value } : {}),
        ),
      );
    }
    for (const id of ['letters-refresh', 'letters-unseen']) onClick(byId(id), () => this.show());
    onClick(byId('replay-all'), () => this.#afterAll(this.#actions.replayAll(this.#choice())));
    onClick(byId('discard-all'), () => this.#afterAll(this.#actions.discardAll(this.#choice())));
  }

  show() {
    for (const name of /** @type {const} */ (['reason', 'queue'])) {
      const value = this.#address.params.get(name) ?? '';
      this.#offer(name, [value]);
      this.#choices[name].value = value;
    }
    this.#pages.reset();
    this.#showPage();
  }

  hide() {
    this.#poll.stop();
    this.#actions.clear();
    this.#children.clear();
    this.#enableBulkActions(false);
    for (const id of ['letters-none', 'letters-denied', 'letters-unseen']) byId(id).hidden = true;
  }

  /** @param {Stats | null} stats */
  update(stats) {
    setText(byId('letters-count'), stats?.failedCount ? compact(stats.failedCount) : '');
    this.#offer(
      'queue',
      Object.keys(stats?.subscribers ?? {}).map((name) => `subscriber.${name}`),
    );
  }

  #showPage() {
    this.#actions.clear();
    this.#enableBulkActions(false);
    this.#loadAnew();
  }

  #loadAnew() {
    this.#top = undefined;
    this.#stillUntil = this.#list.scrollTop = 0;
    this.#poll.start();
  }

  /** @param {AbortSignal} signal */
  async #read(signal) {
    // New letters must not push aside one that is being read or pointed at. They are counted instead.
    const isInUse =
      this.#list.scrollTop > 0 || this.#list.querySelector('[open], :hover, :focus-visible');
    const top = isInUse && this.#pages.cursor === undefined ? this.#top : undefined;
    const before = top ? justAfter(top) : this.#pages.cursor;
    const query = new URLSearchParams([...this.#choice(), ['limit', String(PAGE_LETTERS)]]);
    if (before) query.set('before', before);
    const [page, unseen] = await Promise.all([
      this.#api.request('GET', 'dead-letters', { query, signal }),
      top ? countLetters(this.#api, [...this.#choice(), ['after', top]], signal) : 0,
    ]);
    return { page, unseen };
  }

  /**
   * @param {string} page
   * @param {number} unseen
   */
  #draw(page, unseen) {
    /** @type {{data: Letter[], next: string | null}} */
    const { data, next } = JSON.parse(page);
    if (data.length === 0 && (unseen > 0 || this.#pages.cursor !== undefined)) {
      this.#pages.reset();
      return this.#loadAnew();
    }
    this.#top = data[0]?.id;
    this.#pages.show(next);
    this.#offer(
      'queue',
      data.map((letter) => letter.queue),
    );
    const texts = pageItems(page);
    const byLetter = new Map(data.map(({ id }, index) => [id, texts[index] ?? '']));
    this.#children.show([...byLetter.keys()], (id) =>
      letterItem(byLetter.get(id) ?? '', {
        replay: (letter, item) => this.#actOn(item, () => this.#actions.replay(letter)),
        discard: (letter, item) => this.#actOn(item, () => this.#actions.discard(letter)),
      }),
    );

    const isChosen = this.#choice().size > 0;
    this.#list.classList.remove('stale');
    byId('letters-denied').hidden = true;
    byId('letters-none').hidden = data.length > 0;
    byId('letters-unseen').hidden = unseen === 0;
    byId('replay-hint').hidden = isChosen || data.length === 0;
    setText(byId('letters-unseen'), counted(unseen, 'new letter'));
    setText(byId('letters-none-title'), isChosen ? 'No dead letter matches' : 'No dead letters');
    setText(byId('letters-error'), '');
    this.#enableBulkActions(isChosen && data.length > 0);
  }

  /** @param {unknown} error */
  #fail(error) {
    const isDenied = refusedWith(error, 401, 403);
    if (isDenied) this.#children.clear();
    this.#list.classList.add('stale');
    byId('letters-denied').hidden = !isDenied;
    byId('letters-none').hidden = true;
    setText(byId('letters-error'), isDenied ? '' : `Not read: ${reason(error)}.`);
    this.#enableBulkActions(false);
  }

  /** @param {boolean} enabled */
  #enableBulkActions(enabled) {
    for (const id of ['replay-all', 'discard-all']) find(id, HTMLButtonElement).disabled = !enabled;
  }

  #choice() {
    const pairs = Object.entries(this.#choices).map(([name, { value }]) => [name, value]);
    return new URLSearchParams(pairs.filter(([, value]) => value));
  }

  /**
   * @param {'reason' | 'queue'} name
   * @param {string[]} values
   */
  #offer(name, values) {
    const offered = new Set(Array.from(this.#choices[name].options, (option) => option.value));
    const missing = [...new Set(values)].filter((value) => !offered.has(value));
    this.#choices[name].append(...missing.map((value) => el('option', { value }, value)));
  }

  /**
   * @param {HTMLElement} item
   * @param {() => Promise<boolean>} action
   */
  async #actOn(item, action) {
    if (item.ariaBusy) return;
    item.ariaBusy = 'true';
    this.#stillUntil = performance.now() + STILL_MS;
    if (!(await action())) {
      item.ariaBusy = null;
      return;
    }
    await new Promise((resolve) => setTimeout(resolve, this.#stillUntil - performance.now() + 1));
    if (!this.#list.checkVisibility()) return;
    this.#poll.start();
    if (item.contains(document.activeElement)) this.#list.focus();
  }

  /** @param {Promise<boolean>} action */
  async #afterAll(action) {
    if (!(await action) || !this.#list.checkVisibility()) return;
    this.#pages.reset();
    this.#loadAnew();
  }
}
