"""A table's features all at once. A bad row raises its error."""

from pipit_model.inputs.table_files import TablePart


def encode(table, rows):
    return table.read_rows(rows).whole()


def read_csv(table, data):
    return table.read_part(TablePart.read(data, table.names)).whole()
