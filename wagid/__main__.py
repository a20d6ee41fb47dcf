import sys

from wagid.cli.main import main

sys.exit(main())
