// Turns successive stats frames into rates.

/** @import { Figure } from '../widgets/format.js' */

/**
 * @typedef {object} Subscriber
 * @property {'healthy' | 'failing' | 'disabled' | 'orphaned' | null} state
 * @property {number | null} backlog
 * @property {string | null} lastError
 * @property {string | null} lastErrorAt
 * @property {boolean | null} failing
 *
 * @typedef {'store' | 'broker' | 'backlog' | 'memory' | 'backup' | 'task'} Component
 * @typedef {{component: Component, cause: string}} Fault
 *
 * @typedef {object} Stats
 * @property {Fault[]} faults
 * @property {number} damagedEntries
 * @property {number | null} head
 * @property {number | null} failedCount
 * @property {number | null} queueDepth
 * @property {'ok' | 'warning' | 'critical' | null} queueDepthStatus
 * @property {number | null} [acceptedRatePerSec]
 * @property {number | null} processingRatePerSec
 * @property {number | null} changeStreamLagMs
 * @property {Record<string, number> | null} eventTypeDistribution
 * @property {Record<string, number> | null} classificationDistribution
 * @property {number | null} outboxLag
 * @property {string | null} outboxError
 * @property {Record<string, Subscriber>} subscribers The frame lists only some.
 * @property {Record<NonNullable<Subscriber['state']> | 'unknown', number>} subscriberStates
 * @property {{running: number, heldUpBy: string | null} | null} erasures
 * @property {number} feedClients
 *
 * @typedef {'normal' | 'warning' | 'critical' | 'relayed' | 'feedLag' | 'outboxLag'} Measure
 * @typedef {{at: number} & Partial<Record<Measure, Figure>>} Sample
 */

const KEPT_MS = 300_000;
/** Delayed frames arrive together, and a rate over so short a time would be a spike. */
const SHORTEST_INTERVAL_MS = 500;
/** The server averages its own rates over about the same period. */
const SAMPLES_PER_MEAN = 3;

/** @param {Stats} stats */
function relayed({ head, outboxLag }) {
  return head === null || outboxLag === null ? null : head - outboxLag;
}

/** @param {string} name */
function classified(name) {
  return (/** @type {Stats} */ { classificationDistribution: totals }) =>
    totals && (totals[name] ?? 0);
}

export class Samples {
  /** @type {Sample[]} Oldest first. */
  all = [];
  /** @type {{at: number, stats: Stats} | null} */
  #previous = null;

  /**
   * @param {Stats | null} stats Null marks a break, across which no rate is known.
   * @param {number} at Milliseconds on a monotonic clock.
   */
  add(stats, at) {
    const previous = this.#previous;
    if (stats && previous && at - previous.at < SHORTEST_INTERVAL_MS) return;
    this.#previous = stats && { at, stats };

    /** @param {(stats: Stats) => number | null} total */
    const rate = (total) => {
      if (!stats || !previous) return null;
      const [was, now] = [total(previous.stats), total(stats)];
      if (was === null || now === null || now < was) return null;
      return ((now - was) * 1000) / (at - previous.at);
    };
    this.all = this.all.filter((sample) => sample.at > at - KEPT_MS);
    this.all.push({
      at,
      normal: rate(classified('normal')),
      warning: rate(classified('warning')),
      critical: rate(classified('critical')),
      relayed: rate(relayed),
      feedLag: stats?.changeStreamLagMs,
      outboxLag: stats?.outboxLag,
    });
  }

  get relayRate() {
    if (this.all.at(-1)?.relayed == null) return null;
    const rates = this.all.slice(-SAMPLES_PER_MEAN).flatMap((sample) => sample.relayed ?? []);
    return rates.reduce((sum, rate) => sum + rate) / rates.length;
  }
}
