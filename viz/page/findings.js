// The verdict, the findings and what was not judged.
function trailView({title, stations, cutAfter}) {
  return el("p.trail", {}, title && el("span.hint", {}, `${title}:`), stations.map((station, index) => [
    index > 0 && (cutAfter === index - 1 ? el("span.cross", {role: "img", "aria-label": "cut"}, "×") : el("span.hint", {}, "→")),
    el("code", {}, station),
  ]));
}

function evidenceView({label, site}, isCause) {
  return el(isCause ? "div.evidence.is-cause" : "div.evidence", {},
    el("p.label", {}, prose(label + (locationOf(site) ? ":" : "."))), siteView(site));
}

function editView({heading, lines}) {
  return el("div.evidence", {}, el("p.label", {}, prose(`${heading}:`)), el("div.excerpt", {}, el("pre", {},
    lines.map((line) => el(/^ *\d+ \+/.test(line) ? "span.line.added" : "span.line.removed", {}, line)))));
}

function findingView(finding, number) {
  const id = `finding-${number + 1}`;
  return el(`article.finding.card.${finding.severity}`, {id, tabindex: -1},
    el("h2", {}, el("a.badge", {href: `#${id}`, title: "Link to this finding"}, `${finding.severity}: ${finding.kind}`), " ", prose(finding.message)),
    el("p.hint", {}, prose(finding.context)),
    el("div.columns", {}, el("div", {},
      evidenceView(finding.cause, true),
      finding.trails.map(trailView),
      finding.story.filter(({site}) => locationOf(site)).map((each) => evidenceView(each, false)),
      finding.remarks.map((remark) => el("p", {}, prose(remark))),
      el("ul.fixes", {}, finding.fixes.map((fix) => el("li", {}, el("b", {}, "fix"), el("span", {}, prose(fix))))),
      finding.edit && editView(finding.edit),
      finding.parameters.length > 0 && folded(counted(finding.parameters.length, "parameter tensor"), () => nameList(finding.parameters)),
      finding.about && folded(`What is ${finding.kind}?`, () =>
        el("p", {}, prose(`${finding.about} More: \`gradblame explain ${finding.kind}\``))))));
}

function showFindings(section) {
  fill(section, {}, [
    el(data.healthy ? "h1.clean" : "h1", {}, data.healthy && "✓ ", capitalised(data.summary)),
    data.scope && el("p.hint", {}, data.scope),
    data.findings.length > 1 && el("ol.contents", {}, data.findings.map(({severity, kind, message}, number) =>
      el("li", {}, el("a", {href: `#finding-${number + 1}`}, `${severity}: ${kind}`), " ", prose(message)))),
    data.findings.map(findingView),
    data.notJudged.map(([message, remedy]) =>
      el("p.card.gap", {}, el("b", {}, "Not judged: "), prose(message + (remedy ? `. To judge it, ${remedy}.` : ".")))),
  ]);
  section.querySelectorAll(".finding > .columns").forEach((columns, number) => addGraph(columns, number));
  if (!data.findings.length) addGraph(section, 0);
}
