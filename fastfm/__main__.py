import sys

from fastfm.cli import main

sys.exit(main())
