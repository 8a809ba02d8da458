// What this browser remembers. Where storage is blocked, it lasts until the page is loaded again.

const unsaved = new Map();

function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

export function setting(name) {
  const key = `blockhaul.${name}`;
  const stored = attempt(() => sessionStorage.getItem(key) ?? localStorage.getItem(key));
  return stored ?? unsaved.get(name) ?? null;
}

/** `null` forgets it. Unless `lasting`, it goes with the tab. */
export function remember(name, value, lasting = true) {
  const key = `blockhaul.${name}`;
  unsaved.delete(name);
  try {
    sessionStorage.removeItem(key);
    localStorage.removeItem(key);
    if (value !== null) (lasting ? localStorage : sessionStorage).setItem(key, value);
  } catch {
    unsaved.set(name, value);
  }
}
