// The composition root: the only module that knows all the others.

/** @import { ScreenName } from './data/address.js' */
/** @import { Stats } from './data/samples.js' */
import { Address, SCREENS } from './data/address.js';
import { AlertsScreen } from './alerts/alerts.js';
import { Api } from './data/api.js';
import { DeadLetters } from './dead-letters/dead-letters.js';
import { closeDialogs } from './widgets/dialogs.js';
import { byId } from './widgets/dom.js';
import { EventsScreen } from './events/events.js';
import { Feed } from './data/feed.js';
import { FilterBar } from './page/filter-bar.js';
import { Filter } from './data/filter.js';
import { KeyPrompt } from './page/key-prompt.js';
import { KeysScreen } from './keys/keys.js';
import { LatestScreen } from './latest/latest.js';
import { Overview } from './overview/overview.js';
import { Panel } from './widgets/panel.js';
import { Status } from './page/status.js';
import { offerStreams } from './page/streams.js';
import { SubscribersScreen } from './subscribers/subscribers.js';
import { offerThemes } from './page/theme.js';
import { Timeline } from './events/timeline.js';

const address = new Address();
const api = new Api(sessionStorage, address.params.get('stream'));
const filter = new Filter(address);
const panel = new Panel(address);
const status = new Status();
const timeline = new Timeline(api);
const filterBar = new FilterBar(filter, () => timeline.shown.rows);
const overview = new Overview(filter);
const streams = offerStreams(api, address);
const keyPrompt = new KeyPrompt(api, start);

const parts = { api, address, filter, panel, status, timeline };
/** `show` is called again at each change of address. `hide` forgets what was read. */
const screens = {
  live: new EventsScreen(parts),
  latest: new LatestScreen(parts),
  subscribers: new SubscribersScreen(parts),
  alerts: new AlertsScreen(parts),
  'dead-letters': new DeadLetters(parts),
  keys: new KeysScreen(parts),
};
/** @type {ScreenName | null} */
let shown = null;
let isLocked = false;

const feed = new Feed(api, {
  state(state, why = '') {
    status.connection(state, why);
    if (state === 'live') timeline.clearError();
    else if (state !== 'connecting') showStats(null);
    if (state === 'locked' && !isLocked) lock(why);
    else if (state === 'live' && isLocked) unlock();
  },
  start: (log, head) => timeline.start(log, head),
  access(isRestricted) {
    document.body.classList.toggle('restricted', isRestricted);
    if (isRestricted) status.verdict(null);
  },
  row: (row, log) => timeline.add(row, log),
  gap(gap, log) {
    timeline.addGap(gap, log);
    status.gap(gap);
  },
  stats: showStats,
});

/** @param {Stats | null} stats */
function showStats(stats) {
  status.verdict(overview.update(stats));
  screens['dead-letters'].update(stats);
}

function clearEvents() {
  timeline.reset(filter.query);
  screens.live.list.toTop();
}

function follow() {
  clearEvents();
  feed.follow(filter.query);
}

function hideScreen() {
  if (shown) screens[shown].hide();
  shown = null;
  panel.hide();
}

function showScreen() {
  const { screen } = address;
  for (const name of SCREENS) {
    byId(`${name}-view`).hidden = name !== screen;
    document
      .querySelector(`.tabs [href="#${name}"]`)
      ?.setAttribute('aria-current', name === screen ? 'page' : 'false');
  }
  byId('filter-bar').hidden = screen !== 'live' && screen !== 'latest';
  byId('pause').hidden = screen !== 'live';
  if (screen !== shown) hideScreen();
  if (!isLocked) screens[(shown = screen)].show();
}

/**
 * Nothing that a refused key has read stays on the page.
 * @param {string} why
 */
function lock(why) {
  isLocked = true;
  closeDialogs();
  hideScreen();
  clearEvents();
  filterBar.forgetSuggestions();
  keyPrompt.demand(why);
}

function unlock() {
  isLocked = false;
  keyPrompt.withdraw();
  streams.start();
  showScreen();
}

/** With the key that the page has now. */
function start() {
  hideScreen();
  showStats(null);
  follow();
  unlock();
}

/** @param {KeyboardEvent} event */
function onShortcut(event) {
  const isTyping = event
    .composedPath()
    .some((node) => node instanceof Element && node.matches('input, select, dialog'));
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === '/' && !byId('filter-bar').hidden) filterBar.focus();
  else if (event.key === 'p' && shown === 'live') screens.live.list.togglePause();
  else if (event.key === 'Escape' && address.item !== null) address.closeItem();
  else return;
  event.preventDefault();
}

filter.addEventListener('change', follow);
address.addEventListener('change', showScreen);
addEventListener('keydown', onShortcut);
byId('letters-key').addEventListener('click', () => keyPrompt.open());
offerThemes(byId('theme'), localStorage);
start();
