// The reader's work is kept in the browser under the model's id, in the form that `xprotonet edit --verdicts` reads.
const cards = $$(".prototype"), storageKeys = { prototypes: `xprotonet verdicts ${model.id}`, boxes: `xprotonet boxes ${model.id}` };
const reviewed = new Set(model.reviewed); // The held-out patients shown so far; no undo removes one
let work = { prototypes: {}, boxes: [] }, isStored = true, savedSnapshot = null;
let undoHistory = savedState.undoHistory ?? {}; // The stacks `undo` and `redo`, and the `snapshot` that they start from

const findCandidate = (image, candidates = model.candidates.flat()) => candidates.find((candidate) => candidate.image === image);
const getLabelBoxes = (labelIndex) => work.boxes.filter((entry) => entry.label === model.labels[labelIndex]);
const getVerdict = (card) => ({ ...getDefaultVerdict(card), ...work.prototypes[card.dataset.number] });
const describeBox = ({ image, box }) => `the box ${box.join(", ")} on ${findCandidate(image)?.name ?? image}`;
const showStatus = (text) => ($("#status").textContent = text);
const isValidBox = (box) => Array.isArray(box) && box.length === 4 && box.every((edge) => Number.isFinite(edge) && edge >= 0)
  && box[2] >= box[0] + 2 && box[3] >= box[1] + 2;

function getDefaultVerdict(card) {
  const fields = $("form", card).elements;
  return { name: fields.name.defaultValue, verdict: "", comment: fields.comment.defaultValue, replace: null };
}

function renderCard(card) {
  const { verdict, replace, ...texts } = getVerdict(card), fields = $("form", card).elements;
  for (const [name, text] of Object.entries(texts)) if (fields[name].value !== text) fields[name].value = text;
  card.dataset.verdict = replace ? "replace" : verdict;
  for (const button of $$("button[value]", card)) button.ariaPressed = button.value === card.dataset.verdict;
  const view = $(".replacement image-view", card), candidate = replace && findCandidate(replace.image);
  $(".replacement", card).hidden = !replace;
  $(".replacement span", card).textContent = replace ? `To be replaced by ${describeBox(replace)}.` : "";
  view.hidden = !candidate;
  if (!candidate) return;
  view.showView(candidate.view);
  view.setDrawnBoxes([replace.box]);
}

function renderWork() {
  cards.forEach(renderCard);
  const [kept, rejected, replaced] = ["keep", "reject", "replace"].map((verdict) => $$(`.prototype[data-verdict=${verdict}]`).length);
  $("#tally").textContent = `${kept} kept, ${rejected} rejected and ${replaced} replaced, of ${cards.length}. Boxes: ${work.boxes.length}`;
  for (const button of $$(".draw-boxes")) button.nextElementSibling.textContent = `${getLabelBoxes(button.dataset.label).length} drawn`;
  for (const name of ["undo", "redo"]) {
    Object.assign($(`#${name}`), { disabled: !undoHistory[name].length, title: undoHistory[name].at(-1)?.description ?? "" });
  }
  $("#save").disabled = !Object.keys(work.prototypes).length && !work.boxes.length;
  const unscored = model.titles.filter((_, index) => {
    const labelCards = $$(`.prototype[data-label="${index}"]`);
    return labelCards.length && labelCards.every((card) => card.dataset.verdict === "reject");
  });
  const warnings = unscored.length ? [`With all its prototypes rejected, the new model would have no score for ${unscored.join(", ")}.`] : [];
  if (!isStored) warnings.push("This browser won't keep verdicts, so save them before you leave the page.");
  $("#warning").textContent = warnings.join(" ");
}

function readWork() {
  for (const [name, key] of Object.entries(storageKeys)) {
    if (isStored) work[name] = tryStorage(() => JSON.parse(localStorage.getItem(key))) ?? work[name];
  }
  const snapshot = JSON.stringify(work);
  if (undoHistory.snapshot !== snapshot) undoHistory = { undo: [], redo: [], snapshot }; // An undo would discard another tab's change
  renderWork();
}

