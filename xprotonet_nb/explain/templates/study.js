// The hash names what is on show: #finding-N, or #prototype-N for one of a finding's matches.
const radiograph = $("#radiograph"), tools = $(".viewer .tools"), findingLinks = $$(".findings a");
const findTarget = (hash) => $$("[data-hash]").find((element) => element.dataset.hash === hash);

function chooseMatch(match) {
  const section = match.closest(".finding"), tabs = $$(".tabs button", section);
  $$(".match", section).forEach((other, index) => {
    other.hidden = other !== match;
    tabs[index].ariaPressed = other === match;
  });
  $(".printed", section).showOverlay(match.dataset.view);
}

function selectTarget(target) {
  if (!target) return;
  if (target.matches(".match")) chooseMatch(target);
  const section = target.closest(".finding"), shown = $(".match:not([hidden])", section) ?? section, isNew = !section.matches(".current");
  for (const other of $$(".finding")) other.classList.toggle("current", other === section);
  for (const link of findingLinks) link.ariaCurrent = link.hash === section.dataset.hash ? "true" : null;
  $(".findings [aria-current]").closest("details")?.setAttribute("open", "");
  radiograph.showOverlay(shown.dataset.view);
  if (isNew) radiograph.centerOnCrop(radiograph.viewport.zoom);
  $(".legend b").textContent = $(".findings [aria-current] .label").textContent;
  history.replaceState(null, "", shown.dataset.hash);
}

function stepFinding(step) {
  const link = findingLinks[findingLinks.findIndex((other) => other.ariaCurrent) + step];
  link?.click();
  link?.focus({ preventScroll: true });
  link?.scrollIntoView({ block: "nearest" });
}

for (const link of findingLinks) {
  link.onclick = (event) => {
    event.preventDefault();
    selectTarget(findTarget(link.hash));
  };
}
for (const tab of $$(".tabs button")) tab.onclick = () => selectTarget(findTarget(tab.value));
$("#show-keys").onclick = () => $("#keys").showModal();
const createClick = (selector) => () => $(selector)?.click();
bindKeys({
  "j arrowdown": () => stepFinding(1), "k arrowup": () => stepFinding(-1),
  "n arrowright": createClick("#next"), "p arrowleft": createClick("#previous"), "w b": createClick("#list"),
  c: createClick(".current .match:not([hidden]) .enlarge"), v: createClick(".current .match:not([hidden]) .verdict-link"),
  "?": createClick("#show-keys"),
  ...Object.fromEntries([..."123456789"].map((digit) => [digit, createClick(`.current .tabs button:nth-child(${digit})`)])),
});

// Next and Previous follow the list that the reader came from: `list` in the query, or else the worklist.
function listStudies() {
  if (query.has("list")) return query.getAll("list").map((page) => ({ study: { page }, hash: `#${query.get("hash")}` }));
  if (typeof worklist === "undefined") return [];
  const rows = arrangeStudies(worklist, query);
  return rows.some(isThisStudy) ? rows : arrangeStudies(worklist, new URLSearchParams());
}
const isThisStudy = (row) => row.study.page === study.page;
const listRows = listStudies(), listIndex = listRows.findIndex(isThisStudy);
const returnQuery = new URLSearchParams([...query, ["from", study.page]]);
if (listIndex >= 0) {
  $("#position").textContent = `${listIndex + 1} of ${listRows.length}`;
  for (const [link, row] of [[$("#previous"), listRows[listIndex - 1]], [$("#next"), listRows[listIndex + 1]]]) {
    if (row) link.href = formatAddress(row.study.page, query, row.hash);
  }
}
if (query.has("list")) Object.assign($("#list"), { href: formatAddress(query.get("listPage"), ""), textContent: query.get("listTitle") });
else $("#list").search = returnQuery;
for (const link of $$(".verdict-link")) link.search = returnQuery;

// Names and verdicts from the prototypes' page
openSharedStorage((items) => {
  for (const [index, { name, verdict, replace }] of Object.entries(items[`verdicts ${study.model}`] ?? {})) {
    for (const element of $$(`[data-name="${index}"]`)) element.textContent = name ? ` “${name}”` : "";
    for (const element of $$(`[data-rejected="${index}"]`)) element.hidden = verdict !== "reject" && !replace;
  }
}, () => ({ [`read ${study.key}`]: true }));

addEventListener("beforeprint", () => {
  const closed = $$(".finding-lists details:not([open])"), setOpen = (open) => closed.forEach((details) => (details.open = open));
  setOpen(true);
  addEventListener("afterprint", () => setOpen(false), { once: true });
});
addEventListener("hashchange", () => selectTarget(findTarget(location.hash)));

const requestedTarget = findTarget(location.hash), savedTarget = findTarget(savedState.hash);
const isReturn = "viewport" in savedState && (!requestedTarget || requestedTarget.contains(savedTarget ?? null));
if (isReturn) savedState.matches.map(findTarget).filter(Boolean).forEach(chooseMatch);
selectTarget((isReturn ? savedTarget : requestedTarget) ?? $(".finding.first"));
if (isReturn) {
  radiograph.setViewport(savedState.viewport.x, savedState.viewport.y, savedState.viewport.zoom);
  setTools(tools, savedState.tools);
}
keepState(isReturn, () => ({
  hash: location.hash,
  matches: $$(".match:not([hidden])").map((match) => match.dataset.hash),
  viewport: radiograph.viewport,
  tools: readTools(tools),
}));
