// Replaying and discarding dead letters, and telling what became of them.

/** @import { Api } from '../data/api.js' */
/** @import { Letter } from './letter-item.js' */
import { confirmed } from '../widgets/dialogs.js';
import { byId } from '../widgets/dom.js';
import { counted } from '../widgets/format.js';
import { Outcome, SHOWN_MS } from '../widgets/outcome.js';
import { Poll } from '../data/poll.js';

const WATCH_EVERY_MS = 1_000;
const FOR_GOOD = 'Throughline keeps no other copy, so this cannot be taken back.';

/**
 * Letters' ids rise with time. This is the cursor just past one.
 * @param {string} id
 */
export function justAfter(id) {
  return (BigInt(`0x${id.replaceAll('-', '')}`) + 1n).toString(16).padStart(32, '0');
}

/**
 * @param {Api} api
 * @param {Iterable<string[]>} selection
 * @param {AbortSignal} [signal]
 * @returns {Promise<number>}
 */
export async function countLetters(api, selection, signal) {
  const query = new URLSearchParams([...selection]);
  return (await api.json('GET', 'dead-letters/count', { query, signal })).count;
}

export class LetterActions {
  #api;
  #outcome = new Outcome(byId('letters-outcome'));
  /** @type {Poll<number> | null} */
  #watch = null;

  /** @param {Api} api */
  constructor(api) {
    this.#api = api;
  }

  /** Forgets the last outcome. */
  clear() {
    this.#watch?.stop();
    this.#outcome.clear();
  }

  /** @param {Letter} letter */
  replay({ id, queue }) {
    return this.#run(async () => {
      const newest = await this.#newestId();
      await this.#api.request('POST', `dead-letters/${id}/replay`);
      return this.#watchForReturns(`Sent 1 letter back to ${queue}.`, newest, queue);
    });
  }

  /** @param {Letter} letter */
  discard({ id, queue, reason }) {
    return this.#run(async () => {
      const detail = `1 letter of ${queue}, with the reason ${reason}, is deleted. ${FOR_GOOD}`;
      if (!(await confirmed({ title: 'Discard this letter?', detail, action: 'Discard' })))
        return '';
      await this.#api.request('DELETE', `dead-letters/${id}`);
      return 'Discarded 1 letter.';
    });
  }

  /** @param {URLSearchParams} choice */
  replayAll(choice) {
    return this.#run(async () => {
      const { query, which } = await this.#select(choice);
      const detail = `${which} will be sent back.`;
      if (!(await confirmed({ title: 'Replay all of these?', detail, action: 'Replay' })))
        return '';
      const newest = await this.#newestId();
      const answer = await this.#api.json('POST', 'dead-letters/replay', { query });
      const { replayed, withoutQueue, outsideFilter } = answer;
      const sent = `Sent ${counted(replayed, 'letter')} back`;
      const left = [
        withoutQueue && `${counted(withoutQueue, 'letter')} whose queue no longer exists`,
        outsideFilter && `${counted(outsideFilter, 'letter')} outside the subscriber’s filter`,
      ].filter(Boolean);
      const told =
        left.length > 0
          ? `${sent}, and left ${left.join(' and ')}.`
          : `${sent}${replayed === 0 ? ': none was left' : ''}.`;
      return replayed === 0 ? told : this.#watchForReturns(told, newest, query.get('queue'));
    });
  }

  /** @param {URLSearchParams} choice */
  discardAll(choice) {
    return this.#run(async () => {
      const { query, which } = await this.#select(choice);
      const detail = `${which} will be deleted. ${FOR_GOOD}`;
      if (!(await confirmed({ title: 'Discard all of these?', detail, action: 'Discard' })))
        return '';
      const { discarded } = await this.#api.json('DELETE', 'dead-letters', { query });
      return `Discarded ${counted(discarded, 'letter')}.`;
    });
  }

  /** @param {() => Promise<string>} action */
  #run(action) {
    return this.#outcome.run(() => {
      this.#watch?.stop();
      return action();
    });
  }

  /**
   * The letters that there are now, so that none is touched that comes while the user is asked.
   * @param {URLSearchParams} choice
   */
  async #select(choice) {
    const query = new URLSearchParams([...choice, ['before', justAfter(await this.#newestId())]]);
    const letters = counted(await countLetters(this.#api, query), 'letter');
    const conditions = Array.from(choice, ([name, value]) => `the ${name} ${value}`);
    return { query, which: `${letters} with ${conditions.join(' and ')}, on all pages,` };
  }

  /** @returns {Promise<string>} */
  async #newestId() {
    const query = new URLSearchParams({ limit: '1' });
    const [newest] = (await this.#api.json('GET', 'dead-letters', { query })).data;
    if (!newest) throw new Error('there are no dead letters any more');
    return newest.id;
  }

  /**
   * A letter that fails again comes back as a new one, a moment or some retries later.
   * @param {string} told
   * @param {string} after The newest letter before the replay.
   * @param {string | null} queue
   */
  #watchForReturns(told, after, queue) {
    const selection = Object.entries(queue === null ? { after } : { after, queue });
    const watch = new Poll({
      everyMs: WATCH_EVERY_MS,
      read: (signal) => countLetters(this.#api, selection, signal),
      draw: (count) => {
        if (count > 0)
          this.#outcome.say(
            `${told} ${counted(count, 'letter has', 'letters have')} been parked since.`,
            'warning',
          );
      },
      fail() {},
    });
    (this.#watch = watch).start();
    setTimeout(() => watch.stop(), SHOWN_MS);
    return told;
  }
}
