"""The public names of the column types."""

from pipit_model.inputs.columns import CategoryColumn, DateColumn, NumberColumn

__all__ = ["CategoryColumn", "DateColumn", "NumberColumn"]
