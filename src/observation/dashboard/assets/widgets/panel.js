/** @import { Address } from '../data/address.js' */
import { byId } from './dom.js';

/** The width at which layout.css has it cover the page. */
const COVERS_PAGE = matchMedia('(width < 1000px)');
/** A tap this soon after it has covered the page is the second of a double tap. */
const DOUBLE_TAP_MS = 400;

/** The panel for a screen's open item. Where there is room it lies beside the list. */
export class Panel {
  #node = byId('detail');
  #openedAt = 0;
  /** @type {Element | null} */
  #opener = null;

  /** @param {Address} address */
  constructor(address) {
    byId('detail-close').addEventListener('click', () => address.closeItem());
    COVERS_PAGE.addEventListener('change', () => this.#confineFocus());
    /** @param {MouseEvent} event */
    const dropSecondTap = (event) => {
      const isSoon = event.timeStamp - this.#openedAt < DOUBLE_TAP_MS;
      if (COVERS_PAGE.matches && event.detail > 0 && isSoon) event.stopPropagation();
    };
    this.#node.addEventListener('click', dropSecondTap, { capture: true });
  }

  /**
   * @param {HTMLElement[]} title
   * @param {HTMLElement[]} body
   */
  show(title, body) {
    byId('detail-title').replaceChildren(...title);
    byId('detail-body').replaceChildren(...body);
    if (this.#node.hidden)
      [this.#openedAt, this.#opener] = [performance.now(), document.activeElement];
    this.#node.hidden = false;
    this.#node.scrollTop = 0;
    this.#confineFocus();
  }

  focus() {
    this.#node.focus();
  }

  hide() {
    if (this.#node.hidden) return;
    const hadFocus = this.#node.contains(document.activeElement);
    this.#node.hidden = true;
    byId('detail-title').replaceChildren();
    byId('detail-body').replaceChildren();
    this.#confineFocus();
    if (hadFocus && this.#opener instanceof HTMLElement)
      this.#opener.focus({ preventScroll: true });
  }

  #confineFocus() {
    const covers = COVERS_PAGE.matches && !this.#node.hidden;
    for (const other of document.querySelectorAll('.top, .notice, main > :not(#detail)')) {
      other.toggleAttribute('inert', covers);
    }
    if (covers && !this.#node.contains(document.activeElement)) this.focus();
  }
}
