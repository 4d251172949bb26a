// The choice of stream. Nothing of one log applies to another, so a change loads the page anew.

/** @import { Address } from '../data/address.js' */
/** @import { Api } from '../data/api.js' */
import { hashOf } from '../data/address.js';
import { el, find, setChildren } from '../widgets/dom.js';
import { Poll } from '../data/poll.js';

const MAIN = 'main';
const READ_EVERY_MS = 10_000;

/**
 * @param {Api} api
 * @param {Address} address
 */
export function offerStreams(api, address) {
  const choice = find('stream', HTMLSelectElement);
  const named = address.params.get('stream');
  /** @param {string} stream */
  const urlOf = (stream) => {
    const url = new URL(hashOf(address.screen), location.href);
    url.searchParams.set('stream', stream);
    return url;
  };
  choice.addEventListener('change', () => location.assign(urlOf(choice.value)));
  // Back may bring this page out of the browser's cache, with the choice that has led away from it.
  addEventListener('pageshow', () => (choice.value = named ?? MAIN));
  return new Poll({
    everyMs: READ_EVERY_MS,
    /** @returns {Promise<{data: {name: string, ready: boolean}[]}>} */
    read: (signal) => api.json('GET', 'streams', { signal }),
    draw({ data }) {
      const [first] = data;
      const isListed = data.some(({ name }) => name === (named ?? MAIN));
      // The key is for other streams only.
      if (named === null && first && !isListed) return location.replace(urlOf(first.name));
      setChildren(
        choice,
        data.map(({ name, ready }) =>
          el('option', { value: name }, ready ? name : `${name} (down)`),
        ),
      );
      choice.value = named ?? MAIN;
      choice.hidden = data.length === 1 && isListed && first?.name === MAIN;
    },
    fail() {},
  });
}
