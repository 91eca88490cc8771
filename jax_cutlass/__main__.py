import sys

from jax_cutlass._demo import main

if __name__ == "__main__":
    sys.exit(main())
