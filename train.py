import sys

if __name__ == "__main__":
    # Each reward process runs this file's top level again, and needs none of this.
    from nemo_rl_lite.cli import main

    sys.exit(main())
