"""``python -m ppx_hooks`` is the command ``ppx``."""

import sys

from ppx_hooks.cli.main import main

sys.exit(main())
