// <image-view data-view="key"> draws an image with its heat map, outlines and boxes. With data-crop it starts on the
// view's close-up, with data-zoom it can be zoomed and panned, and with data-draw a drag draws a box.
const images = {}, views = {};

function addImages(data) {
  Object.assign(images, data.images);
  Object.assign(views, data.views);
}

// An image appears many times on a page. As a blob, it is parsed only once.
function getImageUrl(image) {
  if (image.url.startsWith("data:")) {
    const bytes = Uint8Array.from(atob(image.url.split(",")[1]), (character) => character.charCodeAt(0));
    image.url = URL.createObjectURL(new Blob([bytes], { type: "image/jpeg" }));
  }
  return image.url;
}

class ImageView extends HTMLElement {
  connectedCallback() {
    if (this.layers) return;
    this.layers = addElement(this, "div", { className: "layers" });
    this.pixels = addElement(this.layers, "img", { className: "pixels", alt: "Radiograph", draggable: false });
    this.overlay = addElement(this.layers, "div", { className: "overlay" });
    this.boxes = addElement(this.layers, "div", { className: "boxes" });
    this.setViewport();
    if (this.dataset.view) this.showView(this.dataset.view);
    if ("zoom" in this.dataset) this.bindPointers();
  }

  showView(key) {
    const view = views[key];
    this.dataset.view = key;
    this.image = images[view?.image];
    this.classList.toggle("absent", !this.image?.url);
    if (!view) return;
    this.pixels.loading = this.image.url.startsWith("assets/") && !this.closest(".first .match") ? "lazy" : "eager";
    if (this.image.url) this.pixels.src = getImageUrl(this.image);
    this.style.setProperty("--aspect", this.image.width / this.image.height);
    this.boxes.replaceChildren();
    for (const box of view.boxes) this.addBox(box, "true");
    this.showOverlay(key);
    if ("crop" in this.dataset) this.centerOnCrop();
    else this.setViewport();
  }

  // Draw a view's outline over the heat map that it belongs to. The viewport stays as it is.
  showOverlay(key) {
    this.crop = views[key].crop;
    this.overlay.replaceChildren();
    for (const { outline, tint, kind } of [views[views[key].heatmap], views[key]].filter((view) => view?.outline)) {
      if (tint) addElement(this.overlay, "img", { className: "tint", src: tint, alt: "", draggable: false });
      this.overlay.insertAdjacentHTML("beforeend", `<svg class="${kind}" viewBox="0 0 1000 1000" preserveAspectRatio="none">`
        + `<path class="halo" d="${outline}"/><path class="line" d="${outline}"/></svg>`);
    }
    if (this.crop && views[key].heatmap) this.addBox(this.crop, "frame", this.overlay);
  }

  addBox([x0, y0, x1, y1, label], kind, layer = this.boxes) {
    const box = addElement(layer, "div", { className: `box ${kind}` });
    box.style.inset = [y0, 1 - x1, 1 - y1, x0].map((fraction) => `${100 * fraction}%`).join(" ");
    if (label) addElement(box, "span", { textContent: label.replaceAll("_", " ") });
  }

  // The image's width for an even index of x0, y0, x1, y1, and its height for an odd one.
  getExtent(index) {
    return index % 2 ? this.image.height : this.image.width;
  }

  // Show the reader's boxes, which are in the image's pixels.
  setDrawnBoxes(boxes) {
    for (const element of $$(".drawn", this)) element.remove();
    for (const box of boxes) this.addBox(box.map((edge, index) => edge / this.getExtent(index)), "drawn");
  }

  // Center the point (x, y), in fractions of the image.
  setViewport(x = 0.5, y = 0.5, zoom = 1) {
    this.viewport = zoom > 1 ? { x: clamp(x, 0, 1), y: clamp(y, 0, 1), zoom } : { x: 0.5, y: 0.5, zoom: 1 };
    for (const [name, value] of Object.entries(this.viewport)) this.style.setProperty(`--${name}`, value);
    this.classList.toggle("zoomed", zoom > 1);
  }

  // By default the crop fills the element.
  centerOnCrop(zoom) {
    const [x0, y0, x1, y1] = this.crop ?? [0, 0, 1, 1], { width, height } = this.image;
    this.setViewport((x0 + x1) / 2, (y0 + y1) / 2, zoom ?? Math.max(width, height) / Math.max((x1 - x0) * width, (y1 - y0) * height));
  }

  panBy(x, y) {
    this.setViewport(this.viewport.x + x, this.viewport.y + y, this.viewport.zoom);
  }

  // Zoom about `point`. Without one, the first step goes to the crop.
  zoomBy(factor, point) {
    const { x, y, zoom } = this.viewport, newZoom = clamp(zoom * factor, 1, 16), [pointX, pointY] = point ?? [x, y];
    if (!point && zoom === 1) this.centerOnCrop(newZoom);
    else this.setViewport(pointX + ((x - pointX) * zoom) / newZoom, pointY + ((y - pointY) * zoom) / newZoom, newZoom);
  }

