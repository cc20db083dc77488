"""Only lists an input folder, which every append must do: python -m benchmarks.listing IN OUT."""

import sys

from transforms.io.listing import list_inputs

if __name__ == "__main__":
    list_inputs([sys.argv[1]], sys.argv[2])
