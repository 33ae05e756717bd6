"""The `tvm-attn` command. Each subcommand has `add_arguments`, `run` and `show`."""
