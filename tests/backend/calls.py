"""Reading the kernel calls out of a compiled program."""

import re


def kernel_calls(compiled):
    """For each call of the stepping kernel, the rule of each of its tables.

    Summing duplicates, taking norms and adding updates all have the rule "identity".
    """
    lines = [x for x in compiled.as_text().splitlines() if 'call_target="jaxsparse_step"' in x]
    return [re.search(r'rules = "([\w,]+)"', line)[1].split(",") for line in lines]


def lookup_calls(compiled):
    """The names of the other kernels that it calls, sorted."""
    return sorted(re.findall(r'call_target="jaxsparse_(sum_bags|dot_rows)"', compiled.as_text()))
