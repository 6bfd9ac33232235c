import signal
import sys

from chatdata.cli import main

# As an exception, so that the workers are ended and the unfinished shards removed.
signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
sys.exit(main(sys.argv[1:]))
