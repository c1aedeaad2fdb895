"""All code that runs inside a sandbox.

The supervisor starts with every sandbox, so these modules import the interpreter's C modules where the
usual wrappers (socket, signal, selectors, typing) would cost milliseconds and a megabyte each time.
"""
