// A picture that pans, zooms and unfolds. An album is the first picture and those with a module unfolded.
class GraphView {
  static READABLE_SCALE = 0.8;
  static ZOOM_STEP = 1.25;
  static MARGIN = 16;  // Around a picture: kMargin of svg.cpp.

  constructor(album, context) {
    this.album = album;
    this.context = context;
    this.path = [0];
    this.stage = el("div.stage");
    this.viewport = el("div.viewport", {
      tabindex: 0, role: "group",
      "aria-label": "Graph. Arrow keys pan, plus and minus zoom, 0 fits, Tab visits the boxes.",
      onkeydown: (event) => this.onKey(event),
      onpointerdown: (event) => this.onPress(event),
      onscroll: () => this.viewport.scrollTo(0, 0),
    }, this.stage);
    this.viewport.addEventListener("wheel", (event) => this.onWheel(event), {passive: false});
    this.back = button("Fold back", () => this.foldBack());
    this.caption = el("span.hint");
    this.legend = el("ul.legend");
    this.panel = el("div.panel", {"aria-live": "polite"});
    this.element = el("figure.graph.card", {},
      el("div.toolbar", {}, this.caption, this.back,
        button("−", () => this.zoom(1 / GraphView.ZOOM_STEP), "Zoom out"),
        button("+", () => this.zoom(GraphView.ZOOM_STEP), "Zoom in"),
        button("Fit", () => this.fit(0))),
      this.viewport, this.legend, this.panel);
  }

  // The markup is gradblame's own, with all text escaped.
  show(wanted = ".box.cause") {
    this.picture = this.album[this.path.at(-1)];
    this.stage.innerHTML = this.picture.svg;
    this.legend.innerHTML = this.picture.legend;
    this.caption.textContent = this.picture.where === this.context ? "What happened" : this.picture.where || this.picture.title;
    this.back.hidden = this.path.length === 1;
    setChildren(this.panel, el("p.hint", {}, "Click a box for its source, or ⊕ to unfold it. Drag to pan; Ctrl and the wheel zoom."));
    const svg = this.stage.firstChild;
    ({width: this.width, height: this.height} = svg.viewBox.baseVal);
    fill(svg, {width: this.width, height: this.height}, []);
    for (const box of svg.querySelectorAll(".box")) this.wire(box);
    this.viewport.style.height = `${Math.max(260, Math.min(this.height, innerHeight * 0.74))}px`;
    this.fit(GraphView.READABLE_SCALE);
    const target = typeof wanted === "string" ? svg.querySelector(wanted) : wanted();
    if (target) this.reveal(target, true);
    return target;
  }

  boxData(box) {
    const [site, module, unfolded, hasInside] = this.picture.boxes[box.dataset.box];
    return {site, module, hasInside, unfolded: unfolded && this.album[unfolded] ? unfolded : 0};
  }

  wire(box) {
    const label = [...box.querySelectorAll("text")].map((text) => text.textContent).join(", ");
    fill(box, {
      tabindex: 0, role: "button", "aria-label": label,
      onclick: () => this.dragged || this.select(box),
      onfocus: () => box.matches(":focus-visible") && this.reveal(box, false),
      onkeydown: (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        this.select(box);
        (this.panel.querySelector("button, summary") || box).focus();
      },
    }, []);
    if (!this.boxData(box).unfolded) return;
    const {x, y, width} = [...box.querySelectorAll("rect")].at(-1).getBBox();
    box.append(svgEl("g", {class: "unfold", transform: `translate(${x + width - 2} ${y + 2})`, onclick: (event) => {
      event.stopPropagation();
      this.unfold(box);
    }}, svgEl("circle", {r: 8}), svgEl("path", {d: "M-4,0h8M0,-4v8"})));
  }

  select(box) {
    this.selected?.classList.remove("selected");
    (this.selected = box).classList.add("selected");
    const {site, module, unfolded, hasInside} = this.boxData(box);
    setChildren(this.panel,
      el("div.toolbar", {}, el("b", {}, module || box.querySelector(".name, .tag")?.textContent),
        unfolded ? button("Unfold", () => this.unfold(box)) : null,
        module && parameters.some(({name}) => name.includes(module)) && button("Its parameters", () => searchParameters(module))),
      hasInside && !unfolded && module && el("p.hint", {}, prose(`For its inside: \`gradblame report --unfold '${module}' -o graph.svg\``)),
      siteView(site));
  }

