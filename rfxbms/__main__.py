"""`python -m rfxbms`."""

import sys

from rfxbms.cli.main import main

sys.exit(main())
