// The dialog has two modes. With `drawing.card` it edits that prototype's replacement, and keeps a draft for each image.
// Without, every finished box is stored as a training box.
const drawingDialog = $("#drawing"), canvas = $("#drawing > image-view"), cornerInputs = $$("#drawing .corners input");
let drawing;

function renderDrawing(message = "") {
  const { candidate, candidates, labelIndex, card, box } = drawing, labelBoxes = card ? [] : getLabelBoxes(labelIndex);
  const imageBoxes = [...labelBoxes.filter((entry) => entry.image === candidate.image).map((entry) => entry.box), box].filter(Boolean);
  const position = `${candidate.name}, image ${candidates.indexOf(candidate) + 1} of ${candidates.length}.`;
  canvas.setDrawnBoxes(imageBoxes);
  $("#drawing .corners .note").textContent = card ? position : `${position} Boxes: ${labelBoxes.length}. ${message}`;
  $("#drawing [value=use]").disabled = !isValidBox(box);
  $("#undo-box").disabled = !labelBoxes.length;
  $("#next-image").textContent = `${imageBoxes.length ? "Next" : "Skip"} (Enter)`;
}

function setBox(box, isTyped = false) {
  const edges = box?.map((edge, index) => clamp(Math.round(edge) || 0, 0, canvas.getExtent(index)));
  drawing.box = edges && [Math.min, Math.max].flatMap((getEnd) => [0, 1].map((axis) => getEnd(edges[axis], edges[axis + 2])));
  drawing.drafts.set(drawing.candidate.image, drawing.box);
  if (!isTyped) cornerInputs.forEach((input, index) => (input.value = drawing.box?.[index] ?? ""));
  renderDrawing();
}
const setFractions = (box) => setBox(box.slice(0, 4).map((edge, index) => edge * canvas.getExtent(index)));

function storeBox() {
  if (drawing.card || !isValidBox(drawing.box)) return;
  const entry = { label: model.labels[drawing.labelIndex], image: drawing.candidate.image, box: drawing.box };
  applyChange(describeBox(entry), () => addBoxes([entry]));
  setBox();
}

function showCandidate(candidate) {
  storeBox();
  drawing.candidate = candidate;
  canvas.showView(candidate.view);
  $$("#drawing .strip button").forEach((button, index) => (button.ariaPressed = drawing.candidates[index] === candidate));
  $("#drawing .strip [aria-pressed=true]").scrollIntoView({ block: "nearest", inline: "nearest" });
  $("#true-box").hidden = !views[candidate.view].boxes.length;
  setBox(drawing.drafts.get(candidate.image));
}

function showNextCandidate() {
  const next = drawing.candidates[drawing.candidates.indexOf(drawing.candidate) + 1];
  if (next) showCandidate(next);
  else drawingDialog.close();
}

function removeLastBox() {
  storeBox();
  const last = getLabelBoxes(drawing.labelIndex).at(-1);
  if (drawing.card || !last) return;
  applyChange(`removing ${describeBox(last)}`, () => work.boxes.splice(work.boxes.indexOf(last), 1));
  showCandidate(findCandidate(last.image, drawing.candidates) ?? drawing.candidate);
  renderDrawing(`Removed ${describeBox(last)}.`);
  $("#next-image").focus();
}

function openDrawing(labelIndex, card) {
  const candidates = model.candidates[labelIndex], replace = card && getVerdict(card).replace, strip = $("#drawing .strip");
  drawing = { card, labelIndex, candidates, replace, drafts: new Map(replace ? [[replace.image, replace.box]] : []) };
  strip.replaceChildren();
  for (const candidate of candidates) {
    const button = addElement(strip, "button", { title: candidate.name, onclick: () => showCandidate(candidate) });
    addElement(button, "image-view").showView(candidate.view);
  }
  for (const group of $$("#drawing [data-mode]")) group.hidden = group.dataset.mode !== (card ? "replace" : "boxes");
  $("#drawing b").textContent = `${model.titles[labelIndex]}: ${card ? `replace prototype ${card.dataset.number}` : "boxes to train on"}.`;
  const lastIndex = candidates.findLastIndex(({ image }) => getLabelBoxes(labelIndex).some((entry) => entry.image === image));
  drawingDialog.showModal();
  showCandidate((card ? findCandidate(replace?.image, candidates) : candidates[lastIndex + 1]) ?? candidates[0]);
  if (!card) $("#next-image").focus();
}

// Ask before any of the replacement's drafts, or its stored box, is discarded in favor of `survivor`.
function confirmDiscard(survivor) {
  const drafts = [...drawing.drafts].map(([image, box]) => ({ image, box }));
  const discarded = new Set([...drafts, drawing.replace].filter((entry) => isValidBox(entry?.box)).map(describeBox));
  discarded.delete(survivor && describeBox(survivor));
  return !drawing.card || !discarded.size || confirm(`Discard ${[...discarded].join(" and ")}?`);
}

for (const button of $$(".replace")) button.onclick = () => openDrawing(button.closest(".prototype").dataset.label, button.closest(".prototype"));
for (const button of $$(".draw-boxes")) button.onclick = () => openDrawing(button.dataset.label);
canvas.addEventListener("draw", ({ detail: [x0, y0, x1, y1] }) => {
  const { width, height } = canvas.layers.getBoundingClientRect();
  const isDrag = Math.min(Math.abs(x1 - x0) * width, Math.abs(y1 - y0) * height) >= 4; // In screen pixels
  if (isDrag) setFractions([x0, y0, x1, y1]);
});
canvas.addEventListener("pointerdown", storeBox);
canvas.addEventListener("pointerup", storeBox);
for (const input of cornerInputs) input.oninput = () => setBox(cornerInputs.map((corner) => corner.valueAsNumber), true);
$("#true-box").onclick = () => {
  storeBox();
  if (isValidBox(drawing.box) && !confirm("Discard the box that you drew on this image?")) return;
  setFractions(views[drawing.candidate.view].boxes[0]);
  storeBox();
  $(drawing.card ? "#drawing [value=use]" : "#next-image").focus();
};
$("#next-image").onclick = showNextCandidate;
$("#undo-box").onclick = removeLastBox;
$("#drawing [value=use]").onclick = () => {
  const replace = { image: drawing.candidate.image, box: drawing.box };
  if (!confirmDiscard(replace)) return false;
  applyChange(describeBox(replace), () => setVerdict(drawing.card, { verdict: "", replace }));
};
$("#drawing [value=cancel]").onclick = () => confirmDiscard(drawing.replace);
drawingDialog.onclose = storeBox;
bindKeys({ u: removeLastBox }, drawingDialog);
addEventListener("keydown", (event) => {
  if (!drawingDialog.open) return;
  if (event.key === "Escape" && !confirmDiscard(drawing.replace)) event.preventDefault(); // A second cancel event can't be prevented
  if (event.key !== "Enter" || drawing.card || event.repeat || event.target.matches("button")) return;
  event.preventDefault();
  showNextCandidate();
});
