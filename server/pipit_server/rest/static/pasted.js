// A line that was copied from a spreadsheet or a CSV file, as the cells of a model's columns.

const MOST_EXTRA = 20;

/**
 * The `cells`, and the `extra` values that belong to no column, such as a label or an id.
 * Gives null if the text is not a whole row.
 */
export function pastedRow(text, columns) {
  const lines = text.split(/\r?\n/).filter((line) => line.trim());
  const mark = ["\t", ";"].find((candidate) => text.includes(candidate)) ?? ",";
  const [first = [], second] = lines.slice(0, 2).map((line) => split(line, mark));
  const places = columns.map(({ name }) => first.indexOf(name));
  if (second && !places.includes(-1)) {
    return { cells: places.map((at) => second[at] ?? ""), extra: second.filter((_, at) => !places.includes(at)) };
  }
  const surplus = first.length - columns.length;
  return columns.length < 2 || surplus < 0 || surplus > MOST_EXTRA ? null : aligned(first, columns);
}

function split(line, mark) {
  const cells = `${mark}${line}`.matchAll(new RegExp(`${mark}(?:"((?:[^"]|"")*)"|([^${mark}]*))`, "g"));
  return [...cells].map(([, quoted, bare]) => quoted?.replaceAll('""', '"') ?? bare.trim());
}

/** Keeps the values, in order, that best fit the columns. In a tie, the last ones are left out. */
function aligned(values, columns) {
  // For each number of values that have been passed over, the best choice so far.
  let best = Array.from({ length: values.length - columns.length + 1 }, () => ({ fit: 0, kept: [] }));
  for (const [at, column] of columns.entries()) {
    let before = best[0];
    best = best.map((choice, passed) => {
      if (choice.fit > before.fit) before = choice;
      return { fit: before.fit + fit(values[at + passed], column), kept: [...before.kept, at + passed] };
    });
  }
  const { kept } = best.reduce((a, b) => (b.fit > a.fit ? b : a));
  return { cells: kept.map((at) => values[at]), extra: values.filter((_, at) => !kept.includes(at)) };
}

function fit(value, { type, categories, least = -Infinity, most = Infinity }) {
  if (value === "") return 1;
  if (type === "category") return categories?.includes(value) ? 2 : 0;
  if (type === "date") return /\d[-/.]\d/.test(value) ? 2 : 0;
  const number = Number(value.replace(",", "."));
  return Number.isNaN(number) ? 0 : 1 + (least <= number && number <= most);
}
