// The weights of search results. Most people look for a recipe, and few for the changelog.
var Scorer = {
  score: ([page, , , , score]) => {
    if (/^(CHANGELOG|CONTRIBUTING|examples\/|docs\/file-format)/.test(page)) return score - 5;
    return page.startsWith("docs/") ? score + 2 : score;
  },
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
