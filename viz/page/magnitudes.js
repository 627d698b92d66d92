// The size of the gradients by layer and step. A cell is a binary exponent, or one of the three constants below.
const NO_SAMPLE = -3000, ZERO = -2000, NON_FINITE = 2000, MOST_LAYERS = 48, LONGEST_LAYER_NAME = 34;

// The deepest level of the tree below `node` that still fits.
function layersOf(node) {
  const cellsOf = ({members}) => members.map(({index}) => data.magnitudes.rows[index])
    .reduce((cells, other) => cells.map((cell, column) => Math.max(cell, other[column])));
  const isSampled = (layer) => cellsOf(layer).some((cell) => cell !== NO_SAMPLE);
  let layers = [node].filter(isSampled);
  while (layers.some(({children}) => children.length)) {
    const deeper = layers.flatMap((layer) => (layer.children.length ? layer.children.filter(isSampled) : [layer]));
    if (deeper.length > MOST_LAYERS && layers.length > 1) break;
    layers = deeper;
  }
  return layers.map((layer) => ({name: layer.children.length ? `${layer.path}.*` : layer.members[0].name, cells: cellsOf(layer)}));
}

// Where names are too long, the parts that all of them have give way, but for the last such part before a number.
function shortNames(names) {
  if (names.every((name) => name.length <= LONGEST_LAYER_NAME)) return names;
  const parts = names.map((name) => name.split("."));
  const isNumber = (part) => /^\d+$/.test(part ?? "");
  const tells = (part, index, own) => names.length === 1 || isNumber(own[index + 1]) || parts.some((other) => !other.includes(part)) || isNumber(part);
  return parts.map((own) => {
    const name = own.map((part, index) => (tells(part, index, own) ? part : "…")).join(".").replace(/\.?(…\.?)+/g, "…");
    const half = LONGEST_LAYER_NAME / 2;
    return name.length > LONGEST_LAYER_NAME ? `${name.slice(0, half - 1)}…${name.slice(-half)}` : name;
  });
}

function sizeOf(cell) {
  return {[NO_SAMPLE]: "no sample", [ZERO]: "exactly zero", [NON_FINITE]: "NaN or Inf"}[cell] ?? (2 ** cell).toExponential(0);
}

function magnitudeView(node) {
  const {steps, rows} = data.magnitudes;
  const layers = rows.length && node.members.length ? layersOf(node) : [];
  if (!layers.length) return [];
  const sizes = layers.flatMap(({cells}) => cells).filter((cell) => cell > ZERO && cell < NON_FINITE);
  const most = sizes.reduce((one, other) => Math.max(one, other), ZERO);
  const least = sizes.reduce((one, other) => Math.min(one, other), most - 7);
  const labels = shortNames(layers.map(({name}) => name));
  const left = 6.5 * labels.reduce((longest, label) => Math.max(longest, label.length), 4) + 8, top = 18;
  const width = Math.min(26, (490 - left) / steps.length), height = layers.length > 16 ? 13 : 20;
  const every = Math.ceil((String(steps.at(-1)).length * 7 + 6) / width);
  const cellView = (cell, row, column) => {
    const [x, y, wide, tall] = [left + column * width, top + row * height, width - 2, height - 2];
    const bar = tall * (0.12 + 0.88 * (cell - least) / (most - least));
    const mark = {[ZERO]: "0", [NON_FINITE]: "!"}[cell];
    return svgEl("g", {},
      svgEl("title", {}, `${layers[row].name}, step ${steps[column]}: ${sizeOf(cell)}`),
      svgEl("rect", {x, y, width: wide, height: tall}),
      mark ? svgEl("text", {class: "odd", x: x + wide / 2, y: y + tall / 2 + 4}, mark)
        : cell !== NO_SAMPLE && svgEl("path", {class: "all", d: cellPath("2", x, y + tall - bar, wide, bar)}));
  };
  return [
    el("h3.magnitudes", {}, "Largest entry of the gradient"),
    svgEl("svg", {
      class: "map magnitudes", role: "img", viewBox: `0 0 510 ${top + layers.length * height + 2}`,
      "aria-label": "Last samples. " + layers.map(({name, cells}) => `${name}: ${sizeOf(cells.findLast((cell) => cell !== NO_SAMPLE))}`).join("; "),
    },
    svgEl("text", {x: 0, y: 11}, "step"),
    steps.map((step, column) => column % every === 0 && svgEl("text", {x: left + column * width + 2, y: 11}, String(step))),
    layers.map(({name, cells}, row) => [
      svgEl("text", {x: 0, y: top + (row + 0.5) * height + 3}, labels[row], svgEl("title", {}, name)),
      cells.map((cell, column) => cellView(cell, row, column))])),
    el("p.hint", {}, data.magnitudes.which, " ", sizes.length ? `Bars run from ${sizeOf(least)} to ${sizeOf(most)}, on a logarithmic scale. ` : "", "0 is exactly zero, and ! is NaN or Inf."),
  ];
}
