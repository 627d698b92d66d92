// The ledger of one step for each optimizer: the weight of each backward, and the lines from the loss to the step.
function weightGrid({columns, rows}) {
  const cellView = ({weight, usual}) => el(`td.cell.${usual ? "all" : weight === "0" ? "blamed" : "some"}`, {}, weight);
  return el("div.scroller", {}, el("table.weights", {},
    el("thead", {}, el("tr", {}, el("th.hint", {}, "backward"), columns.map((column) => el("th.cell", {scope: "col"}, column)))),
    el("tbody", {}, rows.map(({ranks, cells}) => el("tr", {}, el("th", {scope: "row"}, ranks), cells.map(cellView))))));
}

function chainView(chain) {
  const linkView = ({factor, label, site}) => {
    const frame = locationOf(site);
    const title = [el("b.factor", {}, factor.replace("x", "×")), label, frame && el("span.hint", {}, placeOf(frame))];
    return el("li", {}, frame ? folded(title, () => el("div", {}, siteView(site))) : el("div.bare", {}, title));
  };
  return el("ol.chain", {"aria-label": "From the loss to the step"}, chain.map(linkView));
}

function showLedgers(section) {
  if (!data.ledgers) return removeSection(section);
  section.append(...data.ledgers.map((ledger) => el("div.card.columns.ledger", {},
    el("div", {}, el("h3", {}, ledger.title), el("p", {}, ledger.summary), ledger.rows.length > 0 && weightGrid(ledger)),
    chainView(ledger.chain))));
}
