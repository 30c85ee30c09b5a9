const form = $("#filters"), rows = $$("#studies tbody tr"), rowLinks = "#studies tbody a", fields = form.elements;
const readFilters = () => new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
const getReadKey = (study) => `read ${study.key}`;

function describeFinding({ label, call, notRuledOut, isUnreliable }) {
  const title = $(`option[value="${CSS.escape(label)}"]`, fields.finding).text;
  return [title, notRuledOut ? "not ruled out" : call === 0 && "negative", isUnreliable && "unreliable"].filter(Boolean).join(", ");
}

function renderRows() {
  const filters = readFilters(), shownRows = arrangeStudies(worklist, filters), sort = filters.get("sort") ?? "-score";
  $("#studies").dataset.show = fields.show.value;
  $("#studies tbody").replaceChildren();
  for (const { study, index, top, hash } of shownRows) {
    const row = $("#studies tbody").appendChild(rows[index]), hasScore = top && top.score !== null;
    $("a", row).href = formatAddress(study.page, filters, hash);
    $(".number b", row).textContent = hasScore ? top.text : "";
    $(".number small", row).textContent = hasScore ? describeFinding(top) : "";
  }
  for (const heading of $$("[data-sort]")) {
    heading.parentNode.ariaSort = { [heading.dataset.sort]: "ascending", [`-${heading.dataset.sort}`]: "descending" }[sort] ?? null;
  }
  fields.count.value = `${shownRows.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
  $("#empty").hidden = shownRows.length > 0;
  history.replaceState(null, "", `?${filters}`);
}

for (const heading of $$("[data-sort]")) {
  heading.onclick = () => {
    const key = heading.dataset.sort, [first, second] = { name: ["name", "-name"], score: ["", "score"] }[key] ?? [`-${key}`, key];
    fields.sort.value = fields.sort.value === first ? second : first;
    renderRows();
  };
}

// Without a query, the filters are those that the reader last used. `from` names the study that they come from.
const previousPage = query.get("from");
query.delete("from");
for (const [name, value] of query.size ? query : new URLSearchParams(savedState.filters)) {
  if (fields.namedItem(name)) fields.namedItem(name).value = value;
}
// Until the reader sets "Show", choosing a finding shows its positive calls.
let isShowSet = Boolean(fields.show.value) || !$("[value=positive]", fields.show);
form.oninput = ({ target }) => {
  isShowSet ||= target.name === "show";
  if (target.name === "finding" && !isShowSet) fields.show.value = target.value && "positive";
  renderRows();
};
form.onsubmit = (event) => {
  event.preventDefault();
  $(rowLinks)?.focus();
};
$("#studies tbody").onclick = ({ target }) => {
  const link = target.closest("tr")?.querySelector("a");
  if (!link || target === link || !getSelection().isCollapsed) return;
  link.focus({ preventScroll: true });
  link.click();
};
bindKeys({ "j arrowdown": () => moveFocus(rowLinks, 1), "k arrowup": () => moveFocus(rowLinks, -1), "/": () => fields.search.focus() });

const setSharedItems = openSharedStorage((items) => {
  worklist.studies.forEach((study, index) => rows[index].classList.toggle("read", getReadKey(study) in items));
  $("#mark-unread").hidden = !rows.some((row) => row.matches(".read"));
});
$("#mark-unread").onclick = () => {
  if (confirm("Mark all studies as unread?")) setSharedItems(Object.fromEntries(worklist.studies.map((study) => [getReadKey(study), null])));
};
renderRows();
keepState(savedState.filters === String(readFilters()), () => ({ filters: String(readFilters()) }));
rows[worklist.studies.findIndex((study) => study.page === previousPage)]?.querySelector("a").focus();
