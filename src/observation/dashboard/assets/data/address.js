// The page's address is `?PARAMETERS#SCREEN/ITEM`, so that every view has a link, and Back works.

/** No element has one of these as its id, or the browser would scroll to it. */
export const SCREENS = /** @type {const} */ ([
  'live',
  'latest',
  'subscribers',
  'alerts',
  'dead-letters',
  'keys',
]);

/** @typedef {typeof SCREENS[number]} ScreenName */

/** The state of a history entry that only has an item more than the one before it. */
const OPENED_ITEM = 'opened item';

/**
 * @param {ScreenName} screen
 * @param {string | null} [item]
 */
export function hashOf(screen, item = null) {
  return item === null ? `#${screen}` : `#${screen}/${encodeURIComponent(item)}`;
}

/** Emits `change` whenever it changes. */
export class Address extends EventTarget {
  #href = location.href;

  constructor() {
    super();
    for (const name of ['popstate', 'hashchange']) addEventListener(name, () => this.#adopt());
  }

  get screen() {
    const [name] = location.hash.slice(1).split('/');
    return SCREENS.find((screen) => screen === name) ?? 'live';
  }

  /** What the screen has open: an entry's seq, a subject or a subscriber's name. */
  get item() {
    const [, item] = location.hash.split('/');
    return item ? new URLSearchParams(`item=${item}`).get('item') : null;
  }

  get params() {
    return new URLSearchParams(location.search);
  }

  /**
   * Replaces the parameters of these names, and closes the item.
   * @param {readonly string[]} names
   * @param {URLSearchParams} params
   */
  setParams(names, params) {
    const others = [...this.params].filter(([name]) => !names.includes(name));
    const url = new URL(location.href);
    url.search = new URLSearchParams([...others, ...params]).toString();
    if (this.item !== null) url.hash = hashOf(this.screen);
    this.#go(history.state === OPENED_ITEM ? 'replaceState' : 'pushState', null, url);
  }

  /** @param {string} item */
  openItem(item) {
    const hash = hashOf(this.screen, item);
    if (this.item === null) this.#go('pushState', OPENED_ITEM, hash);
    else this.#go('replaceState', history.state, hash);
  }

  closeItem() {
    if (this.item === null) return;
    if (history.state !== OPENED_ITEM) return this.#go('pushState', null, hashOf(this.screen));
    this.#go('replaceState', null, hashOf(this.screen));
    history.back();
  }

  /**
   * @param {'pushState' | 'replaceState'} how
   * @param {string | null} state
   * @param {URL | string} url
   */
  #go(how, state, url) {
    history[how](state, '', url);
    this.#adopt();
  }

  #adopt() {
    if (location.href === this.#href) return;
    this.#href = location.href;
    this.dispatchEvent(new Event('change'));
  }
}
