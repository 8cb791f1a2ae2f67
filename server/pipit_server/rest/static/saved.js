// A classifier's results as a CSV file.

import { element } from "./dom.js";

const RESULT_COLUMNS = "label,score,warnings,error";

/**
 * Each result is on the row that its input is on, so that the two can be pasted side by side.
 * Hence the gaps, and no header where the input has none.
 */
export function tableCsv(results) {
  const header = `row,first_cell,${RESULT_COLUMNS}`;
  const lines = new Array(results.at(-1).origin.row).fill(header.replace(/[^,]/g, ""));
  const rowsAbove = results[0].origin.row - 1;
  if (rowsAbove) lines[rowsAbove - 1] = header;
  for (const result of results) {
    const { row, first_cell } = result.origin;
    lines[row - 1] = [row, cell(first_cell), ...resultCells(result)].join(",");
  }
  return lines;
}

export function picturesCsv(results) {
  const lines = results.map((result) => [cell(result.file.name), ...resultCells(result)].join(","));
  return [`file,${RESULT_COLUMNS}`, ...lines];
}

export function save(lines, name) {
  // Without the byte order mark, Excel would not read it as UTF-8.
  const file = new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" });
  const link = Object.assign(element("a"), { href: URL.createObjectURL(file), download: name });
  link.click();
  URL.revokeObjectURL(link.href);
}

function resultCells({ label = "", score = "", warnings = [], error }) {
  return [cell(label), score, cell(warnings.join("; ")), cell(error?.message ?? "")];
}

/** A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first. */
function cell(text) {
  const isFormula = /^\s*[=+\-@]/.test(text) && Number.isNaN(Number(text));
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}
