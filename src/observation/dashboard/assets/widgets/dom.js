// Every string reaches the page as a text node, so nothing in an event can become markup.

/** @typedef {Record<string, string | number>} Attributes */
/** @typedef {Node | string} Child */

/** They would reverse the text after them, and so could disguise it. */
const DIRECTION_CONTROLS = /[\u202a-\u202e\u2066-\u2069]/g;

/**
 * Writes them as JSON would, so that JSON which is shown or copied keeps its value.
 * @param {string} text
 */
function readable(text) {
  return text.replace(DIRECTION_CONTROLS, (control) => `\\u${control.charCodeAt(0).toString(16)}`);
}

/**
 * @template {Element} T
 * @param {T} node
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    node.setAttribute(name, name === 'title' ? readable(String(value)) : String(value));
  }
  node.append(...children.map((child) => (typeof child === 'string' ? readable(child) : child)));
  return node;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 */
export function el(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
}

/** @param {string} name A symbol of the page's sprite. */
export function icon(name) {
  return svg('svg', { class: 'icon', 'aria-hidden': 'true' }, svg('use', { href: `#i-${name}` }));
}

/**
 * @param {string} tone
 * @param {string} text
 */
export function badge(tone, text) {
  return el('span', { class: 'badge', 'data-tone': tone }, text);
}

/** @param {string} text */
export function muted(text) {
  return el('span', { class: 'muted' }, text);
}

/** @param {[name: string, values: Child[]][]} facts Those without a value are left out. */
export function factList(facts) {
  const pairs = facts
    .filter(([, values]) => values.length > 0)
    .flatMap(([name, values]) => [el('dt', {}, name), el('dd', {}, ...values)]);
  return el('dl', { class: 'facts' }, ...pairs);
}

/**
 * The second click of a double click does nothing: the first may have put this button in its way.
 * @param {HTMLElement} node
 * @param {() => void} action
 */
export function onClick(node, action) {
  node.addEventListener('click', ({ detail }) => {
    if (detail <= 1) action();
  });
}

/**
 * @param {Attributes} attributes
 * @param {() => void} action
 * @param {Child[]} children
 */
export function button(attributes, action, ...children) {
  const node = el('button', { type: 'button', ...attributes }, ...children);
  onClick(node, action);
  return node;
}

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 */
export function find(id, kind) {
  const node = document.getElementById(id);
  if (node instanceof kind) return node;
  throw new Error(`the page has no ${kind.name} #${id}`);
}

/** @param {string} id */
export function byId(id) {
  return find(id, HTMLElement);
}

/**
 * Equal text is left alone, so a selection survives and a live region does not repeat itself.
 * @param {Node} node
 * @param {string} text
 */
export function setText(node, text) {
  const shown = readable(text);
  if (node.textContent !== shown) node.textContent = shown;
}

/**
 * The same for children: one that has not changed keeps its node, with its focus and its handlers.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function setChildren(parent, children) {
  for (const extra of [...parent.children].slice(children.length)) extra.remove();
  for (const [index, child] of children.entries()) {
    const shown = parent.children[index];
    if (!shown) parent.append(child);
    else if (!shown.isEqualNode(child)) shown.replaceWith(child);
  }
}

/** Children that keep their node, and with it their focus, for as long as their key is listed. */
export class KeyedChildren {
  /** @type {Map<unknown, HTMLElement>} */
  #nodes = new Map();
  #parent;

  /** @param {Element} parent */
  constructor(parent) {
    this.#parent = parent;
  }

  /**
   * @template K
   * @param {K[]} keys
   * @param {(key: K) => HTMLElement} make
   * @returns {HTMLElement[]} A node for each key.
   */
  show(keys, make) {
    const nodes = new Map(keys.map((key) => [key, this.#nodes.get(key) ?? make(key)]));
    for (const [key, node] of this.#nodes) if (!nodes.has(/** @type {K} */ (key))) node.remove();
    let next = this.#parent.firstElementChild;
    for (const node of nodes.values()) {
      if (node === next) next = node.nextElementSibling;
      else this.#parent.insertBefore(node, next);
    }
    this.#nodes = nodes;
    return [...nodes.values()];
  }

  clear() {
    this.#parent.replaceChildren();
    this.#nodes.clear();
  }
}

/**
 * The clipboard needs a secure context; elsewhere the text is selected, ready to be copied.
 * @param {Element} source
 */
export function copyButton(source) {
  const label = el('span', { 'aria-live': 'polite' }, 'Copy');
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(source.textContent ?? '');
      label.textContent = 'Copied';
    } catch {
      getSelection()?.selectAllChildren(source);
      label.textContent = 'Selected';
    }
    setTimeout(() => (label.textContent = 'Copy'), 1500);
  };
  return button({ class: 'button quiet small' }, copy, icon('copy'), label);
}
