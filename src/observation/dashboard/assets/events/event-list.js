// Draws the rows in view and no others, and decides when the list follows the feed.

/** @import { Detail } from './detail.js' */
/** @import { Row } from '../data/rows.js' */
/** @import { Timeline } from './timeline.js' */
import { KeyedChildren, byId, icon, setText } from '../widgets/dom.js';
import { eventRow } from '../widgets/event-row.js';
import { counted } from '../widgets/format.js';

/** Faster than this, nobody can read it. */
const LIVE_DRAW_EVERY_MS = 125;
const SPARE_ROWS = 6;
const READ_AHEAD_ROWS = 20;

/** @type {Record<string, number | undefined>} */
const STEPS = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: 10, PageUp: -10 };

export class EventList {
  /** @type {(isEmpty: boolean, hold: string | null) => void} */
  ondraw = () => {};

  #timeline;
  #detail;
  #scroller = byId('events');
  #canvas = byId('event-rows');
  #children = new KeyedChildren(this.#canvas);
  /** @type {Row[]} As last drawn. */
  #rows = [];
  /** @type {Row | undefined} */
  #selected;
  #drawnRowHeight = 0;
  #paused = false;
  #pressed = false;
  #drawDue = false;

  /**
   * @param {Timeline} timeline
   * @param {Detail} detail
   */
  constructor(timeline, detail) {
    this.#timeline = timeline;
    this.#detail = detail;
    timeline.onchange = () => this.#drawSoon();
    detail.onclose = () => {
      this.#scroller.focus({ preventScroll: true });
      if (!this.#scroller.matches(':focus-visible')) this.#selected = undefined;
      this.draw();
    };
    this.#listen();
  }

  #listen() {
    const scroller = this.#scroller;
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(scroller);
    scroller.addEventListener('scroll', () => this.draw(), { passive: true });
    for (const node of [scroller, byId('detail')]) {
      node.addEventListener('keydown', (event) => this.#onKey(event, node === scroller));
    }

    // A row must not move between the press and the click. A menu swallows the release.
    scroller.addEventListener('pointerdown', ({ button }) => {
      this.#pressed = button === 0;
      this.draw();
    });
    for (const name of ['pointerup', 'pointercancel', 'contextmenu', 'blur']) {
      addEventListener(name, () => {
        this.#pressed = false;
        this.#drawSoon();
      });
    }
    this.#canvas.addEventListener('click', ({ target }) => {
      const node = target instanceof Element ? target.closest('.row') : null;
      if (node) this.#select(Number(node.ariaPosInSet) - 1, true);
    });

    byId('pause').addEventListener('click', () => this.togglePause());
    byId('to-live').addEventListener('click', () => {
      this.toLive();
      scroller.focus();
    });
    byId('history-retry').addEventListener('click', () => this.#timeline.clearError());
  }

  togglePause() {
    if (this.#paused) return this.toLive();
    this.#setPaused(true);
    this.draw();
  }

  /** Clears everything that keeps the list from following the feed. */
  toLive() {
    this.#setPaused(false);
    this.#detail.close();
    this.toTop();
  }

  /** For other rows altogether. A pause goes on. */
  toTop() {
    this.#selected = undefined;
    this.#rows = [];
    this.#children.clear();
    this.#timeline.hold(false);
    this.#scroller.scrollTop = 0;
    this.draw();
  }

  /** @param {boolean} paused */
  #setPaused(paused) {
    this.#paused = paused;
    byId('pause').replaceChildren(icon(paused ? 'play' : 'pause'), paused ? 'Resume' : 'Pause');
  }

  /**
   * @param {KeyboardEvent} event
   * @param {boolean} isInList In an open entry, only the keys that go to the next one apply.
   */
  #onKey(event, isInList) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (!isInList && !(this.#detail.isOpen && Math.abs(STEPS[event.key] ?? 0) === 1)) return;
    const step = STEPS[event.key];
    const at = this.#selected ? this.#rows.indexOf(this.#selected) : -1;
    const top = Math.ceil(this.#scroller.scrollTop / this.#rowHeight());
    if (step) this.#select(at < 0 ? top : at + step, this.#detail.isOpen);
    else if (event.key === 'Enter') {
      this.#select(at < 0 ? top : at, true);
      this.#detail.focus();
    } else if (event.key === 'Home') this.toLive();
    else if (event.key === 'Escape' && !this.#detail.isOpen) {
      this.#selected = undefined;
      this.draw();
    } else return;
    event.preventDefault();
  }

