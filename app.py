"""`python app.py` starts the page, here or on a Space."""

# Each job's process imports this file again, and must not start a server or import Gradio.
if __name__ == "__main__":
    import sys
    from pathlib import Path

    # A Space installs the requirements but never this package.
    sys.path[:0] = [str(Path(__file__).resolve().parent / root) for root in ("core", "ui")]

    from bitkiln_ui.cli import main

    sys.argv.insert(1, "serve")
    main()
