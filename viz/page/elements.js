// The data, and small helpers. Text from the trace enters the page only as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const parameters = data.parameters.map(([name, shape, reached, facts, map], index) => ({
  name, shape, reached, facts, map, index,
  frozen: facts.some((fact) => data.facts[fact].role === "frozen"),
  findings: [],
}));
data.findings.forEach((finding, number) => finding.parameters.forEach((index) => parameters[index].findings.push(number)));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(child);
  }
  return node;
}

// el("p.hint", {id: "x"}, "text", child)
function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), {class: classes.join(" ") || undefined, ...attributes}, children);
}

function svgEl(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function setChildren(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

function removeSection(section) {
  document.querySelector(`nav a[href='#${section.id}']`).remove();
  section.remove();
}

function button(text, onclick, label) {
  return el("button", {type: "button", onclick, "aria-label": label, title: label}, text);
}

// A <details> whose inside is made when it is first opened.
function folded(summary, makeInside) {
  const details = el("details", {}, el("summary", {}, summary));
  details.addEventListener("toggle", () => fill(details, {}, [makeInside()]), {once: true});
  return details;
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

// A sentence in which `this` is code.
function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

// "head.weight", "encoder.3.* (4)" or "head.bias … embed.weight (120)"
function briefNames(indices) {
  const names = indices.map((index) => parameters[index].name);
  if (names.length <= 2) return names.join(", ");
  let prefix = names[0];
  while (!names.every((name) => name.startsWith(prefix))) prefix = prefix.slice(0, -1);
  prefix = prefix.slice(0, prefix.lastIndexOf(".") + 1);
  const isWhole = prefix && parameters.filter(({name}) => name.startsWith(prefix)).length === names.length;
  return `${isWhole ? prefix + "*" : names[0] + " … " + names.at(-1)} (${names.length})`;
}

function nameList(indices) {
  return el("ol.names", {}, indices.map((index) => el("li", {}, parameters[index].name)));
}
