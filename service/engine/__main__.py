"""Started by the supervisor, with the descriptors of its socket and of the shared memory."""

import sys

from service.engine.process import main

sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
