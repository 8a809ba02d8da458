"""`python -m blockhaul.kubernetes.mover`"""

import sys

from blockhaul.kubernetes.mover.run import main

if __name__ == "__main__":
    sys.exit(main())
