import sys

from comap_jax.cli.main import main

sys.exit(main())
