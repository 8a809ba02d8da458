// Describing elements, and bringing the page in line with a description.
// Strings only ever become text nodes or attribute values. Elements are changed in place, so that
// a refresh keeps the focus, the selection, the scroll position and whatever is being typed.

const SVG = "http://www.w3.org/2000/svg";
// What a field starts with, and the user then changes.
const INITIAL = new Set(["defaultValue", "defaultChecked", "defaultSelected"]);
const described = new WeakMap();

/** `h("a.quiet", { href }, "text")`. `key` says which child is which when a list changes. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const names = [...classes, props?.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: names || null }, children };
}

export function render(parent, ...children) {
  const old = new Map([...parent.childNodes].map((node) => [described.get(node)?.key, node]));
  const wanted = keyed(children).map(([key, child]) => {
    const node = old.get(key) ?? create(parent, child);
    old.delete(key);
    return { key, child, node };
  });
  old.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const { key, child, node } of wanted) {
    // An element that is moved loses the focus, so the others are moved around it.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
    update(node, child, key);
  }
}

/** A child with no key goes by its place, which does not shift when one before it is left out. */
function keyed(children, place = "") {
  return children.flatMap((child, index) => {
    if (Array.isArray(child)) return keyed(child, `${place}${index}.`);
    if (child == null || child === false || child === "") return [];
    const own = child.props?.key;
    return [[`${child.tag} ${place}${own == null ? index : `=${own}`}`, child]];
  });
}

function create(parent, child) {
  if (!child.tag) return document.createTextNode("");
  const isDrawing = child.tag === "svg" || parent.namespaceURI === SVG;
  return isDrawing ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(node, child, key) {
  const before = described.get(node)?.props ?? {};
  described.set(node, { key, props: child.props });
  if (!child.tag) {
    if (node.data !== String(child)) node.data = child;
    return;
  }
  // Children come first, since a select takes only the value of an option. Those of an element with
  // `data-own-children` are drawn once here, and after that by their owner.
  if (!node.hasAttribute("data-own-children")) render(node, ...child.children);
  for (const name of Object.keys({ ...before, ...child.props })) {
    if (name !== "key") assign(node, name, child.props[name], before[name]);
  }
}

function assign(element, name, value, before) {
  if (value === before) return;
  if (name === "value" && element.matches("input, select")) {
    // The address follows the typing after a pause, and must not undo what was typed since.
    const isAhead = element === document.activeElement && element.dataset.sent === value;
    if (!isAhead) element.value = value;
    delete element.dataset.sent;
  } else if (name.startsWith("on") || INITIAL.has(name)) {
    element[name] = value ?? null;
  } else if (name === "style") {
    // The policy forbids the attribute, and allows this.
    for (const [property, text] of Object.entries(value)) element.style.setProperty(property, text);
  } else if (value == null || (value === false && !name.startsWith("aria-"))) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
  }
}
