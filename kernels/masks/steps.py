"""The steps of a filter's program. `filters.cu` repeats them. Front ends compile filters, so this imports nothing.

A program works on one truth value, which starts false.
"""

TEST = 0  # OR it with a test of a column's codes
TEST_BID = 1  # likewise, where a bid's code is how many of the query's edges it reaches
PUSH = 2  # put it on the stack, and start again from false
POP = 3  # OR it with the top of the stack, and drop that
FLIP = 4
STACK = 32
