"""A calculator tool. The chat template receives the function's name, type annotations and docstring."""

import operator

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: str) -> int:
    """Adds, subtracts or multiplies.

    Args:
        expression: Two whole numbers and an operator, such as 12 * 34.
    """
    left, symbol, right = expression.split()
    return OPERATIONS[symbol](int(left), int(right))
