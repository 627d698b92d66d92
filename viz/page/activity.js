// The map of ranks by steps. A cell's shape, and not only its colour, says whether gradients came.
const CELL_MEANINGS = {2: "gradient", 1: "in part", 0: "no gradient", ".": "no backward"};
const CELL_CLASSES = {2: "all", 1: "some", 0: "none", ".": "blank"};

function combinedCells(chosen) {
  const {strips, maps, rows} = data.activity;
  const different = [...new Set(chosen.map(({map}) => map))];
  return rows.map((_, row) => [...new Set(different.map((map) => maps[map][row]))]
    .map((strip) => [...strips[strip]])
    .reduce((cells, other) => cells.map((cell, column) => (cell === other[column] ? cell : "1"))));
}

function cellPath(kind, x, y, width, height) {
  const box = (top, tall) => `M${x},${top}h${width}v${tall}h${-width}z`;
  if (kind === "2") return box(y, height);
  if (kind === "1") return box(y + height / 2, height / 2);
  const arm = Math.min(width, height) * (kind === "0" ? 0.32 : 0.06);
  return `M${x + width / 2 - arm},${y + height / 2 - arm}l${2 * arm},${2 * arm}m0,${-2 * arm}l${-2 * arm},${2 * arm}`;
}

function cellLegend() {
  return el("ul.legend", {}, ["2", "1", "0", "."].map((kind) => el("li", {},
    svgEl("svg", {class: "map", width: 14, height: 14, "aria-hidden": "true"},
      svgEl("rect", {width: 14, height: 14}), svgEl("path", {class: CELL_CLASSES[kind], d: cellPath(kind, 0, 0, 14, 14)})),
    CELL_MEANINGS[kind])));
}

function activityView(chosen) {
  const {rows, lastStep, stepsPerColumn} = data.activity;
  if (!lastStep) return el("p.hint", {}, "No backward was recorded.");
  const cells = combinedCells(chosen), columns = cells[0].length;
  const span = (noun, first, last) => (first === last ? `${noun} ${first}` : `${noun}s ${first}-${last}`);
  const rowName = (row) => span("rank", ...rows[row]);
  const left = 7 * rowName(rows.length - 1).length + 6, top = 18;
  const width = Math.min(26, (480 - left) / columns), height = Math.max(5, Math.min(22, 320 / rows.length));
  const gap = (size) => (size > 8 ? 2 : 0.6);
  const paths = {}, counts = {};
  let ground = "";
  cells.forEach((row, y) => row.forEach((kind, x) => {
    const area = [left + x * width, top + y * height, width - gap(width), height - gap(height)];
    paths[kind] = (paths[kind] || "") + cellPath(kind, ...area);
    counts[kind] = (counts[kind] || 0) + 1;
    ground += cellPath("2", ...area);
  }));
  const ticks = (count, every) => Array.from({length: Math.ceil(count / every)}, (_, index) => index * every);
  const pointed = el("p.hint", {}, stepsPerColumn > 1 ? `Each column is ${stepsPerColumn} steps.` : "\u00a0");
  const map = svgEl("svg", {
    class: "map", role: "img", viewBox: `0 0 510 ${top + rows.length * height + 4}`,
    "aria-label": "Ranks by steps. " + Object.entries(counts).map(([kind, count]) => `${CELL_MEANINGS[kind]}: ${counted(count, "cell")}`).join("; "),
    onpointermove: (event) => {
      const {x, y} = new DOMPoint(event.clientX, event.clientY).matrixTransform(map.getScreenCTM().inverse());
      const [column, row] = [Math.floor((x - left) / width), Math.floor((y - top) / height)];
      if (!cells[row]?.[column]) return;
      const steps = span("step", column * stepsPerColumn + 1, Math.min(lastStep, (column + 1) * stepsPerColumn));
      pointed.textContent = `${rowName(row)}, ${steps}: ${CELL_MEANINGS[cells[row][column]]}`;
    },
  },
  svgEl("path", {class: "ground", d: ground}),
  Object.entries(paths).map(([kind, d]) => svgEl("path", {class: CELL_CLASSES[kind], d})),
  svgEl("text", {x: 0, y: 11}, "step"),
  ticks(columns, Math.ceil((String(lastStep).length * 7 + 12) / width)).map((column) =>
    svgEl("text", {x: left + column * width + (width > 16 ? 6 : 0), y: 11}, String(column * stepsPerColumn + 1))),
  ticks(rows.length, Math.ceil(16 / height)).map((row) => svgEl("text", {x: 0, y: top + (row + 0.5) * height + 3}, rowName(row))));
  return [map, cellLegend(), pointed];
}
