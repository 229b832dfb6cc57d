"""Python runs a signal's handler between any two instructions, the hook's too. What it raises is the job's."""

import signal
import traceback


def raised_by_handler(error: BaseException, besides: int = 0) -> bool:
    handlers = [signal.getsignal(number) for number in signal.valid_signals() if number != besides]
    # A function or a method, a functools.partial, or an object that can be called.
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    functions += [type(function).__call__ for function in functions]
    codes = [getattr(function, "__code__", None) for function in functions]
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or any(frame.f_code in codes for frame, _ in frames)
