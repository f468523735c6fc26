import sys

from op_test_base.cli.main import main

sys.exit(main())
