"""`python -m alkajit` is the `alkajit` command."""

import sys

from .cli.main import main

sys.exit(main())
