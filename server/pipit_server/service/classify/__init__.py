"""Classifiers in the front end: rows and pictures in, scores out."""
