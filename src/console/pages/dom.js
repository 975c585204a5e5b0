// Describes elements, and brings the document in line with a description. Only what differs is
// touched, which keeps focus, selections and scrolling. Strings only ever become text nodes.

/** @import { Child, Tag } from "./types.js" */

const SVG = new Set(["svg", "path", "line"]);
/** Set as properties, since their attributes only give a first value. */
const LIVE = new Set(["value", "checked"]);

/** @type {WeakMap<Node, Tag>} */
const drawn = new WeakMap();

/**
 * @param {string} selector A tag's name and its classes, such as `p.muted`.
 * @param {Tag["props"]} [props] Attributes, handlers such as `onclick`, and a `key` that tells it
 *   from its siblings.
 * @param {Child[]} children
 * @returns {Tag}
 */
export function h(selector, props = {}, ...children) {
  const [name = "", ...classes] = selector.split(".");
  return { name, classes: classes.join(" "), props, children: flatten(children) };
}

/** @param {Child} child @returns {(Tag | string)[]} */
function flatten(child) {
  if (Array.isArray(child)) return child.flatMap(flatten);
  if (typeof child === "number") return [String(child)];
  return child ? [child] : [];
}

/** @param {Element} parent @param {Child} content */
export function render(parent, content) {
  const old = Map.groupBy(parent.childNodes, (node) => identity(drawn.get(node) ?? ""));
  const nodes = flatten(content).map((tag) => patch(old.get(identity(tag))?.shift(), tag));
  for (const stale of old.values().flatMap((unused) => unused)) stale.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    // Moving a node would end its focus or selection, so the others move around it.
    const stays = node === next || (node.parentNode === parent && isInUse(node));
    if (stays) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Tag | string} tag */
function identity(tag) {
  return typeof tag === "string" ? "" : `${tag.name} ${tag.props.key ?? tag.classes}`;
}

/** @param {Node} node */
function isInUse(node) {
  return node.contains(document.activeElement) || isSelected(node);
}

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection?.type === "Range" && selection.getRangeAt(0).intersectsNode(node);
}

/** @param {ChildNode | undefined} node @param {Tag | string} tag @returns {ChildNode} */
function patch(node, tag) {
  if (typeof tag === "string") {
    // Selected text holds still, but a button always says what it does.
    const mayChange = () => node && (!isSelected(node) || node.parentElement?.matches("button"));
    if (node && node.nodeValue !== tag && mayChange()) node.nodeValue = tag;
    return node ?? new Text(tag);
  }
  const element = node instanceof Element ? node : create(tag.name);
  const before = drawn.get(element);
  drawn.set(element, tag);
  render(element, tag.children);
  if (tag.classes !== (before?.classes ?? "")) element.setAttribute("class", tag.classes);
  for (const name of Object.keys({ ...before?.props, ...tag.props })) {
    const value = tag.props[name];
    if (name === "key" || value === before?.props[name]) continue;
    if (name.startsWith("on") || LIVE.has(name)) Reflect.set(element, name, value ?? "");
    else if (value === undefined || value === false) element.removeAttribute(name);
    else element.setAttribute(name, String(value));
  }
  return element;
}

/** @param {string} name */
function create(name) {
  if (SVG.has(name)) return document.createElementNS("http://www.w3.org/2000/svg", name);
  return document.createElement(name);
}
