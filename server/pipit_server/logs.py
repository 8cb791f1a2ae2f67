"""Logging for both processes."""

import logging


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("pipit_model", "pipit_server"):
        logging.getLogger(package).setLevel(logging.INFO)
