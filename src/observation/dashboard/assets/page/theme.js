const THEME_ITEM = 'throughline.theme';

/**
 * The page follows the system's theme until the button chooses the other one.
 * @param {HTMLElement} toggle
 * @param {Storage} storage
 */
export function offerThemes(toggle, storage) {
  const { dataset } = document.documentElement;
  dataset.theme = storage.getItem(THEME_ITEM) ?? '';
  toggle.addEventListener('click', () => {
    const system = matchMedia('(prefers-color-scheme: dark)').matches ? 'dark' : 'light';
    const other = (dataset.theme || system) === 'dark' ? 'light' : 'dark';
    dataset.theme = other === system ? '' : other;
    storage.setItem(THEME_ITEM, dataset.theme);
  });
}
