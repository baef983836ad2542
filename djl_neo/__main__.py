import sys

from djl_neo.cli import main

if __name__ == "__main__":
    sys.exit(main())
