import sys

from d2_ddp_guard.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
