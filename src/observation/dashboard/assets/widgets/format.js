// Formats numbers and times for display.

export const UNKNOWN = 'unknown';

const whole = new Intl.NumberFormat('en', { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat('en', { maximumFractionDigits: 1 });
const short = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 });
const day = new Intl.DateTimeFormat('en', { month: 'short', day: 'numeric' });

const dayAndTime = new Intl.DateTimeFormat('en', {
  dateStyle: 'medium',
  timeStyle: 'medium',
  hourCycle: 'h23',
});

/** @typedef {number | null | undefined} Figure */

/** @param {Figure} value */
export function count(value) {
  return value == null ? UNKNOWN : whole.format(value);
}

/** @param {Figure} value */
export function rate(value) {
  return value == null ? UNKNOWN : (value < 10 ? tenths : whole).format(value);
}

/** @param {Figure} value */
export function compact(value) {
  return value == null ? UNKNOWN : short.format(value);
}

/** @param {Figure} ms */
export function duration(ms) {
  if (ms == null) return UNKNOWN;
  if (ms < 1000) return `${whole.format(ms)} ms`;
  if (ms < 120_000) return `${rate(ms / 1000)} s`;
  if (ms < 7_200_000) return `${whole.format(ms / 60_000)} min`;
  if (ms < 86_400_000) return `${whole.format(ms / 3_600_000)} h`;
  return `${whole.format(ms / 86_400_000)} d`;
}

/**
 * @param {number} value
 * @param {string} one
 * @param {string} [many]
 */
export function counted(value, one, many = `${one}s`) {
  return `${count(value)} ${value === 1 ? one : many}`;
}

/**
 * Local time: to the millisecond today, and with the date on any other day.
 * @param {string} timestamp
 */
export function clock(timestamp) {
  const [date, now] = [new Date(timestamp), new Date()];
  if (Number.isNaN(date.getTime())) return timestamp;
  const time = date.toTimeString().slice(0, 8);
  if (date.toDateString() === now.toDateString()) {
    return `${time}.${String(date.getMilliseconds()).padStart(3, '0')}`;
  }
  const year = date.getFullYear() === now.getFullYear() ? '' : ` ${date.getFullYear()}`;
  return `${day.format(date)}${year} ${time.slice(0, 5)}`;
}

/**
 * Local date and time, to the second.
 * @param {number} ms Since 1970.
 */
export function moment(ms) {
  return dayAndTime.format(ms);
}

/** @param {unknown} error */
export function reason(error) {
  return error instanceof Error ? error.message : String(error);
}
