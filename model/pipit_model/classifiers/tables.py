"""The public names of the column types."""

from pipit_model.inputs.tables import CategoryColumn, NumberColumn

__all__ = ["CategoryColumn", "NumberColumn"]
