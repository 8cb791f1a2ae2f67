// Rows that were copied from a spreadsheet or a CSV file, as the cells of a model's columns.

const MOST_EXTRA = 20;

/**
 * The `rows`, or a `fault` if they do not fit. Each has its `cells`, its `origin` in the text, and
 * the `extra` values that belong to no column, such as a label or an id.
 * Gives null for one line that is not a whole row.
 */
export function pastedRows(text, columns) {
  const mayHaveCommas = columns.length > 1 || nameKey(text).includes(nameKey(columns[0].name));
  const mark = ["\t", ";"].find((candidate) => text.includes(candidate)) ?? (mayHaveCommas ? "," : "\t");
  const lines = split(text, mark).filter(({ values }) => values.some(Boolean));
  if (!lines.length) return null;
  const width = lines[0].values.length;
  const named = columns.map(({ name }) => placeOf(name, lines[0].values));
  const hasHeader = lines.length > 1 && !named.includes(-1);
  const isWholeRow = hasHeader || (width >= columns.length && width <= columns.length + MOST_EXTRA);
  if (lines.length === 1 && (columns.length < 2 || !isWholeRow)) return null;
  if (!isWholeRow) return { fault: `The pasted rows have ${width} cells, and the model takes ${columns.length}.` };
  const body = hasHeader ? lines.slice(1) : lines;
  const uneven = body.length > 1 && body.find(({ values }) => values.length !== width);
  if (uneven) return { fault: `Pasted row ${uneven.row} has ${uneven.values.length} cells, and the first has ${width}.` };
  const places = hasHeader ? named : bestPlaces(body, columns);
  const rows = body.map(({ row, values }) => ({
    cells: places.map((at) => values[at] ?? ""),
    extra: values.filter((_, at) => !places.includes(at)),
    origin: { row, first_cell: values[0] },
  }));
  return { rows };
}

/** Equal for `Body Mass` and `body_mass`, as in the header of a file. */
const nameKey = (name) => name.normalize("NFKC").replaceAll("_", " ").toLowerCase();

function placeOf(name, header) {
  return header.includes(name) ? header.indexOf(name) : header.map(nameKey).indexOf(nameKey(name));
}

/** Each row's number and values. A quoted value may span lines. */
function split(text, mark) {
  const value = new RegExp(`(?:"((?:[^"]|"")*)"|([^${mark}\\r\\n]*))(${mark}|\\r\\n?|\\n|$)`, "g");
  const lines = [[]];
  for (const [, quoted, bare, end] of text.matchAll(value)) {
    lines.at(-1).push(quoted?.replaceAll('""', '"') ?? bare.trim());
    if (end !== mark) lines.push([]);
  }
  return lines.map((values, at) => ({ row: at + 1, values }));
}

/** The places, in order, whose values best fit the columns. In a tie, the last ones are left out. */
function bestPlaces(lines, columns) {
  const fitAt = (at, column) => lines.reduce((sum, { values }) => sum + fit(values[at], column), 0);
  // For each number of values that have been passed over, the best choice so far.
  let best = Array.from({ length: lines[0].values.length - columns.length + 1 }, () => ({ fit: 0, kept: [] }));
  for (const [at, column] of columns.entries()) {
    let before = best[0];
    best = best.map((choice, passed) => {
      if (choice.fit > before.fit) before = choice;
      return { fit: before.fit + fitAt(at + passed, column), kept: [...before.kept, at + passed] };
    });
  }
  return best.reduce((a, b) => (b.fit > a.fit ? b : a)).kept;
}

function fit(value, { type, categories, least = -Infinity, most = Infinity }) {
  if (value === "") return 1;
  if (type === "category") return categories?.includes(value) ? 2 : 0;
  if (type === "date") return /\d[-/.]\d/.test(value) ? 2 : 0;
  const number = Number(value.replace(",", "."));
  return Number.isNaN(number) ? 0 : 1 + (least <= number && number <= most);
}
