"""`python -m divid`, which is also how `torchrun -m divid` and `deepspeed --module divid` start it."""

from divid.cli.app import script

if __name__ == "__main__":
    script()
