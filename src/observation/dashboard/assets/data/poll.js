/** A costly question is asked less often, so that it takes at most this share of the time. */
const BUSY_SHARE = 0.1;
const MAX_PAUSE_MS = 60_000;

/**
 * Reads something again and again while the tab is in view. An answer that comes after a stop or a
 * new start is dropped.
 * @template T
 */
export class Poll {
  #steps;
  #running = new AbortController();

  /**
   * @param {{everyMs: number, read: (signal: AbortSignal) => Promise<T>, draw: (value: T) => void,
   *   fail: (error: unknown) => void}} steps
   */
  constructor(steps) {
    this.#steps = steps;
  }

  start() {
    this.stop();
    this.#running = new AbortController();
    this.#run(this.#running.signal);
  }

  stop() {
    this.#running.abort();
  }

  /** @param {AbortSignal} signal */
  async #run(signal) {
    const { everyMs, read, draw, fail } = this.#steps;
    while (!signal.aborted) {
      const started = performance.now();
      await read(signal).then(
        (value) => signal.aborted || draw(value),
        (error) => signal.aborted || fail(error),
      );
      const pause = Math.min((performance.now() - started) / BUSY_SHARE, MAX_PAUSE_MS);
      await new Promise((resolve) => setTimeout(resolve, Math.max(everyMs, pause)));
      if (!document.hidden) continue;
      await new Promise((resolve) =>
        document.addEventListener('visibilitychange', resolve, { once: true }),
      );
    }
  }
}
