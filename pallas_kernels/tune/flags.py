"""Refuses a repeated flag, for the commands that use argparse."""

import argparse
from typing import Any


class StoreOnce(argparse.Action):
    """Stores a flag's value, and refuses a second, where argparse would drop the first."""

    is_given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        if self.is_given:
            raise argparse.ArgumentError(self, "it is given more than once")
        self.is_given = True
        setattr(namespace, self.dest, values)