  /**
   * @param {number} wanted
   * @param {boolean} open
   */
  #select(wanted, open) {
    const index = Math.max(0, Math.min(wanted, this.#rows.length - 1));
    const row = (this.#selected = this.#rows[index]);
    if (open && row && !row.gap) {
      const hadFocus = byId('detail').contains(document.activeElement);
      this.#detail.open(row);
      if (hadFocus) this.#detail.focus();
    }
    // Opening the entry may have changed the rows' height.
    this.draw();
    const [scroller, height] = [this.#scroller, this.#rowHeight()];
    const at = row ? this.#rows.indexOf(row) : 0;
    // One row more stays below it, since a button floats over the last.
    const lowest = (at + 2) * height - scroller.clientHeight;
    scroller.scrollTop = Math.min(at * height, Math.max(scroller.scrollTop, lowest));
    this.draw();
  }

  #rowHeight() {
    return parseFloat(getComputedStyle(this.#scroller).getPropertyValue('--row-height'));
  }

  #drawSoon() {
    if (this.#drawDue) return;
    this.#drawDue = true;
    const draw = () => {
      this.#drawDue = false;
      this.draw();
    };
    setTimeout(() => requestAnimationFrame(draw), LIVE_DRAW_EVERY_MS);
  }

  draw() {
    const [timeline, scroller] = [this.#timeline, this.#scroller];
    if (scroller.offsetParent === null) return;
    const height = this.#rowHeight();
    const scale = height / (this.#drawnRowHeight || height);
    let top = scroller.scrollTop * scale;
    this.#drawnRowHeight = height;
    const reading = top > 0 || this.#selected !== undefined || timeline.awayFromLive;
    timeline.hold(this.#paused || this.#pressed || reading);
    const { rows } = timeline.shown;

    // Rows come and go above the view as history is read; the row in view keeps its place.
    const was = Math.floor(top / height);
    const anchor = this.#rows[was];
    const now = reading && anchor ? rows.indexOf(anchor) : was;
    this.#canvas.style.height = `${rows.length * height}px`;
    if (now !== was || scale !== 1) {
      scroller.scrollTop = top = now < 0 ? 0 : top + (now - was) * height;
    }
    this.#rows = rows;
    if (this.#selected && !rows.includes(this.#selected)) this.#selected = undefined;

    const first = Math.max(0, Math.floor(top / height) - SPARE_ROWS);
    const end = Math.ceil((top + scroller.clientHeight) / height) + SPARE_ROWS;
    this.#drawRows(first, end, height);
    if (first === 0) timeline.extend('newer');
    if (end + READ_AHEAD_ROWS > rows.length) timeline.extend('older');
    this.#drawStatus(reading);
  }

  /**
   * @param {number} first
   * @param {number} end
   * @param {number} height
   */
  #drawRows(first, end, height) {
    const inView = this.#rows.slice(first, end);
    this.#scroller.removeAttribute('aria-activedescendant');
    for (const [offset, node] of this.#children.show(inView, eventRow).entries()) {
      const selected = inView[offset] === this.#selected;
      node.style.top = `${(first + offset) * height}px`;
      node.ariaPosInSet = String(first + offset + 1);
      node.ariaSetSize = '-1';
      node.ariaSelected = String(selected);
      if (selected) this.#scroller.setAttribute('aria-activedescendant', node.id);
    }
  }

  /** @param {boolean} reading */
  #drawStatus(reading) {
    const { unseen, error, started, loading, shown } = this.#timeline;
    const complete = started && shown.older === null;
    byId('to-live').hidden = !(reading || this.#paused);
    setText(byId('unseen'), unseen > 0 ? counted(unseen, 'new event') : 'Back to live');
    byId('history-retry').hidden = error === null;

    let status = this.#paused ? 'Paused' : reading ? 'Held while you read' : 'Newest first';
    if (error) status = `History could not be read: ${error}.`;
    else if (loading) status = 'Reading history…';
    else if (complete && shown.newer === null)
      status += ` · ${counted(shown.rows.filter((row) => !row.gap).length, 'event')}`;
    else if (started && !complete) status += ' · scroll for history';
    setText(byId('list-status'), status);
    const isEmpty = complete && unseen === 0 && shown.rows.every((row) => row.gap);
    this.ondraw(isEmpty, this.#paused ? 'Paused' : reading ? 'Held' : null);
  }
}
