"""`python -m divid`, which is also how `torchrun -m divid` and `deepspeed --module divid` start it."""

from divid.cli import main

if __name__ == "__main__":
    main()
