/** The place in a listing that is read a page at a time, and the two buttons that move it. */
export class Pages {
  /** @type {string[]} The cursors of the pages that led here. */
  #trail = [];
  /** @type {string | null} */
  #next = null;
  #back;
  #forward;

  /**
   * @param {HTMLButtonElement} back
   * @param {HTMLButtonElement} forward
   * @param {() => void} onturn
   */
  constructor(back, forward, onturn) {
    this.#back = back;
    this.#forward = forward;
    /** @param {string[]} trail */
    const turnTo = (trail) => {
      [this.#trail, this.#next] = [trail, null];
      onturn();
    };
    back.addEventListener('click', () => turnTo(this.#trail.slice(0, -1)));
    forward.addEventListener('click', () => {
      if (this.#next !== null) turnTo([...this.#trail, this.#next]);
    });
    this.reset();
  }

  /** Undefined on the first page. */
  get cursor() {
    return this.#trail.at(-1);
  }

  /** @param {string | null} next The cursor of the page after the one that was just read. */
  show(next) {
    this.#next = next;
    this.#back.disabled = this.#trail.length === 0;
    this.#forward.disabled = next === null;
  }

  reset() {
    this.#trail = [];
    this.show(null);
  }
}
