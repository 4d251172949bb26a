// The diagram of the stages, and the verdict above it.

/** @import { Figure } from '../widgets/format.js' */
/** @import { Verdict } from '../data/health.js' */
/** @import { Stats } from '../data/samples.js' */
import { byId, setText } from '../widgets/dom.js';
import { UNKNOWN, count, duration, rate } from '../widgets/format.js';
import { feedTone, isDown, relayTone, verdict } from '../data/health.js';

/**
 * @param {string} id
 * @param {string} text
 */
function figure(id, text) {
  const node = byId(id);
  setText(node, text);
  node.classList.toggle('unknown', text === UNKNOWN);
}

/**
 * @param {string} id
 * @param {string} tone
 * @param {Figure} flow The rate on the link that leads to the stage.
 */
function stage(id, tone, flow) {
  const node = byId(id);
  node.dataset.tone = tone;
  node.classList.toggle('flowing', Boolean(flow));
}

/**
 * @param {Stats | null} stats
 * @param {number | null} relayRate
 * @returns {Verdict}
 */
export function drawPipeline(stats, relayRate) {
  const [accepted, stored] = [stats?.acceptedRatePerSec, stats?.processingRatePerSec];
  figure('accepted-rate', rate(accepted));
  figure('queue-depth', count(stats?.queueDepth));
  setText(byId('queue-unit'), stats?.queueDepth === 1 ? 'message' : 'messages');
  figure('processing-rate', rate(stored));
  figure('failed-count', count(stats?.failedCount));
  figure('log-head', count(stats?.head));
  figure('storage-rate', rate(stored));
  figure('feed-lag', duration(stats?.changeStreamLagMs));
  figure('feed-clients', count(stats?.feedClients));
  figure('relay-rate', rate(relayRate));
  figure('outbox-lag', count(stats?.outboxLag));
  byId('failed-count').classList.toggle('attention', Boolean(stats?.failedCount));

  // In a frame, null means that the server could not read the figure.
  const [hasNoBroker, hasNoStore] = [stats?.queueDepth === null, stats?.head === null];
  const unlessFailed = (/** @type {boolean} */ hasFailed, tone = 'ok') =>
    hasFailed ? 'critical' : stats ? tone : 'unknown';
  const queue = stats?.queueDepthStatus ?? 'unknown';
  const isRefusing = hasNoBroker || isDown(stats, 'broker', 'backlog', 'memory');
  const isStoreDown = hasNoStore || isDown(stats, 'store');
  stage('ingestion', unlessFailed(isRefusing), null);
  stage('queue', unlessFailed(hasNoBroker || isDown(stats, 'broker'), queue), accepted ?? stored);
  stage(
    'processing',
    unlessFailed(hasNoBroker || hasNoStore || isDown(stats, 'task'), queue),
    stored,
  );
  stage('storage', unlessFailed(isStoreDown), stored);
  stage('observation', unlessFailed(hasNoStore, feedTone(stats)), stored);
  stage('relay', unlessFailed(hasNoBroker || hasNoStore, relayTone(stats, relayRate)), relayRate);

  const { tone, title, detail } = verdict(stats, relayRate);
  byId('verdict').dataset.tone = tone;
  setText(byId('verdict-title'), title);
  setText(byId('verdict-detail'), detail);
  return { tone, title, detail };
}