  getPoint(event) {
    const { left, top, width, height } = this.layers.getBoundingClientRect();
    return [(event.clientX - left) / width, (event.clientY - top) / height];
  }

  bindPointers() {
    const pointers = new Map(), emit = (name, detail) => this.dispatchEvent(new CustomEvent(name, { detail, bubbles: true }));
    let start;
    this.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-clamp(event.deltaY, -120, 120) / 500), this.getPoint(event));
    }, { passive: false });
    this.addEventListener("dblclick", (event) => this.zoomBy(this.viewport.zoom > 1 ? 0 : 3, this.getPoint(event)));
    this.addEventListener("contextmenu", (event) => event.preventDefault());
    this.addEventListener("pointerdown", (event) => {
      this.setPointerCapture(event.pointerId);
      pointers.set(event.pointerId, event);
      start = this.getPoint(event);
    });
    for (const name of ["pointerup", "pointercancel"]) this.addEventListener(name, (event) => pointers.delete(event.pointerId));
    this.addEventListener("pointermove", (event) => {
      const previous = pointers.get(event.pointerId), canDraw = "draw" in this.dataset;
      if (!previous) return;
      pointers.set(event.pointerId, event);
      const other = [...pointers.values()].find((pointer) => pointer !== event);
      const getDistance = (pointer) => Math.hypot(pointer.clientX - other.clientX, pointer.clientY - other.clientY) || 1;
      const [x0, y0] = this.getPoint(previous), [x1, y1] = this.getPoint(event);
      if (other) this.zoomBy(getDistance(event) / getDistance(previous), this.getPoint(other));
      else if (canDraw && event.buttons === 1) emit("draw", [...start, x1, y1]);
      else if (!canDraw && event.buttons === 2) emit("window", [event.clientX - previous.clientX, event.clientY - previous.clientY]);
      else this.panBy(x0 - x1, y0 - y1);
    });
  }
}

// A form.tools sets a CSS variable for each of its inputs, on its dialog or on <main>.
const getToolScope = (form) => form.closest("dialog, main");
const readTools = (form) => Object.fromEntries($$("input", form).map((input) => [input.name, Number(input.type === "checkbox" ? input.checked : input.value)]));

function setTools(form, values = {}) {
  for (const input of $$("input", form)) {
    if (input.name in values) input[input.type === "checkbox" ? "checked" : "value"] = values[input.name];
  }
  for (const [name, value] of Object.entries(readTools(form))) getToolScope(form).style.setProperty(`--${name}`, value);
}

for (const form of $$(".tools")) {
  const scope = getToolScope(form), forViews = (action) => () => $$("image-view[data-zoom]", scope).forEach(action);
  const createPan = (x, y) => forViews((view) => view.panBy(x / view.viewport.zoom, y / view.viewport.zoom));
  const createToggle = (name) => () => setTools(form, { [name]: Number(!readTools(form)[name]) });
  const zoomIn = forViews((view) => view.zoomBy(1.5)), zoomOut = forViews((view) => view.zoomBy(1 / 1.5));
  const resetView = () => {
    form.reset();
    setTools(form);
    forViews((view) => view.setViewport())();
  };
  $(".zoom-in", form).onclick = zoomIn;
  $(".zoom-out", form).onclick = zoomOut;
  $(".reset", form).onclick = resetView;
  form.oninput = () => setTools(form);
  form.onpointerup = ({ target }) => target.blur(); // Gives the arrow keys back to the page
  scope.addEventListener("window", (event) => {
    const { contrast, brightness } = readTools(form), [x, y] = event.detail;
    setTools(form, { contrast: contrast + x / 100, brightness: brightness - y / 100 });
  });
  bindKeys({
    "+ =": zoomIn, "-": zoomOut, 0: resetView, i: createToggle("invert"), o: createToggle("overlay"),
    "shift+arrowleft": createPan(-0.1, 0), "shift+arrowright": createPan(0.1, 0),
    "shift+arrowup": createPan(0, -0.1), "shift+arrowdown": createPan(0, 0.1),
  }, scope);
}

// A figure is enlarged beside the first of its group, which is what it is compared with.
function enlargeFigure(figure) {
  const [first, second] = $$("figure", figure.closest(".compare")), pair = $("#enlarged .pair"), pageTools = $(".viewer .tools");
  pair.replaceChildren();
  for (const original of [first, figure === first ? second : figure].filter(Boolean)) {
    const view = document.createElement("image-view");
    Object.assign(view.dataset, { view: $("image-view", original).dataset.view, zoom: "" });
    view.toggleAttribute("data-crop", $("image-view", figure).hasAttribute("data-crop"));
    addElement(pair, "figure").append(view, $("figcaption", original).cloneNode(true));
  }
  if (pageTools) setTools($("#enlarged .tools"), readTools(pageTools));
  $("#enlarged").showModal();
}

for (const button of $$(".enlarge")) button.onclick = () => enlargeFigure(button.closest("figure"));
