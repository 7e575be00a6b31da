import sys

from longfold.cli import main

sys.exit(main())
