"""`python -m bitkiln_ui` is the `bitkiln` command."""

from bitkiln_ui.cli import main

if __name__ == "__main__":
    main()
