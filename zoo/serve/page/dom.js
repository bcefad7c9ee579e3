// Builds and updates elements. Text reaches the document only as text nodes, never as markup.

export function make(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

// Makes the children of `live` like those of `wanted`, and keeps the nodes that it can. So a
// selection, a click under way and an unfolded part outlast an answer's next words.
export function patch(live, wanted) {
  const nodes = [...wanted.childNodes];
  for (const [number, node] of nodes.entries()) {
    const old = live.childNodes[number];
    if (!old) live.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Text) patchText(old, node.data);
    else if (!old.isEqualNode(node)) patchElement(old, node);
  }
  while (live.childNodes.length > nodes.length) live.lastChild.remove();
}

function patchText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function patchElement(live, wanted) {
  for (const name of live.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") live.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) live.setAttribute(name, value);
  patch(live, wanted);
}
