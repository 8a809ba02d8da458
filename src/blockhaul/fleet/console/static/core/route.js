// All that a page shows is said by the address after its #, so that any view can be shared.

export function currentRoute() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [section, id] = path.split("/").map(decoded);
  return { section, id: id || null, query: Object.fromEntries(new URLSearchParams(query)) };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // a link that was cut short
  }
}

export function queryString(query) {
  const pairs = Object.entries(query ?? {}).flatMap(([name, value]) =>
    [value]
      .flat()
      .filter((each) => each != null && each !== "")
      .map((each) => [name, each]),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

export function href(section, id, query) {
  return `#/${section}${id == null ? "" : `/${encodeURIComponent(id)}`}${queryString(query)}`;
}

/** This page with other filters, from its first row. */
export function refiltered(changes) {
  const { section, id, query } = currentRoute();
  return href(section, id, { ...query, after: null, ...changes });
}

export function go(address) {
  location.hash = address;
}

/** As `go`, but Back skips it: for each letter of a search. */
export function replace(address) {
  location.replace(address);
}
