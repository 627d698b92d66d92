// One column for each group of ranks that did the same, lined up on their collectives; and the table of ranks.
function momentView({kind, text, site, entries}) {
  const place = ownLineOf(site);
  const summary = [
    el("span.what", {}, kind === "gradients" ? `${counted(entries.length, "gradient")} ready` : prose(text)),
    entries.length > 0 && el("code", {}, briefNames(entries)),
    place && el("span.hint", {}, placeOf(place)),
  ];
  const hasMore = place || entries.length > 2;
  return el(`div.moment.${kind}`, {}, hasMore
    ? folded(summary, () => [entries.length > 2 && nameList(entries), siteView(site)])
    : el("div.bare", {}, summary));
}

// Each slot is what came before a collective, and then the collective, or the end that came in its place.
function timelineRows(columns) {
  const rows = new Map();
  columns.forEach(({moments}, column) => {
    for (const [kind, text, site, entries, slot, diverges] of moments) {
      const order = slot * 2 + (kind === "collective" || diverges ? 1 : 0);
      if (!rows.has(order)) rows.set(order, {cells: columns.map(() => []), diverges: false});
      rows.get(order).cells[column].push({kind, text, site, entries});
      rows.get(order).diverges ||= diverges;
    }
  });
  return [...rows].sort(([one], [other]) => one - other).map(([, row]) => row);
}

// The first step follows a framework's set-up, whose collectives would push it out of sight.
function foldSetUp(body, rows, banner) {
  const count = rows.findIndex(({cells, diverges}) => diverges || cells.flat().some(({kind}) => kind !== "collective"));
  if (count < 4) return;
  const hidden = [...body.rows].slice(0, count);
  for (const row of hidden) row.hidden = true;
  body.prepend(banner("tr", button(`Show ${counted(count, "earlier collective")}`, () => {
    body.rows[0].remove();
    for (const row of hidden) row.hidden = false;
    body.closest(".scroller").focus();
  })));
}

function showTimeline(section) {
  const {step, columns, others} = data.timeline;
  const rows = timelineRows(columns), first = rows.find(({diverges}) => diverges);
  const banner = (selector, text) => el(selector, {}, el("th", {colspan: columns.length}, text));
  const scroller = el("div.scroller", {tabindex: 0, role: "region", "aria-label": "Timeline"}, el("table.timeline", {},
    el("thead", {}, el("tr", {}, columns.map(({ranks, dropped}) =>
      el("th", {}, ranks, dropped > 0 && el("span.hint", {}, ` after ${counted(dropped, "earlier event")}`))))),
    el("tbody", {}, rows.map((row) => [
      row === first && banner("tr.divergence", "× First divergence: these do not pair up"),
      el(row === first ? "tr.diverges" : "tr", {}, row.cells.map((moments) => el("td", {}, moments.map(momentView)))),
    ]))));
  fill(section, {}, [
    el("h2", {}, step ? `Timeline around step ${step}` : "Timeline"),
    el("p.hint", {}, "In order, from the top.",
      columns.length > 1 && " Ranks that did the same share a column, and collectives that meet share a row.",
      others && ` Not shown, and different again: ${others}.`),
    el("div.card", {}, scroller),
  ]);
  foldSetUp(scroller.querySelector("tbody"), rows, banner);
  const marked = scroller.querySelector(".divergence") || scroller.querySelector(".trouble")?.closest("tr");
  if (marked) scroller.scrollTop = marked.offsetTop - scroller.clientHeight * 0.6;
}

function showRanks(section) {
  const lastSeen = (site) => locationOf(site) && folded(placeOf(locationOf(site)), () => siteView(site));
  const anySeen = data.ranks.some(({site}) => locationOf(site));
  section.append(el("div.card.scroller", {}, el("table.ranks", {},
    el("thead", {}, el("tr", {}, ["Ranks", "Hosts", "State", "Steps", "Backward passes", "Collectives", anySeen ? "Last seen" : ""].map((name) => el("th", {}, name)))),
    el("tbody", {}, data.ranks.map(({ranks, hosts, state, steps, backwards, collectives, site}) =>
      el("tr", {}, [ranks, hosts, state, steps, backwards, collectives, lastSeen(site)].map((cell) => el("td", {}, cell))))))));
}
