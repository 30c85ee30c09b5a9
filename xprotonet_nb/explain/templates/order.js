// The studies that a worklist's query selects, in order. A study's page applies the same query to find its neighbors.
const findingFilters = {
  positive: ({ call }) => call === 1,
  notRuledOut: ({ call, notRuledOut }) => call || notRuledOut,
  borderline: ({ borderline }) => borderline,
  labeled: ({ truth }) => truth,
  errors: ({ call, truth }) => call !== null && truth === 1 - call,
  misses: ({ call, truth }) => truth === 1 && call === 0,
  alarms: ({ call, truth }) => truth === 0 && call === 1,
  hits: ({ call, truth }) => truth === 1 && call === 1,
};

// Positive calls rank above unreliable ones, and those above all others. Within each group the score decides.
const getSuspicion = ({ call, isUnreliable, score }) => (score === null ? null : score + (call ? 2 - isUnreliable : 0));

function arrangeStudies({ labels, studies }, filters) {
  const label = filters.get("finding"), show = filters.get("show"), sort = filters.get("sort") || "-score";
  const search = (filters.get("search") ?? "").trim().toLowerCase();
  const rows = studies.map((study, index) => {
    const findings = study.findings
      .map(([labelIndex, position, text, score, call, borderline, notRuledOut, truth, isUnreliable]) => (
        { label: labels[labelIndex], position, text, score, call, borderline, notRuledOut, truth, isUnreliable }))
      .filter((finding) => !label || finding.label === label);
    const calls = findings.filter(findingFilters.positive).length, filter = findingFilters[show];
    const [top] = findings.filter(filter ?? Boolean).sort((a, b) => getSuspicion(b) - getSuspicion(a));
    const studyFilters = { negative: !calls && findings.some(({ call }) => call === 0), doubted: study.doubted };
    return {
      study, index, top, isShown: filter ? top : (studyFilters[show] ?? true),
      hash: top && (label || filter) ? `#finding-${top.position}` : "",
      name: index, score: top ? getSuspicion(top) : null, calls, errors: findings.filter(findingFilters.errors).length,
    };
  });
  const key = sort.replace("-", ""), sign = sort.startsWith("-") ? -1 : 1;
  return rows
    .filter((row) => row.isShown && row.study.name.toLowerCase().includes(search))
    .sort((a, b) => (a[key] === null) - (b[key] === null) || sign * (a[key] - b[key]) || b.score - a.score);
}

const formatAddress = (page, parameters, hash = "") => `${encodeURIComponent(page)}?${parameters}${hash}`;
