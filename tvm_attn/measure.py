"""`python -m tvm_attn.measure DIR` times exported candidates on this GPU."""

import sys

from tvm_attn.tuning.measure import main

if __name__ == "__main__":
    sys.exit(main())
