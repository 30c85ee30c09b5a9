$("#save").onclick = () => {
  writeWork(); // Collects the patients that other reviews have shown
  const text = JSON.stringify({ generator: "xprotonet_nb", model: model.id, reviewed: [...reviewed], ...work }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: "verdicts.json" }).click();
  savedSnapshot = undoHistory.snapshot;
};

// Throw an InputError for what `edit` would refuse, and return the file's boxes.
class InputError extends Error {}

function checkFile({ generator, model: modelId, prototypes, boxes = [], reviewed: patientLists = [] }) {
  const check = (condition, message = "it is not a file of verdicts") => {
    if (!condition) throw new InputError(message);
  };
  const isObject = (value) => value instanceof Object && !Array.isArray(value);
  check(generator === "xprotonet_nb" && modelId && isObject(prototypes));
  check(modelId === model.id, "it is about another model");
  const drawnBoxes = [...boxes];
  for (const [index, entry] of Object.entries(prototypes)) {
    check(cards.some((card) => card.dataset.number === index), `the model has no prototype ${index}`);
    const { name = "", comment = "", verdict = "", replace = null, ...unknownFields } = entry;
    const hasTexts = typeof name === "string" && typeof comment === "string" && ["keep", "reject", ""].includes(verdict);
    check(isObject(entry) && hasTexts && !Object.keys(unknownFields).length, `its entry for prototype ${index} is damaged`);
    if (replace !== null) drawnBoxes.push(replace);
  }
  for (const { label } of boxes) check(model.labels.includes(label), `the model has no finding ${label}`);
  for (const entry of drawnBoxes) {
    check(model.takesBoxes, "this kind of model can't learn from boxes");
    check(typeof entry.image === "string" && isValidBox(entry.box), "one of its boxes is damaged");
    const { width = Infinity, height = Infinity } = images[views[findCandidate(entry.image)?.view]?.image] ?? {};
    check(entry.box[2] <= width && entry.box[3] <= height, `${describeBox(entry)} lies outside that image`);
  }
  for (const [{ sources }, digests] of patientLists.map((text) => JSON.parse(text))) check(sources.every(({ patients }) => isObject(patients)) && isObject(digests));
  check(Object.keys(prototypes).length || boxes.length, "it holds no verdicts");
  return drawnBoxes;
}

// List what the file would change. A change conflicts if the reader has set that part of the verdict to something else.
const verdictParts = {
  name: ({ name }) => [`“${name}”`, { name }],
  comment: ({ comment }) => [`“${comment}”`, { comment }],
  verdict: ({ verdict, replace }) => [replace ? `replace it with ${describeBox(replace)}` : verdict, { verdict, replace }],
};

function listChanges(prototypes) {
  return cards.flatMap((card) => Object.entries(verdictParts).flatMap(([part, read]) => {
    const defaults = getDefaultVerdict(card), [defaultText] = read(defaults), [localText] = read(getVerdict(card));
    const [fileText, values] = read({ ...defaults, ...prototypes[card.dataset.number] });
    if ([defaultText, localText].includes(fileText)) return [];
    return { card, part, values, localText, fileText, isConflict: localText !== defaultText };
  }));
}

// Resolve to the changes that the reader accepts, or to null if they cancel.
async function resolveConflicts(changes) {
  const dialog = $("#conflicts"), list = $("div", dialog);
  if (!changes.some((change) => change.isConflict)) return changes;
  list.replaceChildren();
  const fileChoices = changes.map(({ card, part, localText, fileText, isConflict }, index) => {
    if (!isConflict) return { checked: true };
    const group = addElement(list, "fieldset");
    addElement(group, "legend", { textContent: `${model.titles[card.dataset.label]}, prototype ${card.dataset.number}: ${part}` });
    return [`Yours: ${localText}`, `The file's: ${fileText}`].map((text, position) => {
      const label = addElement(group, "label", { textContent: text });
      return label.insertAdjacentElement("afterbegin", addElement(label, "input", { type: "radio", name: index, checked: !position }));
    })[1];
  });
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  return dialog.returnValue === "merge" ? changes.filter((_, index) => fileChoices[index].checked) : null;
}

async function loadFile(file) {
  let content, drawnBoxes;
  try {
    content = JSON.parse(await file.text());
    drawnBoxes = checkFile(content);
  } catch (error) {
    return `${file.name} was not loaded: ${error instanceof InputError ? error.message : "it is not a file of verdicts"}.`;
  }
  const changes = await resolveConflicts(listChanges(content.prototypes)), boxCount = work.boxes.length;
  if (!changes) return `${file.name} was not loaded.`;
  for (const patients of content.reviewed ?? []) reviewed.add(patients);
  applyChange(`loading ${file.name}`, () => {
    for (const { card, values } of changes) setVerdict(card, values);
    addBoxes(content.boxes ?? []);
  });
  const unknownImages = [...new Set(drawnBoxes.map(({ image }) => image).filter((image) => !findCandidate(image)))];
  const warning = unknownImages.length ? ` This page can't check the boxes on ${unknownImages.join(", ")}, which must be training images.` : "";
  return `Merged ${file.name}. Changes: ${changes.length}. New boxes: ${work.boxes.length - boxCount}.${warning}`;
}

const fileInput = $("#verdicts input");
$("#load").onclick = () => fileInput.click();
fileInput.onchange = async () => {
  const [file] = fileInput.files;
  if (file) showStatus(await loadFile(file));
  fileInput.value = "";
};
