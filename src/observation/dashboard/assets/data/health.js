// One answer to "does the pipeline keep up?", and the tone of each stage behind it.

/** @import { Fault, Stats, Subscriber } from './samples.js' */
import { count, counted, duration } from '../widgets/format.js';

/** @typedef {'ok' | 'warning' | 'critical' | 'unknown'} Tone */
/** @typedef {{tone: Tone, title: string, detail: string}} Verdict */

const SLOW_FEED_MS = 2_000;
// A busy relay is always a batch behind, so its backlog is judged by how long it takes to clear.
const SLOW_RELAY_SECONDS = 5;
const SMALL_BACKLOG = 1_000;

/** @type {Record<Fault['component'], string>} */
const FAULT_TITLES = {
  store: 'Store not taking writes',
  broker: 'Broker not taking events',
  backlog: 'Backlog full',
  memory: 'Senders refused',
  backup: 'Synchronous backup failing',
  task: 'Pipeline blocked',
};

/**
 * @param {Stats | null} stats
 * @param {Fault['component'][]} components
 */
export function isDown(stats, ...components) {
  return stats?.faults.some((fault) => components.includes(fault.component)) ?? false;
}

/**
 * @param {Stats | null} stats
 * @returns {Tone}
 */
export function feedTone(stats) {
  if (stats?.changeStreamLagMs == null) return 'unknown';
  return stats.changeStreamLagMs > SLOW_FEED_MS ? 'warning' : 'ok';
}

/**
 * @param {Stats | null} stats
 * @param {number | null} relayRate
 * @returns {Tone}
 */
export function relayTone(stats, relayRate) {
  if (stats?.outboxError) return 'critical';
  if (stats?.outboxLag == null) return 'unknown';
  const pace = relayRate ?? stats.processingRatePerSec ?? 0;
  return stats.outboxLag > Math.max(SMALL_BACKLOG, pace * SLOW_RELAY_SECONDS) ? 'warning' : 'ok';
}

/**
 * @param {Subscriber} subscriber
 * @returns {{tone: Tone, state: string}}
 */
export function subscriberState({ state, backlog }) {
  if (state === 'failing') return { tone: 'critical', state };
  if (state === 'orphaned') return { tone: 'warning', state };
  if (state === 'disabled') return { tone: 'unknown', state };
  if (state === null || backlog === null) return { tone: 'unknown', state: 'unknown' };
  if (backlog > SMALL_BACKLOG) return { tone: 'warning', state: 'behind' };
  return { tone: 'ok', state: 'healthy' };
}

/**
 * The verdict for the most severe known problem.
 * @param {Stats | null} stats
 * @param {number | null} relayRate
 * @returns {Verdict}
 */
export function verdict(stats, relayRate) {
  /** @type {(tone: Tone, title: string, detail: string) => Verdict} */
  const say = (tone, title, detail) => ({ tone, title, detail });
  if (!stats) return say('unknown', 'State unknown', 'No figures are arriving.');

  const { head, queueDepth, queueDepthStatus, outboxError, outboxLag } = stats;
  if (head === null) return say('critical', 'Store not answering', 'The log cannot be read.');
  if (queueDepth === null) {
    return say('critical', 'Broker not answering', 'The work queue cannot be read.');
  }
  const [fault] = stats.faults;
  if (fault) return say('critical', FAULT_TITLES[fault.component], fault.cause);
  const waiting = `The work queue holds ${counted(queueDepth, 'message')}.`;
  if (queueDepthStatus === 'critical') return say('critical', 'Falling behind', waiting);
  if (outboxError) return say('critical', 'Relay stalled', outboxError);
  if (queueDepthStatus === 'warning') return say('warning', 'Backlog building', waiting);

  if (stats.damagedEntries > 0) {
    return say('warning', 'Log damaged', `Entries that cannot be read: ${count(stats.damagedEntries)}.`);
  }

  for (const state of ['failing', 'behind']) {
    const names = Object.entries(stats.subscribers)
      .filter(([, subscriber]) => subscriberState(subscriber).state === state)
      .map(([name]) => name);
    const total = state === 'failing' ? stats.subscriberStates.failing : names.length;
    if (total > names.length) names.push(`and ${count(total - names.length)} more`);
    const title = `${counted(total, 'subscriber')} ${state}`;
    if (total > 0) return say('warning', title, names.join(', '));
  }
  if (stats.erasures?.heldUpBy) {
    return say('warning', 'Erasure held up', `Cause: ${stats.erasures.heldUpBy}.`);
  }
  if (relayTone(stats, relayRate) === 'warning') {
    return say('warning', 'Relay behind', `${count(outboxLag)} entries are not yet relayed.`);
  }
  if (feedTone(stats) === 'warning') {
    return say('warning', 'Feed behind', `It lags by ${duration(stats.changeStreamLagMs)}.`);
  }
  if (outboxLag === null)
    return say('unknown', 'State unknown', 'The relay’s place cannot be read.');
  if (stats.subscriberStates.unknown > 0) {
    const which = counted(stats.subscriberStates.unknown, 'subscriber');
    return say('unknown', 'State unknown', `The state of ${which} cannot be read.`);
  }
  return say('ok', 'Keeping up', 'No stage is falling behind.');
}
