"""`python -m tvm_attn` is the `tvm-attn` command."""

from tvm_attn.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
