"""`python -m pipit_server` is the `pipit` command."""

import sys

from pipit_server.cli.main import main

sys.exit(main())
