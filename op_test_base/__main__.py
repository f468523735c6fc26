import sys

from op_test_base.runner.cli import main

sys.exit(main())