function writeWork() {
  undoHistory.snapshot = JSON.stringify(work);
  isStored = tryStorage(() => {
    const reviewedKey = `xprotonet reviewed ${model.id}`;
    for (const patients of JSON.parse(localStorage.getItem(reviewedKey)) ?? []) reviewed.add(patients);
    localStorage.setItem(reviewedKey, JSON.stringify([...reviewed]));
    for (const [name, key] of Object.entries(storageKeys)) localStorage.setItem(key, JSON.stringify(work[name]));
    return true;
  });
  renderWork();
  shareVerdicts();
}

// Every change goes through here, so that it can be undone. Consecutive keystrokes in one field are one change.
function applyChange(description, change, isKeystroke = false) {
  const { undo, snapshot } = undoHistory, continuesTyping = isKeystroke && undo.at(-1)?.description === description;
  change();
  undoHistory = { undo: continuesTyping ? undo : [...undo.slice(-99), { description, snapshot }], redo: [] };
  showStatus("");
  writeWork();
}

for (const [source, target, verb] of [["undo", "redo", "Undid"], ["redo", "undo", "Redid"]]) {
  $(`#${source}`).onclick = () => {
    const { description, snapshot } = undoHistory[source].pop();
    undoHistory[target].push({ description, snapshot: undoHistory.snapshot });
    work = JSON.parse(snapshot);
    showStatus(`${verb} ${description}.`);
    writeWork();
  };
}

function setVerdict(card, values) {
  work.prototypes[card.dataset.number] = { ...getVerdict(card), ...values };
}

function addBoxes(entries) {
  work.boxes = [...new Map([...work.boxes, ...entries].map(({ label, image, box }) => [`${label} ${image} ${box}`, { label, image, box }])).values()];
}

for (const card of cards) {
  const form = $("form", card), title = `prototype ${card.dataset.number}`;
  const decide = (verdict) => {
    const { replace } = getVerdict(card);
    if (replace && !confirm(`Remove ${describeBox(replace)}, which you drew to replace ${title}?`)) return;
    applyChange(`the verdict on ${title}`, () => setVerdict(card, { verdict, replace: null }));
  };
  form.oninput = ({ target }) => applyChange(`the ${target.name} of ${title}`, () => setVerdict(card, { [target.name]: target.value }), true);
  form.onsubmit = (event) => event.preventDefault();
  form.onkeydown = ({ key }) => key === "Escape" && card.focus();
  for (const button of $$("button[value]", form)) button.onclick = () => decide(card.dataset.verdict === button.value ? "" : button.value);
  $(".replacement button", card).onclick = () => decide("");
}

const getSharedItems = () => ({ [`verdicts ${model.id}`]: Object.fromEntries(cards.map((card) => [card.dataset.number, getVerdict(card)])) });
const shareVerdicts = model.hasStudies ? openSharedStorage(() => {}, getSharedItems) : () => {};
for (const name of ["storage", "pageshow"]) addEventListener(name, readWork); // The same page may be open in another tab
addEventListener("beforeunload", (event) => {
  if (!isStored && undoHistory.undo.length && savedSnapshot !== undoHistory.snapshot) event.preventDefault();
});
readWork();
writeWork();

// The link back to the study that the reader came from, in the bar and in the card that they came to see
const previousStudy = typeof worklist !== "undefined" && worklist.studies.find((study) => study.page === query.get("from"));
if (previousStudy) {
  query.delete("from");
  Object.assign($("#back"), { hidden: false, textContent: `‹ Back to ${previousStudy.name}`, href: formatAddress(previousStudy.page, query) });
  const card = cards.find(({ id }) => `#${id}` === location.hash);
  card?.prepend(Object.assign($("#back").cloneNode(true), { id: "" }));
}
bindKeys({
  j: () => moveFocus(".prototype", 1), k: () => moveFocus(".prototype", -1),
  b: () => $("#back").click(), s: () => $("#save").click(), u: () => $("#undo").click(),
});
keepState(!location.hash, () => ({ undoHistory }));
