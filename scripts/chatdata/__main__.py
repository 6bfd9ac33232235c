import sys

from chatdata.cli import main

sys.exit(main(sys.argv[1:]))
