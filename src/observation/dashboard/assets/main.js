// The composition root: the only module that knows all the others.

/** @import { Stats } from './samples.js' */
import { Api } from './api.js';
import { DeadLetters } from './dead-letters.js';
import { Detail } from './detail.js';
import { KeyPrompt } from './dialogs.js';
import { byId } from './dom.js';
import { EmptyState } from './empty-state.js';
import { EventList } from './event-list.js';
import { Feed } from './feed.js';
import { FilterBar } from './filter-bar.js';
import { Filter } from './filter.js';
import { Overview } from './overview.js';
import { Status } from './status.js';
import { offerThemes } from './theme.js';
import { Timeline } from './timeline.js';

const api = new Api(sessionStorage);
const filter = new Filter();
const timeline = new Timeline(api);
const detail = new Detail(filter);
const list = new EventList(timeline, detail);
const filterBar = new FilterBar(filter, () => timeline.shown.rows);
const emptyState = new EmptyState(api);
const overview = new Overview(filter);
const deadLetters = new DeadLetters(api);
const status = new Status();
const keyPrompt = new KeyPrompt(api, () => {
  follow();
  showView();
});

const feed = new Feed(api, {
  state(state, why) {
    status.connection(state, why);
    if (state === 'live') timeline.clearError();
    else if (state !== 'connecting') showStats(null);
    if (state === 'locked') keyPrompt.open(why);
  },
  start: (log, head) => timeline.start(log, head),
  row: (row) => timeline.add(row),
  gap(gap, log) {
    timeline.addGap(gap, log);
    status.gap(gap);
  },
  stats: showStats,
});

/** @param {Stats | null} stats */
function showStats(stats) {
  overview.update(stats);
  deadLetters.update(stats);
}

function follow() {
  timeline.reset(filter.query);
  list.toLive();
  feed.follow(filter.query);
}

function showView() {
  const letters = location.hash === '#dead-letters';
  byId('events-view').hidden = letters;
  byId('letters-view').hidden = !letters;
  byId('events-tab').ariaCurrent = letters ? null : 'page';
  byId('letters-tab').ariaCurrent = letters ? 'page' : null;
  if (!letters) return list.draw();
  detail.close();
  deadLetters.load();
}

/** @param {KeyboardEvent} event */
function onShortcut(event) {
  const typing = event.target instanceof Element && event.target.closest('input, select, dialog');
  if (typing || event.ctrlKey || event.metaKey || event.altKey || byId('events-view').hidden)
    return;
  if (event.key === '/') filterBar.focus();
  else if (event.key === 'p') list.togglePause();
  else if (event.key === 'Escape') detail.close();
  else return;
  event.preventDefault();
}

list.ondraw = (empty) => emptyState.show(empty, filter.conditions.length > 0);
filter.addEventListener('change', follow);
addEventListener('hashchange', showView);
addEventListener('keydown', onShortcut);
byId('letters-key').addEventListener('click', () => keyPrompt.open());
offerThemes(byId('theme'), localStorage);
showView();
follow();
