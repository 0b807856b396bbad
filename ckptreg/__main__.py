import sys

from ckptreg.cli.main import main

sys.exit(main())
