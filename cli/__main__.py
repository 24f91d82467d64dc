"""`python -m ctaflow.cli`."""

from ctaflow.cli.process import main

if __name__ == "__main__":
    main()
