"""`python -m ms_dispatch` is the `ms-dispatch` command."""

import sys

from ms_dispatch.cli import main

sys.exit(main())
