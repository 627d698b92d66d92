// Each optimizer's loss, gradient norm and rate. The charts hold no text from the trace.
function showCurves(section) {
  if (!data.curves?.count) return removeSection(section);
  const {shown, count} = data.curves;
  for (const {optimizer, charts} of shown) {
    const figures = el("div.charts");
    figures.innerHTML = charts;
    section.append(el("div.card.curves", {}, count > 1 && el("h3", {}, optimizer), figures));
  }
  if (count > shown.length) section.append(el("p.hint", {}, `The CSV also has the other ${counted(count - shown.length, "optimizer")}.`));
}
