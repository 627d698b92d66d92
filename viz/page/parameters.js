// The tree of parameters, with a column for each loss, and beside it the story of the chosen row.
const MOST_ROWS = 300, ROWS_OPEN_AT_FIRST = 16, ROWS_OPEN_IN_SEARCH = 60, ROWS_BELOW_CHOSEN = 20, MOST_FACTS = 12;

// A module with one child is joined to it, as in "encoder.layers".
function treeOf(chosen) {
  const root = {label: "all", path: "", members: [], children: new Map()};
  for (const parameter of chosen) {
    let node = root;
    root.members.push(parameter);
    for (const label of parameter.name.match(/^[^/@]*@[^/]*|[^./]+/g) || [parameter.name]) {
      if (!node.children.has(label))
        node.children.set(label, {label, path: node.path ? `${node.path}.${label}` : label, members: [], children: new Map()});
      node = node.children.get(label);
      node.members.push(parameter);
    }
  }
  const settle = (node, parent) => {
    while (parent && node.children.size === 1) {
      const [only] = node.children.values();
      node = {...only, label: `${node.label}.${only.label}`};
    }
    Object.assign(node, {parent, depth: parent ? parent.depth + 1 : 0});
    node.children = [...node.children.values()].map((child) => settle(child, node));
    return node;
  };
  return settle(root, null);
}

// Frozen parameters are left out of a row that has others, since nobody expects a gradient for them.
function expectingGradient(members) {
  const expecting = members.filter(({frozen, reached}) => !frozen || reached.some(Boolean));
  return expecting.length ? expecting : members;
}

// `shares` has, for each parameter, the share of the backwards that reached it.
// Red is kept for what a finding is about: most losses are not meant to reach everything.
function matrixCell(shares, isBlamed) {
  const fed = shares.filter(Boolean).length, mean = shares.reduce((sum, share) => sum + share, 0) / shares.length;
  if (!fed) return el(isBlamed ? "td.cell.none.blamed" : "td.cell.none", {title: "no gradient"}, "×");
  if (shares.every((share) => share === 1)) return el("td.cell.all", {title: "every time"}, "●");
  if (fed < shares.length) return el("td.cell.some", {title: "reaches some of the parameters"}, `◐ ${fed} of ${shares.length}`);
  return el("td.cell.some", {title: "in some of its backward passes"}, `◐ ${Math.min(99, Math.max(1, Math.round(mean * 100)))}%`);
}

class ParameterView {
  constructor(section) {
    this.columns = data.losses.flatMap((loss, index) => [
      {loss, share: ({reached}) => reached[index] / loss.count},
      ...loss.terms.map((term) => {
        const reaches = new Set(term.reaches);
        return {term, share: (parameter) => Number(reaches.has(parameter.index))};
      }),
    ]);
    this.search = el("input", {type: "search", placeholder: "Search, as in decoder.*.bias   (press /)", "aria-label": "Search parameters", oninput: () => this.filter()});
    this.count = el("span.hint", {role: "status"});
    this.body = el("tbody", {onkeydown: (event) => this.onKey(event)});
    this.story = el("div.card.story");
    section.append(el("div.columns", {},
      el("div.card", {}, el("div.toolbar", {}, this.search, this.count),
        el("div.scroller", {}, el("table.tree", {role: "treegrid", "aria-label": "Parameters by loss"},
          el("thead", {}, el("tr", {}, el("th", {}, "Parameter"), this.columns.map((column) => this.heading(column)))), this.body)),
        el("p.hint", {}, "● every time   ◐ some of them, or some of the time   × not at all")),
      this.story));
    this.filter();
  }

  heading({loss, term}) {
    const {label, site} = loss || term;
    const note = loss ? `Ran ${counted(loss.count, "time")}, over all ranks.` : "A term of that loss, as in its first backward.";
    const show = () => setChildren(this.story, el("h3", {}, label), el("p.hint", {}, note), siteView(site));
    return el("th.cell", {}, button([term && el("i", {}, "its term "), label], show));
  }

  filter() {
    const glob = this.search.value.trim();
    const pieces = glob.toLowerCase().split("*");
    const matches = ({name}) => pieces.reduce((from, piece) => {
      const at = from < 0 ? -1 : name.toLowerCase().indexOf(piece, from);
      return at < 0 ? -1 : at + piece.length;
    }, 0) >= 0;
    this.root = treeOf(parameters.filter(matches));
    this.root.label = glob ? "all that match" : "all parameters";
    const {members} = this.root, blamed = members.find(({findings}) => findings.length);
    this.count.textContent = glob ? `${members.length} of ${parameters.length}` : counted(members.length, "parameter tensor");
    let rows = 1;
    for (let level = [this.root]; level.length; level = level.flatMap((node) => node.children)) {
      rows += level.reduce((sum, node) => sum + node.children.length, 0);
      if (rows > (glob ? ROWS_OPEN_IN_SEARCH : ROWS_OPEN_AT_FIRST) && level[0] !== this.root) break;
      for (const node of level) node.open = true;
    }
    // The largest row that is all of the first finding is chosen at first.
    let chosen = this.root;
    while (blamed && !glob && chosen.children.length && !chosen.members.every(({findings}) => findings.length)) {
      chosen.open = true;
      chosen = chosen.children.find((child) => child.members.includes(blamed)) || chosen.children[0];
    }
    this.choose(chosen);
  }

