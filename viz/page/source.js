// Source excerpts and stacks. A site is a list of frame numbers, innermost first, or the number of such a list.
function framesOf(site) {
  return (Array.isArray(site) ? site : data.sites[site]).map((number) => data.frames[number]);
}

function locationOf(site) {
  return framesOf(site).find((frame) => frame.origin !== "torch");
}

function ownLineOf(site) {
  return framesOf(site).find((frame) => frame.origin === "user") || locationOf(site);
}

function placeOf(frame) {
  return frame.line ? `${frame.file}:${frame.line}` : frame.file;
}

function frameTitle(frame) {
  return [
    el("b", {}, placeOf(frame)),
    frame.function && frame.function !== "<module>" && ` in ${frame.function}`,
    frame.module && ` (module ${frame.module})`,
  ];
}

// Less the indentation that they share.
function excerptLines(frame) {
  const isBlank = (line) => !line.slice(1).join("").trim();
  const lines = data.excerpts[frame.excerpt];
  if (lines.every(isBlank)) {
    return el("p.hint.no-source", {},
      frame.changed ? "The file was saved after it was loaded, so its text is not shown." : "The trace does not hold this source.");
  }
  const indent = Math.min(...lines.filter((line) => !isBlank(line)).map((line) => line.slice(1).join("").search(/\S/)));
  return el("pre", {}, lines.map(([number, before, marked, after]) =>
    el(marked ? "span.line.marked" : "span.line", {},
      el("span.number", {}, number),
      el("span", {}, before.slice(indent), marked && el("mark", {}, marked), before || marked ? after : after.slice(indent)))));
}

function excerpt(frame) {
  return el("div.excerpt", {}, el("div.place", {}, frameTitle(frame)), excerptLines(frame));
}

// Frames outside the user's own code are folded, run by run.
function stackView(frames) {
  const runs = [];
  for (const frame of frames) {
    if (frame.origin === "user" || !runs.length || runs.at(-1)[0].origin === "user") runs.push([]);
    runs.at(-1).push(frame);
  }
  const frameView = (frame) => data.excerpts[frame.excerpt].length
    ? folded(frameTitle(frame), () => el("div.excerpt", {}, excerptLines(frame)))
    : el("div.bare", {}, frameTitle(frame));
  const packagesOf = (run) => [...new Set(run.map(({file}) => (file.startsWith("/") ? "python" : file.split("/")[0])))];
  return el("div.stack", {}, runs.map((run) => run[0].origin === "user"
    ? frameView(run[0])
    : folded(el("i", {}, `${counted(run.length, "library frame")}: ${packagesOf(run).join(", ")}`), () => run.map(frameView))));
}

// A line in a library comes with the way to it: the innermost frame of each other package, and the user's own line.
function siteView(site) {
  const frames = framesOf(site), location = locationOf(site);
  const own = frames.findIndex((frame) => frame.origin === "user");
  const way = frames.slice(0, own < 0 ? frames.length : own + 1).filter((frame) => frame.origin !== "torch");
  const callers = way.filter((frame) => frame !== location && way.find((each) => each.package === frame.package && each.origin === frame.origin) === frame);
  return [
    location && excerpt(location),
    callers.map((frame) => el("div.caller", {}, excerpt(frame))),
    frames.length > 1 && el("div.stack-fold", {}, folded(`Stack, innermost first (${frames.length})`, () => stackView(frames))),
  ];
}
