import sys

from tokenlane.cli import main

sys.exit(main())
