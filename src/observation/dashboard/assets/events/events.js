// The screen of events: the histogram, the list and the open entry.

/** @import { Address } from '../data/address.js' */
/** @import { Api } from '../data/api.js' */
/** @import { Filter } from '../data/filter.js' */
/** @import { Panel } from '../widgets/panel.js' */
/** @import { Status } from '../page/status.js' */
/** @import { Timeline } from './timeline.js' */
import { Detail } from './detail.js';
import { EmptyState } from './empty-state.js';
import { EventList } from './event-list.js';
import { Histogram } from './histogram.js';

export class EventsScreen {
  list;

  #parts;
  #detail;
  #histogram;
  /** @type {string | null} The filter that the histogram shows. */
  #counted = null;

  /**
   * @param {{api: Api, address: Address, filter: Filter, panel: Panel, status: Status,
   *   timeline: Timeline}} parts
   */
  constructor(parts) {
    const { api, filter, status, timeline } = (this.#parts = parts);
    const emptyState = new EmptyState(api);
    this.#detail = new Detail(parts);
    this.#histogram = new Histogram(api, filter);
    this.list = new EventList(timeline, this.#detail);
    this.list.ondraw = (isEmpty, hold) => {
      emptyState.show(isEmpty, filter);
      status.hold(hold);
    };
  }

  show() {
    const { address, filter } = this.#parts;
    if (this.#counted !== filter.query.toString()) this.#histogram.load();
    this.#counted = filter.query.toString();
    this.#detail.follow(address.item);
    this.list.draw();
  }

  hide() {
    this.#counted = null;
    this.#histogram.clear();
    this.#detail.follow(null);
    this.#parts.status.hold(null);
  }
}
