"""Reads the kernel calls out of a compiled program."""

import re


def kernel_calls(compiled):
    """Returns, for each call of the stepping kernel, the rule of each of its tables.

    Summing duplicates, taking norms and adding updates all have the rule "identity".
    """
    lines = [x for x in compiled.as_text().splitlines() if 'call_target="jaxsparse_step"' in x]
    return [re.search(r'rules = "([\w,]+)"', line)[1].split(",") for line in lines]


def lookup_calls(compiled):
    """Returns the sorted names of the lookup kernels that the program calls."""
    return sorted(re.findall(r'call_target="jaxsparse_(sum_bags|dot_rows)"', compiled.as_text()))