  visibleRows(node = this.root) {
    return [node, ...(node.open ? node.children.flatMap((child) => this.visibleRows(child)) : [])];
  }

  choose(node, focus) {
    this.chosen = node;
    const all = this.root.members.length ? this.visibleRows() : [];
    const first = Math.max(0, all.indexOf(node) - MOST_ROWS + ROWS_BELOW_CHOSEN);
    this.rows = all.slice(first, first + MOST_ROWS);
    const note = !all.length ? "No parameter matches." : all.length > this.rows.length && `${counted(all.length - this.rows.length, "more row")}: search to narrow them.`;
    setChildren(this.body, this.rows.map((each) => this.row(each)), note && el("tr", {}, el("td.hint", {}, note)));
    const row = this.body.querySelector("[aria-selected=true]"), scroller = this.body.closest(".scroller");
    if (focus) row.focus();
    else if (row) scroller.scrollTop = row.offsetTop - scroller.clientHeight / 2;
    setChildren(this.story, node.members.length > 0 && this.storyOf(node));
  }

  row(node) {
    const {members, children} = node, expecting = expectingGradient(members);
    const blamed = members.filter(({findings}) => findings.length), frozen = members.filter((each) => each.frozen);
    const tag = (kind, some, word) => el(`span.badge.${kind}`, {}, some.length < members.length ? `${word}: ${some.length}` : word);
    const finding = blamed.length && data.findings[Math.min(...new Set(blamed.map(({findings}) => findings[0])))];
    const parentSaysSo = (holds) => node.parent?.members.every(holds);
    const name = el("td", {},
      el("span.twisty", {"aria-hidden": "true"}, children.length ? (node.open ? "▾" : "▸") : ""),
      el("code", {}, node.label), el("span.hint", {}, children.length ? `(${members.length})` : members[0].shape),
      finding && !parentSaysSo(({findings}) => findings.length) ? tag(finding.severity, blamed, finding.kind) : null,
      frozen.length > 0 && !parentSaysSo((each) => each.frozen) && tag("quiet", frozen, "frozen"));
    name.style.paddingLeft = `${node.depth * 14}px`;
    return el("tr", {
      tabindex: node === this.chosen ? 0 : -1, "aria-level": node.depth + 1, "aria-selected": String(node === this.chosen),
      "aria-expanded": children.length > 0 && String(Boolean(node.open)),
      onclick: (event) => {
        node.open = node === this.chosen || event.target.matches(".twisty") ? !node.open : node.open;
        this.choose(node, true);
      },
    }, name, this.columns.map(({share}) => matrixCell(expecting.map(share), blamed.length > 0)));
  }

  storyOf({members, children, path, label}) {
    const holders = new Map();
    for (const fact of members.flatMap(({facts}) => facts)) holders.set(fact, (holders.get(fact) || 0) + 1);
    const factView = ([number, count]) => {
      const {role, label: text, site} = data.facts[number], place = ownLineOf(site);
      const summary = [el("b", {}, role), role === "frozen" ? "" : ` ${text}`, count < members.length && ` (${count} of them)`, place && el("span.hint", {}, ` ${placeOf(place)}`)];
      return folded(summary, () => siteView(site));
    };
    const name = children.length && !path ? label : el("code", {}, children.length ? `${path}.*` : members[0].name);
    return [
      el("h3", {}, "Gradients of ", name, ", from any loss"),
      activityView(expectingGradient(members)),
      magnitudeView({members, children, path}),
      [...holders].slice(0, MOST_FACTS).map(factView),
      ![...holders.keys()].some((fact) => data.facts[fact].role === "optimizer") && el("p", {}, `No optimizer holds ${members.length > 1 ? "them" : "it"}.`),
      [...new Set(members.flatMap(({findings}) => findings))].map((number) => el("p", {},
        el("a", {href: `#finding-${number + 1}`}, data.findings[number].kind), ": ", prose(data.findings[number].message))),
    ];
  }

  onKey(event) {
    const node = this.chosen, at = this.rows.indexOf(node);
    const setOpen = (open) => Object.assign(node, {open});
    const next = {
      ArrowDown: () => this.rows[at + 1], ArrowUp: () => this.rows[at - 1], Home: () => this.root, End: () => this.visibleRows().at(-1),
      ArrowRight: () => (node.open ? node.children[0] : setOpen(true)),
      ArrowLeft: () => (node.open && node.children.length ? setOpen(false) : node.parent),
      Enter: () => setOpen(!node.open),
    }[event.key];
    if (!next) return;
    event.preventDefault();
    this.choose(next() || node, true);
  }
}

let parameterView;

function searchParameters(text) {
  if (!parameterView) return;
  parameterView.search.value = text;
  parameterView.filter();
  document.getElementById("parameters").scrollIntoView();
  parameterView.search.focus({preventScroll: true});
}

function showParameters(section) {
  if (parameters.length) parameterView = new ParameterView(section);
  else section.lastElementChild.textContent = "The trace has no parameters.";
}
