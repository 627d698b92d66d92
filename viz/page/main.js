// Builds the page, and handles what belongs to no one section: links and the search key.
function goTo(id) {
  const target = document.getElementById(id);
  target?.scrollIntoView();
  target?.focus({preventScroll: true});
}

document.getElementById("job").textContent = [data.job, ...data.about, data.torch && `torch ${data.torch}`].filter(Boolean).join(", ");

showFindings(document.getElementById("findings"));
if (data.timeline) {
  showParameters(document.getElementById("parameters"));
  showTimeline(document.getElementById("timeline"));
} else {
  document.querySelector("#parameters .hint").textContent =
    "The graph, the parameters and the timeline took too much time or memory, and were left out. `gradblame why` tells of single parameters.";
}
showCurves(document.getElementById("curves"));
showLedgers(document.getElementById("ledger"));
showRanks(document.getElementById("ranks"));
goTo(location.hash.slice(1));

// In a notebook's frame, a plain link would load the notebook itself.
addEventListener("click", (event) => {
  const link = event.target.closest?.("a[href^='#']");
  if (!link || location.protocol !== "about:") return;
  event.preventDefault();
  goTo(link.getAttribute("href").slice(1));
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches?.("input") || !parameterView) return;
  event.preventDefault();
  searchParameters(parameterView.search.value);
});
document.documentElement.dataset.ready = "true";
