"""Finding out, without running a step, whether its cost follows the batch.

The jaxpr says what the step asks for, and where in the source (traced.py). Only the compiled program
says what XLA made of that, such as a copy or a cast that it did not fold away (compiled.py).
"""

from .report import check_step

__all__ = ["check_step"]
