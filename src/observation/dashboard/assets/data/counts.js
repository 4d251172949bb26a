// Asks for counts over time, in steps that suit the time that the filter's events cover.

/** @import { Api } from './api.js' */

/**
 * @typedef {{time: string, key: string | null, count: number, min?: number | null, max?: number | null}} Count
 * @typedef {{from: number, to: number}} Span Milliseconds since 1970; `to` is just past its end.
 * @typedef {Span & {step: number, rows: (Count & {at: number})[]}} Series
 */

const [SECOND, MINUTE, HOUR, DAY] = [1_000, 60_000, 3_600_000, 86_400_000];
const STEPS = [
  ...[1, 10, 100],
  ...[1, 5, 15].flatMap((some) => [some * SECOND, some * MINUTE]),
  ...[1, 3, 12].map((hours) => hours * HOUR),
  ...[1, 7, 30, 366].map((days) => days * DAY),
].sort((a, b) => a - b);
const MAX_STEPS_SHOWN = 120;
/** Half of the rows that the server allows. */
const MAX_STEPS_PROBED = 5_000;

/**
 * @param {Api} api
 * @param {URLSearchParams} filter
 * @param {Record<string, string>} params
 * @param {AbortSignal} [signal]
 * @returns {Promise<Count[]>}
 */
export async function counts(api, filter, params, signal) {
  const query = new URLSearchParams([...filter, ...Object.entries(params)]);
  return (await api.json('GET', 'counts', { query, signal })).data;
}

/**
 * It leaves out the conditions that need the entries themselves, so that the index answers.
 * @param {Api} api
 * @param {URLSearchParams} filter
 * @param {AbortSignal} signal
 */
async function coveredSpan(api, filter, signal) {
  const indexed = new URLSearchParams(
    [...filter].filter(([name]) => name !== 'q' && name !== 'where'),
  );
  let span = { from: 0, to: 0 };
  for (const step of [DAY, MINUTE, SECOND]) {
    if (span.to - span.from > step * MAX_STEPS_PROBED) break;
    const rows = await counts(api, indexed, { step: `${step}ms` }, signal);
    const [first, last] = [rows[0], rows.at(-1)];
    if (!first || !last) return null;
    span = { from: Date.parse(first.time), to: Date.parse(last.time) + step };
  }
  return { from: Math.min(span.from, span.to - MINUTE), to: span.to };
}

/**
 * @param {Api} api
 * @param {URLSearchParams} filter
 * @param {Record<string, string>} params
 * @param {AbortSignal} signal
 * @returns {Promise<Series | null>} Null if nothing matches.
 */
export async function countsOverTime(api, filter, params, signal) {
  const [since, until] = [
    Date.parse(filter.get('since') ?? ''),
    Date.parse(filter.get('until') ?? ''),
  ];
  const covered =
    since < until ? { from: since, to: until } : await coveredSpan(api, filter, signal);
  if (!covered) return null;
  const [from, to] = [
    Number.isNaN(since) ? covered.from : since,
    Number.isNaN(until) ? covered.to : until,
  ];
  const step = STEPS.find((step) => to - from <= step * MAX_STEPS_SHOWN) ?? 366 * DAY;
  const found = await counts(api, filter, { ...params, step: `${step}ms` }, signal);
  const rows = found.map((row) => ({ ...row, at: Date.parse(row.time) }));
  const [first, last] = [rows[0], rows.at(-1)];
  if (!first || !last) return null;
  // Events may have come since the span was found.
  return {
    from: Math.min(Math.floor(from / step) * step, first.at),
    to: Math.max(Math.ceil(to / step) * step, last.at + step),
    step,
    rows,
  };
}
