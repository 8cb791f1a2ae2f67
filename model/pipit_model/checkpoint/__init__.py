"""Finds and reads the files of any kind of model. Only reading tensors needs torch."""
