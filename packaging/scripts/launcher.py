#!@PYTHON@ -BIS
"""Runs the packaged wagid. The flags above keep the environment and .pth files from changing its imports."""

import os
import site
import sys

home = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "lib", "wagid")
current = os.path.join(home, "current")
# The link is resolved now, so that this process and its workers keep their release during an upgrade.
sys.path.append(os.path.realpath(current) if os.path.isdir(current) else os.path.join(home, "package"))
# For hooks. These come last and so cannot replace a library that wagid brings.
sys.path += ["/usr/local/lib/wagid", *site.getsitepackages()]

from wagid.cli.main import main  # noqa: E402

sys.exit(main())