  unfold(box) {
    const {module, unfolded} = this.boxData(box);
    this.path.push(unfolded);
    const inside = () => [...this.stage.querySelectorAll(".box")].find((each) => this.boxData(each).module.startsWith(module));
    (this.show(inside) || this.viewport).focus({preventScroll: true});
  }

  foldBack() {
    this.path.pop();
    this.show();
    this.viewport.focus({preventScroll: true});
  }

  moveTo(x, y) {
    [this.x, this.y] = [x, y];
    this.stage.style.transform = `translate(${x}px, ${y}px) scale(${this.scale})`;
  }

  fit(smallest) {
    const {clientWidth, clientHeight} = this.viewport;
    this.scale = Math.max(smallest, Math.min(1, clientWidth / this.width, clientHeight / this.height));
    this.moveTo((clientWidth - this.width * this.scale) / 2, Math.max(0, (clientHeight - this.height * this.scale) / 2));
  }

  // Centres the box along each axis on which the picture overflows, but not past the picture's edge.
  reveal(box, always) {
    const area = box.getBBox();
    const along = (now, start, length, whole, room) => {
      const isVisible = now + start * this.scale >= 0 && now + (start + length) * this.scale <= room;
      if (isVisible && (!always || whole * this.scale <= room)) return now;
      return Math.min(0, Math.max(room - whole * this.scale, room / 2 - (start + length / 2) * this.scale));
    };
    this.moveTo(along(this.x, area.x + GraphView.MARGIN, area.width, this.width, this.viewport.clientWidth),
      along(this.y, area.y + GraphView.MARGIN, area.height, this.height, this.viewport.clientHeight));
  }

  zoom(factor, x = this.viewport.clientWidth / 2, y = this.viewport.clientHeight / 2) {
    const change = Math.min(4, Math.max(0.05, this.scale * factor)) / this.scale;
    this.scale *= change;
    this.moveTo(x - (x - this.x) * change, y - (y - this.y) * change);
  }

  // The wheel alone keeps scrolling the page.
  onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const {left, top} = this.viewport.getBoundingClientRect();
    this.zoom(Math.exp(-Math.max(-40, Math.min(40, event.deltaY)) / 200), event.clientX - left, event.clientY - top);
  }

  onPress(press) {
    if (press.button !== 0) return;
    const {x, y} = this, drag = new AbortController();
    this.dragged = false;
    addEventListener("pointermove", (event) => {
      const [across, down] = [event.clientX - press.clientX, event.clientY - press.clientY];
      this.dragged ||= Math.hypot(across, down) > 4;
      if (this.dragged) this.moveTo(x + across, y + down);
    }, {signal: drag.signal});
    for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => drag.abort(), {signal: drag.signal});
  }

  onKey(event) {
    const pan = (across, down) => () => this.moveTo(this.x + across * 60, this.y + down * 60);
    const action = {
      ArrowLeft: pan(1, 0), ArrowRight: pan(-1, 0), ArrowUp: pan(0, 1), ArrowDown: pan(0, -1),
      "+": () => this.zoom(GraphView.ZOOM_STEP), "=": () => this.zoom(GraphView.ZOOM_STEP),
      "-": () => this.zoom(1 / GraphView.ZOOM_STEP), 0: () => this.fit(0),
      Backspace: () => this.path.length > 1 && this.foldBack(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}

// `parent` must be in the document, since the picture is measured.
function addGraph(parent, number) {
  const album = data.albums[number];
  if (!album) return;
  if (!album[0]) {
    parent.append(el("p.hint", {}, prose("This graph took too long to lay out. Try `gradblame report -o graph.svg`.")));
  } else if (album[0].boxes.length > 1) {
    const view = new GraphView(album, data.findings[number]?.context);
    parent.append(view.element);
    view.show();
  }
}
